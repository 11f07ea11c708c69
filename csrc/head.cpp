#include "head.h"

#include <algorithm>

#include "distribution.h"
#include "require.h"
#include "scalar.h"

namespace logitd {
namespace {

// The head runs on this many rows at a time, so that nothing holds tokens x vocabulary.
constexpr int kHeadRows = 96;

void gather(const float* row, const std::vector<int32_t>& ids, float* out) {
  for (int32_t id : ids) *out++ = row[id];
}

// About the set's own likeliest token, so that a mass too small for a float still has its log.
float log_mass(const float* logprobs, int n) {
  const float most = kernels().maximum(logprobs, n);
  if (most == -INFINITY) return most;
  return float(std::min(0.0, most + logarithm(kernels().exponentials(logprobs, n, most, 1, nullptr))));
}

// Takes readouts from one row of logits.
struct Reader {
  const float* logits;
  int size;
  double total;
  size_t row;
  std::vector<Ranked>& top;
  float* scratch;  // two rows

  void operator()(const readout::TopTokens& out) const {
    select_top(logits, size, total, out.k, top);
    top.resize(out.k, {-INFINITY, 0});  // short only if the model overflowed
    for (int i = 0; i < out.k; ++i) {
      out.ids[row * out.k + i] = top[i].id;
      out.logprobs[row * out.k + i] = top[i].value;
    }
  }

  void operator()(const readout::WholeRow& out) const {
    kernels().subtract(logits, size, total, out.logprobs + row * size);
  }

  void operator()(const readout::Divergence& out) const {
    const float* reference = out.reference_logits + row * size;
    const double reference_total = log_sum_exp(reference, size);
    out.nats[row] = float(kernels().divergence(reference, reference_total, logits, total, size));
  }

  void operator()(const readout::Measures& out) const {
    if (row < out.first || row >= out.first + out.count) return;
    const size_t at = row - out.first;
    float *logprobs = scratch, *members = scratch + size;
    kernels().subtract(logits, size, total, logprobs);
    const Moments moments = kernels().moments(logprobs, size);
    out.logprobs[at] = logprobs[out.tokens[at]];
    out.entropy[at] = moments.entropy;
    out.variance[at] = moments.variance;
    out.ranks[at] = rank_of(logprobs, size, out.tokens[at]);
    gather(logprobs, out.ids, out.id_logprobs + at * out.ids.size());
    for (size_t i = 0; i < out.sets.size(); ++i) {
      gather(logprobs, out.sets[i], members);
      out.log_masses[at * out.sets.size() + i] = log_mass(members, int(out.sets[i].size()));
    }
  }
};

void check_tokens(const int32_t* tokens, size_t count, int vocabulary) {
  require(std::all_of(tokens, tokens + count, [&](int id) { return 0 <= id && id < vocabulary; }),
          "no such token");
}

void check(const readout::Measures& measures, int vocabulary) {
  check_tokens(measures.tokens, measures.count, vocabulary);
  check_tokens(measures.ids.data(), measures.ids.size(), vocabulary);
  for (const auto& set : measures.sets) {
    require(set.size() <= size_t(vocabulary), "a set is larger than the vocabulary");
    check_tokens(set.data(), set.size(), vocabulary);
  }
}

}  // namespace

void Head::allocate(int slots) {
  hidden_ = Pages(slots * slot_bytes());
  slots_ = slots;
}

void Head::check_slots(const int32_t* slots, int count) const {
  require(std::all_of(slots, slots + count, [&](int slot) { return 0 <= slot && slot < slots_; }),
          "a slot is outside the cache");
}

template <class Source, class Take>
void Head::run(int count, const Source& hidden_state_of, const Take& take) {
  StandardArithmetic arithmetic;
  Pool::Step step(pool_);
  const int size = vocabulary(), most = std::min(count, kHeadRows);
  const Rows in = Rows::reserve(inputs_, most, width()), logits = Rows::reserve(logits_, most, size);

  for (int first = 0; first < count; first += kHeadRows) {
    const int rows = std::min(kHeadRows, count - first);
    for (int r = 0; r < rows; ++r) std::copy_n(hidden_state_of(first + r), width(), in[r]);
    products_.add(*matrix_, in, rows, logits, false);
    products_.run(pool_);
    pool_.run(rows, [&](int r, int thread) {
      if (logit_cap_ != 0) kernels().soft_cap(logits[r], size, logit_cap_);
      take(first + r, logits[r], thread);
    });
  }
}

void Head::read(const int32_t* slots, int count, double* log_sum_exps,
                const std::vector<Readout>& readouts) {
  check_slots(slots, count);
  const int size = vocabulary();
  std::vector<std::vector<Ranked>> heaps(pool_.threads());
  for (const Readout& each : readouts) {
    if (const auto* top = std::get_if<readout::TopTokens>(&each)) {
      require(0 <= top->k && top->k <= size, "k is outside the vocabulary");
      for (auto& heap : heaps) heap.reserve(top->k);
    } else if (const auto* measures = std::get_if<readout::Measures>(&each)) {
      check(*measures, size);
    }
  }
  const Rows scratch = Rows::reserve(scratch_, pool_.threads(), 2 * size);
  const auto hidden_state_of = [&](size_t row) { return hidden_state(slots[row]); };
  run(count, hidden_state_of, [&](size_t row, const float* logits, int thread) {
    log_sum_exps[row] = log_sum_exp(logits, size);
    const Reader reader{logits, size, log_sum_exps[row], row, heaps[thread], scratch[thread]};
    for (const Readout& each : readouts) std::visit(reader, each);
  });
}

void Head::logits(const float* hidden_states, int count, float* out) {
  const auto hidden_state_of = [&](size_t row) { return hidden_states + row * width(); };
  run(count, hidden_state_of, [&](size_t row, const float* logits, int) {
    std::copy_n(logits, vocabulary(), out + row * vocabulary());
  });
}

void Head::token_logits(const int32_t* slots, const int32_t* tokens, int count, float* out) const {
  check_slots(slots, count);
  check_tokens(tokens, count, vocabulary());
  StandardArithmetic arithmetic;
  pool_.run_without_waiting(count, [&](int i, int) {
    out[i] = matrix_->multiply_one(hidden_state(slots[i]), tokens[i]);
  });
  if (logit_cap_ != 0) kernels().soft_cap(out, count, logit_cap_);
}

}  // namespace logitd
