#include "matrix.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace logitd {
namespace {

// A block of rows stays in the second-level cache while the weights pass by.
constexpr int kBlockRows = 96;
constexpr size_t kTaskBytes = 32 << 10;
// With many rows, a task must be wide enough to pay for bringing its block of them in.
constexpr int kPanelsPerBlockTask = 4;

int divide_up(int n, int step) { return (n + step - 1) / step; }

// Tensors in a file need not be aligned, hence the copies.
template <size_t Size>
void copy_column(const std::byte* from, ptrdiff_t stride, int depth, std::byte* to) {
  for (ptrdiff_t k = 0; k < depth; ++k) {
    std::memcpy(to + k * kPanel * Size, from + k * stride * ptrdiff_t(Size), Size);
  }
}

}  // namespace

Matrix::Matrix(int outputs, int depth, WeightType type)
    : outputs_(outputs), depth_(depth), type_(type) {
  if (outputs < 1 || depth < 1) throw std::invalid_argument("a matrix cannot be empty");
  weights_ = Pages(panels() * panel_bytes());
}

void Matrix::fill(int first, int count, const void* source, ptrdiff_t output_stride,
                  ptrdiff_t depth_stride) {
  if (first < 0 || first + count > outputs_) throw std::out_of_range("rows outside the matrix");
  const ptrdiff_t size = element_bytes();
  for (int i = 0; i < count; ++i) {
    int lane = (first + i) % kPanel;
    if (type_ == WeightType::BFloat16) lane = lane % 8 * 2 + lane / 8;  // see load_bfloat16_pairs
    const std::byte* from = static_cast<const std::byte*>(source) + i * output_stride * size;
    std::byte* to = panel((first + i) / kPanel) + lane * size;
    (size == 4 ? copy_column<4> : copy_column<2>)(from, depth_stride, depth_, to);
  }
}

void Matrix::set_bias(std::vector<float> bias) {
  if (int(bias.size()) != outputs_) throw std::invalid_argument("a bias has the wrong length");
  bias.resize(panels() * kPanel);
  bias_ = std::move(bias);
}

void Matrix::multiply(Pool& pool, Rows in, int rows, Rows out, bool accumulate) const {
  if (most_panels_abreast(rows) > 1) return multiply_few(pool, in, rows, out, accumulate);
  const int block_rows = int(round_up(divide_up(rows, divide_up(rows, kBlockRows)), 6));
  const int blocks = divide_up(rows, block_rows);
  int width = int(round_up(std::max<size_t>(kTaskBytes / panel_bytes(), 1), 2));
  if (rows > 24) width = std::max(width, kPanelsPerBlockTask);
  const int columns = divide_up(panels(), width);
  const Kernels& kernel = kernels();
  pool.run(blocks * columns, [&](int task, int) {
    const int row = task / columns * block_rows, first = task % columns * width;
    kernel.multiply({in[row], in.stride, std::min(block_rows, rows - row), depth_, panel(first),
                     type_, std::min(width, panels() - first), 1, bias(first), accumulate,
                     out[row] + first * kPanel, out.stride});
  });
}

// A core reads memory a quarter faster as four long streams than as one. So a task's panels lie
// far apart, and the next task continues each of them.
void Matrix::multiply_few(Pool& pool, Rows in, int rows, Rows out, bool accumulate) const {
  const int fewest = divide_up(panels(), most_panels_abreast(rows));
  const int tasks = std::min(panels(), int(round_up(fewest, pool.threads())));
  const Kernels& kernel = kernels();
  pool.run(tasks, [&](int first, int) {
    kernel.multiply({in.data, in.stride, rows, depth_, panel(first), type_,
                     divide_up(panels() - first, tasks), size_t(tasks), bias(first), accumulate,
                     out.data + first * kPanel, out.stride});
  });
}

float Matrix::multiply_one(const float* in, int output) const {
  const int index = output / kPanel;
  float out[kPanel];
  kernels().multiply({in, 0, 1, depth_, panel(index), type_, 1, 1, bias(index), false, out, 0});
  return out[output % kPanel];
}

void Matrix::read_row(int output, float* out) const {
  kernels().widen_row(panel(output / kPanel), type_, output % kPanel, depth_, out);
}

}  // namespace logitd
