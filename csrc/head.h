#pragma once

#include <variant>
#include <vector>

#include "matrix.h"

namespace logitd {

// What can be read from the distribution after a token. Each fills arrays with a row for each slot.
namespace readout {

struct TopTokens {
  int k;
  int32_t* ids;
  float* logprobs;
};

struct WholeRow {
  float* logprobs;
};

// KL(reference || this distribution), over the whole vocabulary.
struct Divergence {
  const float* reference_logits;
  float* nats;
};

// Functions of the very logprobs that `WholeRow` gives, so a sampler that holds such a row finds
// the same bits. Requests ask for different ones, so each covers only some of the slots.
struct Measures {
  size_t first, count;
  const int32_t* tokens;  // the one that followed each slot
  std::vector<int32_t> ids;
  std::vector<std::vector<int32_t>> sets;

  float *logprobs, *entropy, *variance;
  int32_t* ranks;
  float* id_logprobs;
  float* log_masses;  // of the sets
};

}  // namespace readout

using Readout =
    std::variant<readout::TopTokens, readout::WholeRow, readout::Divergence, readout::Measures>;

// The output head, and the final hidden state of each slot, from which it can always run again.
class Head {
 public:
  Head(Pool& pool, Weights matrix, float logit_cap)
      : pool_(pool), matrix_(std::move(matrix)), logit_cap_(logit_cap) {}

  // Shares the weights and has no slots, so it can outlive the network at little cost.
  Head without_slots(Pool& pool) const { return {pool, matrix_, logit_cap_}; }

  int width() const { return matrix_->depth(); }
  int vocabulary() const { return matrix_->outputs(); }
  size_t slot_bytes() const { return matrix_->depth() * sizeof(float); }
  void allocate(int slots);
  void check_slots(const int32_t* slots, int count) const;
  float* hidden_state(int slot) const { return hidden_.floats() + size_t(slot) * matrix_->depth(); }

  // Computes each slot's logits once, and takes every readout from them.
  void read(const int32_t* slots, int count, double* log_sum_exps,
            const std::vector<Readout>& readouts);
  // The logits of given hidden states, with the bits that `read` sees.
  void logits(const float* hidden_states, int count, float* out);
  // The logit of tokens[i] after slots[i], from one row of the matrix.
  void token_logits(const int32_t* slots, const int32_t* tokens, int count, float* out) const;

 private:
  // Calls take(row, logits, thread) for each row, whose input is hidden_state_of(row).
  template <class Source, class Take>
  void run(int count, const Source& hidden_state_of, const Take& take);

  Pool& pool_;
  Weights matrix_;
  float logit_cap_;
  int slots_ = 0;
  Pages hidden_, inputs_, logits_, scratch_;
  Products products_;
};

}  // namespace logitd
