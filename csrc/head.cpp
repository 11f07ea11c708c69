#include "head.h"

#include <algorithm>

#include "distribution.h"
#include "require.h"
#include "scalar.h"

namespace logitd {
namespace {

// The head runs on this many rows at a time, so that nothing holds tokens x vocabulary.
constexpr int kHeadRows = 96;

// Takes readouts from one row of logits.
struct Reader {
  const float* logits;
  int size;
  double total;
  size_t row;
  std::vector<Ranked>& top;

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
};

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
    }
  }
  const auto hidden_state_of = [&](size_t row) { return hidden_state(slots[row]); };
  run(count, hidden_state_of, [&](size_t row, const float* logits, int thread) {
    log_sum_exps[row] = log_sum_exp(logits, size);
    const Reader reader{logits, size, log_sum_exps[row], row, heaps[thread]};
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
  for (int i = 0; i < count; ++i) {
    require(0 <= tokens[i] && tokens[i] < vocabulary(), "no such token");
  }
  StandardArithmetic arithmetic;
  pool_.run_rows_without_waiting(count, [&](int i, int) {
    out[i] = matrix_->multiply_one(hidden_state(slots[i]), tokens[i]);
  });
  if (logit_cap_ != 0) kernels().soft_cap(out, count, logit_cap_);
}

}  // namespace logitd
