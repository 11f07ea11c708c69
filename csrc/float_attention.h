#pragma once

#include "attention.h"

namespace logitd {

// Attention on a cache of float32.
class FloatAttention final : public Attention {
 public:
  FloatAttention(Pool& pool, Heads heads)
      : Attention(pool, heads, kPanel, int(round_up(heads.size, kPanel))) {}

  void store(int layer, int slot, float* keys, const float* values) override;
  void attend(const op::Attention& op, int layer, Rows queries, Rows out) override;

 private:
  struct Task {
    const Bundle& bundle;
    int head;
    Attend job;
  };

  void reserve(int most_rows, int longest) override;
  Task prepare(const op::Attention& op, int layer, int index, Rows in, float* scratch) const;
  template <class Body>
  void each_span(const Task& task, const Body& body) const;
  void score(const Task& task, int part, int parts, float* panels) const;
  void finish(const Task& task, int begin_dimension, int end_dimension, Rows out) const;
  void attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out);
  size_t key_floats() const { return kernels().tile_panels * kPanel * width_; }
  float* scratch(int index) const { return scratch_.floats() + index * scratch_floats_; }

  const int width_ = int(round_up(heads_.size, kPanel));
  Pages scratch_;
  size_t scores_stride_ = 0, scratch_floats_ = 0;
  bool in_parts_ = false;
};

}  // namespace logitd
