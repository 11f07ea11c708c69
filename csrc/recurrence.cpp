#include "recurrence.h"

#include <utility>

#include "gates.h"

namespace logitd {
namespace {

constexpr int kConvolvedColumns = 256;

}  // namespace

size_t Recurrence::Sizes::add(const op::Convolve& op) {
  if (op.by_token) return std::exchange(token, token + op.in.width);
  return std::exchange(state, state + size_t(op.taps() - 1) * op.in.width);
}

size_t Recurrence::Sizes::add(const op::LinearAttention& op) {
  const size_t floats = op.heads() * round_up(op.value_size(), kDeltaColumns) * op.key_size;
  return std::exchange(state, state + floats);
}

Recurrence::Recurrence(Pool& pool, const Graph& graph) : pool_(pool) {
  for (const Operation& operation : graph.operations) {
    if (const auto* convolve = std::get_if<op::Convolve>(&operation)) total_.add(*convolve);
    if (const auto* linear = std::get_if<op::LinearAttention>(&operation)) total_.add(*linear);
  }
}

void Recurrence::allocate(int slots, int states) {
  tokens_ = Pages(slots * slot_bytes());
  states_ = Pages(states * state_bytes());
}

void Recurrence::plan(const std::vector<Segment>& segments) {
  segments_ = &segments;
  used_ = {};
}

// Calls step(row, before, after) for each row, with some floats of the recurrent state. The two may
// be one place. A state that is kept is written where it stays, so decoding copies none.
template <class Step>
void Recurrence::carry(size_t offset, size_t floats, float* scratch, const Step& step) const {
  int row = 0;
  for (const Segment& segment : *segments_) {
    if (segment.start == 0) std::fill_n(scratch, floats, 0.f);
    const float* before = segment.start == 0 ? scratch : of_state(segment.state) + offset;
    auto save = segment.saves.begin();
    for (int length = segment.start + 1; length <= segment.length; ++length) {
      const bool kept = save != segment.saves.end() && save->first == length;
      float* after = kept ? of_state((save++)->second) + offset : scratch;
      step(row++, std::exchange(before, after), after);
    }
  }
}

void Recurrence::convolve(const op::Convolve& op, Rows in, Rows out) {
  const int width = op.in.width, past = op.taps() - 1;
  const size_t offset = used_.add(op);
  const Rows scratch = Rows::reserve(scratch_, pool_.threads(), past * kConvolvedColumns);
  pool_.run((width + kConvolvedColumns - 1) / kConvolvedColumns, [&](int task, int thread) {
    const int first = task * kConvolvedColumns, n = std::min(kConvolvedColumns, width - first);
    float* history = scratch[thread];  // [past][n], the oldest first
    const auto step = [&](int row, const float* before, float* after) {
      float* sum = out[row] + first;
      for (int i = 0; i < n; ++i) sum[i] = op.bias.empty() ? 0 : op.bias[first + i];
      for (int tap = 0; tap <= past; ++tap) {
        const float* input = tap < past ? before + tap * n : in[row] + first;
        kernels().add_products(&op.weights[size_t(tap) * width + first], input, n, sum);
        if (tap > 0) std::copy_n(input, n, after + (tap - 1) * n);
      }
    };
    if (!op.by_token) return carry(offset + size_t(past) * first, past * n, history, step);

    int row = 0;
    for (const Segment& segment : *segments_) {
      const auto stored = [&](int position) {
        return of_token(segment.slots[position]) + offset + first;
      };
      for (int tap = 0, position = segment.start - past; tap < past; ++tap, ++position) {
        if (position < 0) std::fill_n(history + tap * n, n, 0.f);
        else std::copy_n(stored(position), n, history + tap * n);
      }
      for (int position = segment.start; position < segment.length; ++position, ++row) {
        std::copy_n(in[row] + first, n, stored(position));
        step(row, history, history);
      }
    }
  });
}

void Recurrence::attend(const op::LinearAttention& op, int rows, const AttentionRows& at) {
  const int heads = op.heads(), size = op.value_size();
  const size_t offset = used_.add(op);
  const Rows decays = Rows::reserve(gates_, rows, 2 * heads);
  const Rows betas{decays.data + heads, decays.stride};
  pool_.run_rows(rows, [&](int row, int) {
    for (int head = 0; head < heads; ++head) {
      const Gate gate = gate_of(at.steps[row][head], op.step_biases[head], op.log_rates[head]);
      decays[row][head] = gate.decay, betas[row][head] = gate.step;
    }
    if (!op.betas) return;
    kernels().activate(Activation::Sigmoid, at.betas[row], nullptr, heads, betas[row]);
    kernels().scale(betas[row], heads, op.most_beta, false, betas[row]);
  });

  const int strips = (size + kDeltaColumns - 1) / kDeltaColumns;
  const int group = heads / (op.keys.width / op.key_size), floats = op.key_size * kDeltaColumns;
  const Rows scratch = Rows::reserve(scratch_, pool_.threads(), floats);
  pool_.run(heads * strips, [&](int task, int thread) {
    const int head = task / strips, first = task % strips * kDeltaColumns;
    const int key = head / group * op.key_size, value = head * size + first;
    const int columns = std::min(kDeltaColumns, size - first);
    const auto step = [&](int row, const float* before, float* after) {
      float *values = at.values[row] + value, *out = at.out[row] + value;
      kernels().delta_step({before, after, op.key_size, columns, at.queries[row] + key,
                            at.keys[row] + key, values, decays[row][head], betas[row][head],
                            op.betas.has_value(), out});
      if (!op.skips.empty()) kernels().scale(values, columns, op.skips[head], true, out);
    };
    carry(offset + size_t(task) * floats, floats, scratch[thread], step);
  });
}

}  // namespace logitd
