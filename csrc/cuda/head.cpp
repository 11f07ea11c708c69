#include "head.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "../require.h"

namespace logitd::cuda {
namespace {

// The logits that are held at a time, so that nothing holds tokens x vocabulary.
constexpr size_t kBlockLogits = 32 << 20;
constexpr int kLeastRows = 8, kMostRows = 512;

// Hands out a kernel's arrays of four-byte results, and then brings all of them back in one copy.
class Results {
 public:
  Results(Scratch& room, size_t words) : first_(room.reserve<uint32_t>(words)) {}

  template <class T>
  T* place(T* on_host, size_t count) {
    static_assert(sizeof(T) == sizeof *first_);
    places_.emplace_back(on_host, count);
    return reinterpret_cast<T*>(first_ + std::exchange(used_, used_ + count));
  }

  void fetch(const Device& device) const {
    std::vector<uint32_t> words(used_);
    device.download(words.data(), first_, used_);
    const auto* from = reinterpret_cast<const std::byte*>(words.data());
    for (const auto& [to, count] : places_) {
      std::copy_n(from, count * sizeof *first_, static_cast<std::byte*>(to));
      from += count * sizeof *first_;
    }
  }

 private:
  uint32_t* first_;
  size_t used_ = 0;
  std::vector<std::pair<void*, size_t>> places_;
};

}  // namespace

Head::Head(std::shared_ptr<Device> device, SharedWeights weights, float logit_cap)
    : device_(std::move(device)),
      weights_(std::move(weights)),
      logit_cap_(logit_cap),
      products_(*device_, weights_->matrix().weights.layout.products) {}

void Head::set_centre(const std::vector<float>& centre, std::vector<float> logits) {
  require(int(centre.size()) == width(), "a centre has the wrong length");
  weights_->set_bias(std::move(logits));
  centre_ = centre_room_.upload(centre);
}

int Head::block_rows() const {
  return std::clamp(int(kBlockLogits / vocabulary()), kLeastRows, kMostRows);
}

Logits Head::compute(Products::Inputs hidden) {
  const Logits found{logits_.rows(hidden.rows, vocabulary()), vocabulary(),
                     totals_.reserve<double>(hidden.rows)};
  products_.multiply(*weights_, hidden, found.logits, false);
  device_->launch({hidden.rows}, FinishLogits{found, logit_cap_});
  return found;
}

void Head::read(Rows hidden, const int32_t* slots, int count,
                const std::vector<Readout>& readouts) {
  const int32_t* sources = slots_.upload(slots, count);
  const bool needs_rows =
      std::any_of(readouts.begin(), readouts.end(), std::mem_fn(&Readout::needs_rows));
  const auto inputs = [&](size_t begin, size_t end) {
    return Products::Inputs{hidden, int(end - begin), width(), sources + begin, centre_};
  };
  for (size_t first = 0; first < size_t(count); first += block_rows()) {
    const size_t last = std::min<size_t>(count, first + block_rows());
    const Logits block = needs_rows ? compute(inputs(first, last)) : Logits{};
    for (const Readout& each : readouts) {
      const size_t begin = std::max(first, each.first),
                   end = std::min(last, each.first + each.count);
      if (begin >= end) continue;
      Part part{begin - each.first, int(end - begin), inputs(begin, end), block};
      if (needs_rows) {
        part.logits.logits.data = block.logits[begin - first], part.logits.totals += begin - first;
      }
      std::visit([&](const auto& kind) { take(kind, part); }, each.kind);
    }
  }
}

void Head::logits(const float* hidden_states, int count, float* out) {
  const size_t size = vocabulary(), depth = width();
  for (int first = 0; first < count; first += block_rows()) {
    const int rows = std::min(block_rows(), count - first);
    const Rows in{given_.upload(hidden_states + first * depth, rows * depth), depth};
    const Rows padded = compute({in, rows, width(), nullptr, centre_}).logits;
    const Rows packed{rows_.reserve<float>(rows * size), size};
    device_->launch_columns(rows, vocabulary(),
                            CopyRows{padded, packed, vocabulary(), nullptr, nullptr});
    device_->download(out + first * size, packed.data, rows * size);
  }
}

Rows Head::logprobs_of(const Part& part) {
  const Rows rows{rows_.reserve<float>(size_t(part.count) * vocabulary()), size_t(vocabulary())};
  device_->launch_columns(part.count, vocabulary(), WriteLogprobs{part.logits, rows});
  return rows;
}

void Head::take(const readout::Summary& out, const Part& part) {
  const size_t first = part.first * out.k, entries = size_t(part.count) * out.k;
  if (out.k > 0) {
    Results results(results_, 2 * entries);
    SelectTop job{part.logits, out.k, results.place(out.top_ids + first, entries),
                  results.place(out.top_logprobs + first, entries), nullptr, 1};
    while (job.capacity < size_t(job.most_candidates())) job.capacity *= 2;
    job.candidates = work_.reserve<uint64_t>(part.count * job.capacity);
    device_->launch({part.count}, job);
    results.fetch(*device_);
  }
  device_->download(out.log_sum_exps + part.first, part.logits.totals, part.count);
}

void Head::take(const readout::WholeRows& out, const Part& part) {
  const Rows rows = logprobs_of(part);
  device_->download(out.logprobs + part.first * rows.stride, rows.data, part.count * rows.stride);
}

void Head::take(const readout::Divergences& out, const Part& part) {
  const size_t size = vocabulary();
  const Logits reference{
      {rows_.upload(out.reference_logits + part.first * size, part.count * size), size},
      vocabulary(),
      work_.reserve<double>(part.count)};
  Results results(results_, part.count);
  device_->launch({part.count}, FinishLogits{reference, 0});
  device_->launch({part.count}, Diverge{part.logits, reference,
                                        results.place(out.nats + part.first, part.count)});
  results.fetch(*device_);
}

void Head::take(const readout::Measurements& out, const Part& part) {
  const size_t rows = part.count, ids = out.ids.size(), sets = out.sets.size();
  // The tokens, the ids, where each set ends, and the sets.
  std::vector<int32_t> given(&out.tokens[part.first], &out.tokens[part.first] + rows);
  given.insert(given.end(), out.ids.begin(), out.ids.end());
  size_t members = 0, largest = 0;
  for (const auto& set : out.sets) {
    given.push_back(int32_t(members += set.size())), largest = std::max(largest, set.size());
  }
  for (const auto& set : out.sets) given.insert(given.end(), set.begin(), set.end());

  Measure job{};
  job.logprobs = logprobs_of(part), job.members = work_.rows(rows, largest);
  job.size = vocabulary(), job.id_count = int(ids), job.set_count = int(sets);
  job.tokens = given_.upload(given), job.ids = job.tokens + rows;
  job.set_ends = job.ids + ids, job.set_ids = job.set_ends + sets;
  Results results(results_, rows * (4 + ids + sets));
  job.token_logprobs = results.place(out.logprobs + part.first, rows);
  job.entropy = results.place(out.entropy + part.first, rows);
  job.variance = results.place(out.variance + part.first, rows);
  job.ranks = results.place(out.ranks + part.first, rows);
  job.id_logprobs = results.place(out.id_logprobs + part.first * ids, rows * ids);
  job.log_masses = results.place(out.log_masses + part.first * sets, rows * sets);
  device_->launch({part.count}, job);
  results.fetch(*device_);
}

// Each row is a tile, whose matrix is the one row of its token.
void Head::take(const readout::TokenLogits& out, const Part& part) {
  const Matrix& whole = weights_->matrix();
  std::vector<Matrix> matrices;
  std::vector<Tile> tiles;
  for (int row = 0; row < part.count; ++row) {
    const int token = out.tokens[part.first + row];
    matrices.push_back({whole.weights.from(token), whole.bias ? whole.bias + token : nullptr});
    tiles.push_back({row, row, 1});
  }
  float* logits = results_.reserve<float>(part.count);
  products_.multiply({given_.upload(matrices), work_.upload(tiles), part.count, 1}, 1, part.hidden,
                     {logits, 1});
  if (logit_cap_ != 0) {
    device_->launch({1}, FinishLogits{{{logits, 0}, part.count, nullptr}, logit_cap_});
  }
  device_->download(out.logits + part.first, logits, part.count);
}

void Head::take(const readout::HiddenStates& out, const Part& part) {
  const Rows rows{rows_.reserve<float>(size_t(part.count) * width()), size_t(width())};
  device_->launch_columns(part.count, width(),
                          CopyRows{part.hidden.in, rows, width(), part.hidden.sources, nullptr});
  device_->download(out.states + part.first * rows.stride, rows.data, part.count * rows.stride);
}

}  // namespace logitd::cuda
