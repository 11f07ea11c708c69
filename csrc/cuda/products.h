#pragma once

#include "device.h"

namespace logitd::cuda {

// A matrix on the device. It keeps the checkpoint's floats, or rounds them for integer products.
class Weights {
 public:
  Weights(std::shared_ptr<Device> device, int outputs, int depth, WeightFormat format,
          Dtype products);

  int outputs() const { return outputs_; }
  int depth() const { return matrix_.weights.layout.depth; }
  size_t stored_row_bytes() const;
  const Matrix& matrix() const { return matrix_; }

  // Copies in `count` outputs' weights, from `first` on, as a file has them.
  void fill(int first, int count, const std::byte* rows);
  void set_bias(std::vector<float> bias);

 private:
  std::shared_ptr<Device> device_;
  int outputs_;
  Memory data_, bias_;
  Matrix matrix_;
};

using SharedWeights = std::shared_ptr<Weights>;

// Launches the kernels of matrix products.
class Products {
 public:
  // Rows of inputs: `in[sources[i]]`, or without those `in[i]`, less any centre.
  struct Inputs {
    Rows in;
    int rows, depth;
    const int32_t* sources = nullptr;
    const float* centre = nullptr;
  };
  // Where rows go through different matrices.
  struct Tiles {
    const Matrix* matrices;
    const Tile* tiles;
    int count, rows;  // the second is the most in one
  };

  Products(Device& device, Dtype dtype) : device_(device), dtype_(dtype) {}

  // The rows of a tile, when so many go through a matrix.
  int tile_rows(int rows) const;
  void multiply(const Weights& weights, Inputs inputs, Rows out, bool accumulate);
  void multiply(Tiles tiles, int outputs, Inputs inputs, Rows out);

 private:
  Operand prepare(Inputs inputs);
  void launch(const Product& product, int tile_rows, int tiles);

  Device& device_;
  const Dtype dtype_;
  Scratch prepared_{device_};
};

}  // namespace logitd::cuda
