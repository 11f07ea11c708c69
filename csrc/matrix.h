#pragma once

#include <memory>
#include <vector>

#include "graph.h"
#include "integer/kernels.h"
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
  static Rows reserve(Pages& pages, size_t rows, int width) {
    return {pages.reserve_floats(rows * stride_for(width)), stride_for(width)};
  }
};

// Of a row of weights as a file has it.
size_t stored_row_bytes(WeightFormat format, int depth);
void widen_stored_row(const std::byte* row, WeightFormat format, int depth, float* out);

// The weights of a linear layer or an embedding, packed in panels. They keep the checkpoint's
// format, except that floats are rounded for integer products.
class Matrix {
 public:
  Matrix(int outputs, int depth, WeightFormat format, Numerics numerics = {});

  int outputs() const { return outputs_; }
  int depth() const { return depth_; }
  Extent extent() const {
    return {reinterpret_cast<uintptr_t>(weights_.get()), panels() * panel_bytes()};
  }
  // A row as a file has it: floats, or the bytes of whole blocks.
  size_t element_bytes() const;
  size_t row_elements() const;

  // Copies in `count` outputs' weights, from `first` on. The strides count elements, and
  // blocks must be contiguous.
  void fill(int first, int count, const void* source, ptrdiff_t output_stride,
            ptrdiff_t depth_stride);
  void set_bias(std::vector<float> bias);
  // Says which input each column takes, where those that share a scale are not neighbours.
  void set_input_order(std::vector<int> order);

  // One output of one row, with the bits that `Products` gives it.
  float multiply_one(const float* in, int output) const;
  void read_row(int output, float* out) const;

 private:
  friend class Products;

  void multiply(const Multiply& job) const;
  bool is_rounded() const { return is_integer(products_) && !is_quantised(format_); }
  // Prepared rows lie as [chunk][row]. Only those of integers have several chunks.
  int chunks() const { return is_integer(products_) ? (depth_ - 1) / kIntegerBlock + 1 : 1; }
  size_t chunk_floats() const;
  void prepare_row(const float* in, float* out, size_t chunk_stride) const;
  bool prepares_inputs() const {
    return products_ != Dtype::Float32 || needs_input_sums(format_) || !input_order_.empty();
  }
  int panels() const { return (outputs_ + kPanel - 1) / kPanel; }
  size_t panel_bytes() const { return logitd::panel_bytes(format_, products_, depth_); }
  std::byte* panel(int index) const { return weights_.get() + index * panel_bytes(); }
  const float* bias(int panel) const { return bias_.empty() ? nullptr : &bias_[panel * kPanel]; }

  int outputs_, depth_;
  WeightFormat format_;
  Dtype products_;
  std::shared_ptr<std::byte> weights_;
  std::vector<float> bias_;
  std::vector<int> input_order_;  // may be empty
};

using Weights = std::shared_ptr<Matrix>;

// Linear layers with one input, fused. Each run of outputs that has one format is a matrix, and
// all but the last are whole panels.
class Projection {
 public:
  explicit Projection(std::vector<Weights> matrices);

  int outputs() const { return outputs_; }
  int depth() const { return matrices_.front()->depth(); }
  const std::vector<Weights>& matrices() const { return matrices_; }

 private:
  std::vector<Weights> matrices_;
  int outputs_ = 0;
};

// A graph's matrices as this executor has packed them, in the order of their descriptions.
class PackedWeights {
 public:
  explicit PackedWeights(std::vector<Projection> projections)
      : projections_(std::move(projections)) {}

  // Throws unless that matrix was packed, and has the shape that the graph expects.
  void check(MatrixRef matrix) const;
  const Projection& operator[](MatrixRef matrix) const { return projections_[matrix.index]; }
  // Checks a matrix whose rows are read one by one, and so must be in one piece.
  const Weights& table(MatrixRef matrix) const;

 private:
  std::vector<Projection> projections_;
};

// Matrix products that do not depend on each other, and so share one round of the pool.
class Products {
 public:
  void add(const Matrix& matrix, Rows in, int rows, Rows out, bool accumulate);
  void add(const Projection& projection, Rows in, int rows, Rows out, bool accumulate);
  // Computes those that were added, and forgets them.
  void run(Pool& pool);

 private:
  struct Product {
    const Matrix* matrix;
    Rows in, out;
    int rows;
    bool accumulate;
    // Its place among the rows that are prepared, and where they go.
    int first_row = 0;
    Rows prepared{};
    // How it is cut into tasks.
    int first_task = 0, abreast = 0, parts = 0, columns = 0, block_rows = 0, width = 0;

    int cut(int threads);
    void run(int task) const;
    void run_abreast(int task) const;
    size_t in_stride() const {
      return is_integer(matrix->products_) ? rows * in.stride : in.stride;
    }
  };

  void prepare_inputs(Pool& pool);

  std::vector<Product> products_;
  Pages prepared_;
};

}  // namespace logitd
