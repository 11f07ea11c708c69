// What can be read at some slots of the cache, on any executor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>
#include <vector>

namespace logitd {

// Each fills arrays that have a row for each slot that it covers.
namespace readout {

struct Summary {
  int k;
  double* log_sum_exps;
  int32_t* top_ids;
  float* top_logprobs;
};

struct WholeRows {
  float* logprobs;
};

// KL(reference || this distribution), over the whole vocabulary.
struct Divergences {
  const float* reference_logits;
  float* nats;
};

// Functions of the very logprobs that `WholeRows` gives, so a sampler that holds such a row finds
// the same bits.
struct Measurements {
  std::vector<int32_t> tokens;  // the one that followed each slot
  std::vector<int32_t> ids;
  std::vector<std::vector<int32_t>> sets;

  float *logprobs, *entropy, *variance;
  int32_t* ranks;
  float* id_logprobs;
  float* log_masses;  // of the sets
};

// The logit of one token after each slot, from one row of the head's matrix.
struct TokenLogits {
  std::vector<int32_t> tokens;
  float* logits;
};

// What the head takes in.
struct HiddenStates {
  float* states;
};

}  // namespace readout

// Requests ask for different things, so a readout covers only `count` slots, from `first` on.
struct Readout {
  size_t first, count;
  std::variant<readout::Summary, readout::WholeRows, readout::Divergences, readout::Measurements,
               readout::TokenLogits, readout::HiddenStates>
      kind;

  // Whether it needs a slot's whole row of logits.
  bool needs_rows() const {
    return !std::holds_alternative<readout::TokenLogits>(kind) &&
           !std::holds_alternative<readout::HiddenStates>(kind);
  }
};

}  // namespace logitd
