#include <cmath>
#include <cstring>

#include "blocks.h"
#include "check.h"
#include "noise.h"

namespace {

using namespace logitd;

TEST(a_product_of_any_shape_is_near_a_sum_of_doubles) {
  Noise noise;
  Pool pool(3);
  Products products;
  for (int depth : {1, 9, 801}) {
    const Projection projection({noise.matrix(32, depth, WeightFormat::BFloat16),
                                 noise.matrix(16, depth, WeightFormat::Float32),
                                 noise.matrix(67, depth, WeightFormat::Float16)});
    for (int rows : {1, 2, 3, 4, 5, 6, 11, depth < 800 ? 101 : 25}) {
      Pages inputs, outputs;
      const Rows in = Rows::reserve(inputs, rows, depth);
      const Rows out = Rows::reserve(outputs, rows, projection.outputs());
      for (int r = 0; r < rows; ++r) std::copy_n(noise.numbers(depth).data(), depth, in[r]);
      products.add(projection, in, rows, out, false);
      products.run(pool);

      std::vector<float> weights(depth);
      int column = 0;
      for (const Weights& matrix : projection.matrices()) {
        for (int output = 0; output < matrix->outputs(); ++output, ++column) {
          const int r = column % rows;
          matrix->read_row(output, weights.data());
          double sum = 0;
          for (int k = 0; k < depth; ++k) sum += double(in[r][k]) * weights[k];
          CHECK(std::abs(out[r][column] - sum) < 1e-4);
          CHECK(out[r][column] == matrix->multiply_one(in[r], output));
        }
      }
    }
  }
}

TEST(rounded_inputs_give_the_same_bits_for_any_number_of_rows) {
  constexpr int kOutputs = 83, kRows = 7;
  Noise noise;
  Pool pool(3);
  Products products;
  for (auto format : {WeightFormat::Float16, WeightFormat::BFloat16, WeightFormat::Q5_1}) {
    const int depth = is_quantised(format) ? 800 : 771;
    // A product that is not rounded shares the round.
    const Projection projection({noise.matrix(16, depth, format, {Dtype::BFloat16}),
                                 noise.matrix(16, depth, format),
                                 noise.matrix(kOutputs, depth, format, {Dtype::BFloat16})});
    Pages inputs, outputs;
    const Rows in = Rows::reserve(inputs, kRows, depth);
    const Rows out = Rows::reserve(outputs, kRows, projection.outputs());
    for (int r = 0; r < kRows; ++r) std::copy_n(noise.numbers(depth).data(), depth, in[r]);
    for (int rows : {1, 3, kRows}) {
      products.add(projection, in, rows, out, false);
      products.run(pool);
      int column = 0;
      for (const Weights& matrix : projection.matrices()) {
        for (int output = 0; output < matrix->outputs(); output += 5) {
          const int r = output % rows;
          CHECK(out[r][column + output] == matrix->multiply_one(in[r], output));
        }
        column += matrix->outputs();
      }
    }
  }
}

TEST(blocks_give_pinned_bits_for_any_number_of_rows) {
  constexpr int kOutputs = 35, kDepth = 1024, kRows = 4;
  Noise noise;
  Pool pool(1);
  Products products;
  Pages inputs, outputs;
  const Rows in = Rows::reserve(inputs, kRows, kDepth);
  const Rows out = Rows::reserve(outputs, kRows, kOutputs);
  for (int r = 0; r < kRows; ++r) std::copy_n(noise.numbers(kDepth).data(), kDepth, in[r]);
  std::vector<float> weights(kDepth);
  uint64_t hash = 0;
  for (WeightFormat format : block_formats()) {
    const Weights matrix = noise.matrix(kOutputs, kDepth, format);
    std::vector<float> expected;
    for (int rows = kRows; rows > 0; --rows) {
      products.add(*matrix, in, rows, out, false);
      products.run(pool);
      std::vector<float> found;
      for (int r = 0; r < rows; ++r) found.insert(found.end(), out[r], out[r] + kOutputs);
      if (expected.empty()) expected = found;
      CHECK(std::equal(found.begin(), found.end(), expected.begin()));
    }
    const int output = int(format);
    matrix->read_row(output, weights.data());
    double sum = 0, size = 0;
    for (int k = 0; k < kDepth; ++k) {
      sum += double(in[0][k]) * weights[k];
      size += std::abs(weights[k]);
    }
    CHECK(std::abs(expected[output] - sum) < 1e-6 * size);
    CHECK(expected[output] == matrix->multiply_one(in[0], output));
    if (format > WeightFormat::MXFP4) continue;  // the tests of checkpoints pin those
    for (float value : expected) {
      uint32_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      hash = (hash ^ bits) * 1099511628211;
    }
  }
  CHECK(hash == 0x63f9bfcb19f8c8db);
}

}  // namespace
