#include <cmath>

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

}  // namespace
