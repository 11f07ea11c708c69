#pragma once

#include "attention.h"
#include "integer/kernels.h"

namespace logitd {

// Attention on a cache of 16-bit integers.
class IntegerAttention final : public Attention {
 public:
  IntegerAttention(Pool& pool, Heads heads);

  void store(int layer, int slot, float* keys, const float* values) override;
  void attend(const op::Attention& op, int layer, Rows queries, Rows out) override;

  // As those of `Executor`.
  std::vector<float> cached_keys(int layer, int slot) const;
  void centre_keys(int layer, std::vector<float> centre);

 private:
  struct Task {
    const Bundle& bundle;
    int layer, head;
    Queries job;
  };

  void reserve(int most_rows, int longest) override;
  Task task(const op::Attention& op, int layer, int index, int thread) const;
  template <class Use>
  void with_rows(const Task& task, Rows rows, const Use& use) const;
  bool attend_stretch(const Task& task, int stretch, float* softmax) const;
  float* softmax(size_t index) const { return softmaxes_.floats() + index * softmax_floats_; }

  const IntegerKernels& kernels_ = *kernels().integers;
  std::vector<std::vector<float>> centres_;  // by layer, and empty where there is none
  Pages scratch_, softmaxes_;
  size_t scratch_floats_ = 0, softmax_floats_ = 0;
  int stretches_ = 0;
  bool in_parts_ = false;
};

}  // namespace logitd
