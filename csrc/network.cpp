#include "network.h"

#include <algorithm>
#include <stdexcept>

#include "distribution.h"
#include "scalar.h"

namespace logitd {
namespace {

// The head runs on this many rows at a time, so that nothing holds tokens x vocabulary.
constexpr int kHeadRows = 96;
constexpr int kRowsPerTask = 4;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

Network::Network(int threads, Heads heads, int layers)
    : pool_(threads), attention_(pool_, heads, layers) {}

Rows Network::rows_of(int buffer) const {
  return {buffers_[buffer].pages.floats(), Rows::stride_for(buffers_[buffer].width)};
}

void Network::expect_width(int buffer, int width) const {
  require(buffers_.at(buffer).width == width, "a tensor's shape does not fit the config");
}

void Network::check_slots(const int32_t* slots, int count) const {
  require(std::all_of(slots, slots + count, [&](int slot) { return 0 <= slot && slot < slots_; }),
          "a slot is outside the cache");
}

template <class Body>
void Network::for_rows(int count, const Body& body) {
  pool_.run((count + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int) {
    const int end = std::min((task + 1) * kRowsPerTask, count);
    for (int row = task * kRowsPerTask; row < end; ++row) body(row);
  });
}

template <class Body>
void Network::add_row_operation(Body body) {
  operations_.push_back([this, body] { for_rows(int(batch_.size()), body); });
}

int Network::add_buffer(int width) {
  require(width > 0, "a buffer cannot be empty");
  buffers_.push_back({width, Pages()});
  return int(buffers_.size()) - 1;
}

int Network::add_rotation(std::vector<float> frequencies, float amplitude) {
  const int pairs = int(frequencies.size()), index = int(rotations_.size());
  require(2 * pairs <= attention_.heads().size, "a rotation is wider than a head");
  rotations_.push_back({std::move(frequencies), amplitude, add_buffer(2 * pairs)});
  add_row_operation([=](int row) {
    const Rotation& rotation = rotations_[index];
    float* table = rows_of(rotation.table)[row];
    for (int i = 0; i < pairs; ++i) {
      // The angle is rounded to a float, as it was when the model was trained.
      auto [cosine, sine] = cosine_and_sine(float(batch_[row].position) * rotation.frequencies[i]);
      table[i] = float(cosine) * rotation.amplitude;
      table[pairs + i] = float(sine) * rotation.amplitude;
    }
  });
  return index;
}

void Network::rotate(const Rotation& rotation, int row, float* head) const {
  const Heads& heads = attention_.heads();
  const int pairs = int(rotation.frequencies.size());
  const float* cosines = rows_of(rotation.table)[row];
  const float* sines = cosines + pairs;
  for (int h = 0; h < heads.queries + heads.key_values; ++h, head += heads.size) {
    for (int i = 0; i < pairs; ++i) {
      const float x = head[i], y = head[pairs + i];
      head[i] = x * cosines[i] - y * sines[i];
      head[pairs + i] = y * cosines[i] + x * sines[i];
    }
  }
}

void Network::add_embedding(Weights table, int out, float scale) {
  expect_width(out, table->depth());
  token_limit_ = table->outputs();
  add_row_operation([=](int row) {
    float* x = rows_of(out)[row];
    table->read_row(batch_[row].token, x);
    for (int i = 0; i < table->depth(); ++i) x[i] *= scale;
  });
}

void Network::add_positions(Weights table, int out) {
  expect_width(out, table->depth());
  position_limit_ = table->outputs();
  const int scratch = add_buffer(table->depth());
  add_row_operation([=](int row) {
    float *x = rows_of(out)[row], *position = rows_of(scratch)[row];
    table->read_row(batch_[row].position, position);
    for (int i = 0; i < table->depth(); ++i) x[i] += position[i];
  });
}

void Network::add_norm(Norm norm, int in, int out, bool accumulate, int offset, int groups) {
  const int n = int(norm.weight.size());
  expect_width(out, buffers_.at(in).width);
  require(offset >= 0 && offset + groups * n <= buffers_[in].width, "a norm is wider than its row");
  require(norm.bias.empty() || int(norm.bias.size()) == n, "a bias has the wrong length");
  add_row_operation([=](int row) {
    const float* bias = norm.bias.empty() ? nullptr : norm.bias.data();
    for (int at = offset; at < offset + groups * n; at += n) {
      kernels().normalise(rows_of(in)[row] + at, n, norm.weight.data(), bias, norm.epsilon,
                          norm.centred, accumulate, rows_of(out)[row] + at);
    }
  });
}

void Network::add_linear(Weights matrix, int in, int out, bool accumulate) {
  expect_width(in, matrix->depth());
  expect_width(out, matrix->outputs());
  operations_.push_back(
      [=] { matrix->multiply(pool_, rows_of(in), int(batch_.size()), rows_of(out), accumulate); });
}

void Network::add_activation(Activation kind, int in, int out) {
  const int n = buffers_.at(out).width;
  const bool gated = buffers_.at(in).width != n;
  expect_width(in, gated ? 2 * n : n);
  add_row_operation([=](int row) {
    const float* x = rows_of(in)[row];
    kernels().activate(kind, x, gated ? x + n : nullptr, n, rows_of(out)[row]);
  });
}

void Network::add_attention(AttentionLayer layer, int rotation, int in, int out) {
  const Heads& heads = attention_.heads();
  expect_width(in, (heads.queries + 2 * heads.key_values) * heads.size);
  expect_width(out, heads.queries * heads.size);
  require(0 <= layer.index && layer.index < attention_.layers(), "no such layer");
  require(rotation < int(rotations_.size()), "no such rotation");
  require(layer.scale > 0 && layer.window >= 0, "attention needs a positive scale and window");
  add_row_operation([=](int row) {
    if (rotation >= 0) rotate(rotations_[rotation], row, rows_of(in)[row]);
    attention_.store(layer.index, batch_[row].slot, rows_of(in)[row]);
  });
  operations_.push_back([=] { attention_.attend(layer, rows_of(in), rows_of(out)); });
}

void Network::set_head(Weights matrix, int hidden, float soft_cap) {
  expect_width(hidden, matrix->depth());
  head_ = std::move(matrix);
  head_cap_ = soft_cap;
  add_row_operation([=](int row) {
    std::copy_n(rows_of(hidden)[row], head_->depth(), hidden_state(batch_[row].slot));
  });
}

void Network::allocate(int slots) {
  attention_.allocate(slots);
  hidden_ = Pages(size_t(slots) * head_->depth() * sizeof(float));
  slots_ = slots;
}

void Network::forward(const std::vector<Segment>& segments) {
  batch_.clear();
  for (const Segment& segment : segments) {
    require(0 <= segment.start && segment.start < segment.length, "a segment is empty");
    require(segment.length <= position_limit_, "a path is longer than the context");
    check_slots(segment.slots, segment.length);
    for (int i = segment.start; i < segment.length; ++i) {
      require(0 <= segment.tokens[i] && segment.tokens[i] < token_limit_, "no such token");
      batch_.push_back({segment.tokens[i], i, segment.slots[i]});
    }
  }
  if (batch_.empty()) return;
  StandardArithmetic arithmetic;
  Pool::Step step(pool_);
  for (Buffer& buffer : buffers_) {
    buffer.pages.reserve_floats(batch_.size() * Rows::stride_for(buffer.width));
  }
  attention_.plan(segments);
  for (const auto& operation : operations_) operation();
}

void Network::summarise(const int32_t* slots, int count, int k, SummaryOut out) {
  check_slots(slots, count);
  const int size = vocabulary();
  require(0 <= k && k <= size, "k is outside the vocabulary");
  StandardArithmetic arithmetic;
  Pool::Step step(pool_);
  const size_t most = std::min(count, kHeadRows);
  Rows in{nullptr, Rows::stride_for(head_->depth())}, logits{nullptr, Rows::stride_for(size)};
  in.data = head_in_.reserve_floats(most * in.stride);
  logits.data = logits_.reserve_floats(most * logits.stride);
  std::vector<std::vector<Ranked>> heaps(pool_.threads());
  for (auto& heap : heaps) heap.reserve(k);

  for (int first = 0; first < count; first += kHeadRows) {
    const int rows = std::min(kHeadRows, count - first);
    for (int r = 0; r < rows; ++r) std::copy_n(hidden_state(slots[first + r]), head_->depth(), in[r]);
    head_->multiply(pool_, in, rows, logits, false);
    pool_.run(rows, [&](int r, int thread) {
      const size_t row = first + r;
      if (head_cap_ != 0) kernels().soft_cap(logits[r], size, head_cap_);
      const double total = out.log_sum_exp[row] = log_sum_exp(logits[r], size);
      if (out.logprobs) kernels().subtract(logits[r], size, total, out.logprobs + row * size);
      std::vector<Ranked>& top = heaps[thread];
      select_top(logits[r], size, total, k, top);
      top.resize(k, {-INFINITY, 0});  // short only if the model overflowed
      for (int i = 0; i < k; ++i) {
        out.top_ids[row * k + i] = top[i].id;
        out.top_logprobs[row * k + i] = top[i].value;
      }
    });
  }
}

void Network::token_logits(const int32_t* slots, const int32_t* tokens, int count, float* out) {
  check_slots(slots, count);
  for (int i = 0; i < count; ++i) require(0 <= tokens[i] && tokens[i] < vocabulary(), "no such token");
  StandardArithmetic arithmetic;
  for_rows(count, [&](int i) { out[i] = head_->multiply_one(hidden_state(slots[i]), tokens[i]); });
  if (head_cap_ != 0) kernels().soft_cap(out, count, head_cap_);
}

}  // namespace logitd
