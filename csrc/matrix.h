#pragma once

#include <vector>

#include "kernels/kernels.h"
#include "pages.h"
#include "pool.h"

namespace logitd {

// Rows of floats, each padded to whole panels.
struct Rows {
  float* data;
  size_t stride;

  float* operator[](size_t row) const { return data + row * stride; }
  // The extra panel keeps the rows of a tile out of each other's cache sets.
  static size_t stride_for(int width) { return round_up(width, 2 * kPanel) + kPanel; }
};

// The weights of a linear layer or an embedding, in the checkpoint's type, packed in panels.
class Matrix {
 public:
  Matrix(int outputs, int depth, WeightType type);

  int outputs() const { return outputs_; }
  int depth() const { return depth_; }
  size_t element_bytes() const { return type_ == WeightType::Float32 ? 4 : 2; }

  // Copies in `count` outputs' weights, from `first` on. The strides count elements.
  void fill(int first, int count, const void* source, ptrdiff_t output_stride,
            ptrdiff_t depth_stride);
  void set_bias(std::vector<float> bias);

  void multiply(Pool& pool, Rows in, int rows, Rows out, bool accumulate) const;
  // One output of one row, with the bits that `multiply` gives it.
  float multiply_one(const float* in, int output) const;
  void read_row(int output, float* out) const;

 private:
  void multiply_few(Pool& pool, Rows in, int rows, Rows out, bool accumulate) const;
  int panels() const { return (outputs_ + kPanel - 1) / kPanel; }
  size_t panel_bytes() const { return size_t(depth_) * kPanel * element_bytes(); }
  std::byte* panel(int index) const { return weights_.bytes() + index * panel_bytes(); }
  const float* bias(int panel) const { return bias_.empty() ? nullptr : &bias_[panel * kPanel]; }

  int outputs_, depth_;
  WeightType type_;
  Pages weights_;
  std::vector<float> bias_;
};

}  // namespace logitd
