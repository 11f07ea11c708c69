#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "attention.h"

namespace logitd {

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // may be empty
  float epsilon;
  bool centred;
};

// Where a summary of some rows goes; `logprobs` may be null.
struct SummaryOut {
  double* log_sum_exp;
  int32_t* top_ids;
  float* top_logprobs;
  float* logprobs;
};

// A model as a list of operations on numbered buffers, each with one row for each new token.
// Python builds the list at load, and one call then runs a whole step.
class Network {
 public:
  using Weights = std::shared_ptr<Matrix>;

  Network(int threads, Heads heads, int layers);

  int add_buffer(int width);
  // Returns a number for `add_attention`. Rotation pairs dimension i with i + frequencies.size().
  int add_rotation(std::vector<float> frequencies, float amplitude);
  void add_embedding(Weights table, int out, float scale);
  void add_positions(Weights table, int out);
  // Normalises `groups` consecutive parts of a row, from `offset` on, each on its own.
  void add_norm(Norm norm, int in, int out, bool accumulate, int offset, int groups);
  void add_linear(Weights matrix, int in, int out, bool accumulate);
  // If `in` is twice as wide as `out`, its second half multiplies the activated first.
  void add_activation(Activation kind, int in, int out);
  // `in` holds queries, keys and values. A negative `rotation` is none.
  void add_attention(AttentionLayer layer, int rotation, int in, int out);
  void set_head(Weights matrix, int hidden, float soft_cap);

  int vocabulary() const { return head_->outputs(); }
  size_t slot_bytes() const { return attention_.slot_bytes() + head_->depth() * sizeof(float); }
  void allocate(int slots);

  void forward(const std::vector<Segment>& segments);
  void summarise(const int32_t* slots, int count, int k, SummaryOut out);
  void token_logits(const int32_t* slots, const int32_t* tokens, int count, float* out);

 private:
  struct Buffer {
    int width;
    Pages pages;
  };
  struct Rotation {
    std::vector<float> frequencies;
    float amplitude;
    int table;  // the buffer with each row's cosines, then sines
  };
  struct NewToken {
    int token, position, slot;
  };

  Rows rows_of(int buffer) const;
  void expect_width(int buffer, int width) const;
  void check_slots(const int32_t* slots, int count) const;
  void rotate(const Rotation& rotation, int row, float* heads) const;
  float* hidden_state(int slot) const { return hidden_.floats() + size_t(slot) * head_->depth(); }
  template <class Body>
  void for_rows(int count, const Body& body);
  template <class Body>
  void add_row_operation(Body body);

  Pool pool_;
  Attention attention_;
  std::vector<Buffer> buffers_;
  std::vector<Rotation> rotations_;
  std::vector<std::function<void()>> operations_;
  std::vector<NewToken> batch_;
  Weights head_;
  float head_cap_ = 0;
  int slots_ = 0, token_limit_ = 0, position_limit_ = 1 << 24;
  Pages hidden_, head_in_, logits_;
};

}  // namespace logitd
