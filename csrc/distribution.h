// From a row of logits to tokens. Nothing here sorts the vocabulary.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace logitd {

struct Ranked {
  float value;
  int32_t id;

  // Likelier first, and ties to the lower id.
  bool operator<(const Ranked& other) const {
    return value > other.value || (value == other.value && id < other.id);
  }
};

double log_sum_exp(const float* x, int n);
// log(exp(a) + exp(b)), for weights that would underflow. Either may be infinite.
double log_add(double a, double b);

// The k first of the finite values float(x[i] - shift), in order.
void select_top(const float* x, int n, double shift, int k, std::vector<Ranked>& top);

// 1 for the first token in the order of `Ranked`.
int rank_of(const float* x, int n, int token);

// Sets to -inf each value whose bit is clear or missing.
void apply_mask(float* x, int n, const uint32_t* words, int count);

// A number in [0, 1) that depends on its arguments alone: Philox4x32-10.
double uniform(uint64_t key, uint64_t stream, uint64_t step);

struct Shaping {
  double temperature;
  int top_k;
  double top_p, min_p;
  bool temperature_first;
};

// Of streams grouped by the token that they drew, those of tokens[i] end at ends[i].
struct Split {
  std::vector<int32_t> tokens, ends;
};

// The tokens that got any of a number of draws, and how many each got.
struct Shares {
  std::vector<int32_t> tokens, counts;
};

// What truncation and temperature leave of a row. It is empty if no value was finite.
// A row that is truncated must hold no NaN.
class Distribution {
 public:
  Distribution(const float* logits, int n, Shaping shaping);

  bool empty() const { return logits_.empty(); }
  int row_size() const { return row_size_; }
  void write_logprobs(float* out) const;
  // The inverse of the distribution function, in id order.
  int32_t draw(uint64_t key, uint64_t stream, uint64_t step) const;
  // Where only the number of each token's streams matters, `grouped` may be null.
  Split split(uint64_t key, const int32_t* streams, size_t count, uint64_t step,
              int32_t* grouped) const;
  // Systematic sampling: `count` draws at even steps, from a uniform `offset` within the first.
  // Each token gets its expected number, rounded up or down, at a cost that ignores the count.
  Shares apportion(int32_t count, double offset) const;
  // The log of the sum of the exponentials of what is left, at temperature 1.
  double log_total() const;

 private:
  void collect(const float* logits, float threshold);
  void keep_through(Ranked last);
  void keep_nucleus(double mass, float divisor);
  void keep_all(const float* logits);

  int32_t id(size_t place) const { return ids_.empty() ? int32_t(place) : ids_[place]; }
  // Writes the running sum of the weights at each place of a block, and returns its last.
  double sum_block(size_t block, double* cumulative) const;
  std::vector<double> cumulative() const;
  double total() const { return sums_.back(); }

  int row_size_;
  float most_, temperature_;
  std::vector<int32_t> ids_;  // empty if `logits_` is the whole row
  std::vector<float> logits_;
  // The running sum before each block, and after the last. A draw needs no more of it, and the
  // whole would push the model's weights out of the caches.
  std::vector<double> sums_;
};

}  // namespace logitd
