// Runs one build's kernels on made-up numbers, for comparison with another's.
#pragma once

#include <vector>

#include "integer/kernels.h"

namespace logitd {

// Each call makes up the same numbers on every build, and gives all that the kernels wrote. Buffers
// are no larger than they must be, so that a sanitizer sees any access past them.
class Trial {
 public:
  explicit Trial(const Kernels& build) : build_(build) {}

  struct Shape {
    int rows, depth, panels;
    int panel_step = 1;
  };

  static constexpr float kNearDenormal = 0x1p-124f;

  // The inputs, and what the product is added to, are up to four times `size`.
  void multiply(WeightFormat format, Dtype products, Shape shape, float size = 1);
  // Sums of bfloat16 products just under the least normal float, of which only some round up to it.
  void least_normal_sums();
  // With `codes` from 0 to 255, a file's codes are all that byte, and every input is the largest.
  void multiply_integers(WeightFormat format, Dtype products, Shape shape, int codes = -1);
  // The last `rows` positions of a path attend to it, on a cache of integers.
  void attend_integers(int rows, int group, int size, int length, int window);
  void row_functions(int n);
  void delta_step(int key_size, int columns);

  bool same_bits(const Trial& other) const;

 private:
  uint32_t random();
  std::vector<float> numbers(size_t count, float size = 1);
  std::vector<std::byte> weights(WeightFormat format, size_t bytes);
  void note(const std::vector<float>& results);
  void note(double result);

  const Kernels& build_;
  uint32_t state_ = 1;
  std::vector<float> results_;
};

}  // namespace logitd
