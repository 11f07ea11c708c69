#include "matrix.h"

#include <algorithm>
#include <cstring>

#include "blocks.h"
#include "require.h"
#include "scalar.h"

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
void copy_column(const std::byte* from, ptrdiff_t stride, FloatLayout layout, int lane,
                 std::byte* panel) {
  layout.each_place(lane, [=](int k, size_t at) {
    std::memcpy(panel + at, from + k * stride * ptrdiff_t(Size), Size);
  });
}

size_t element_bytes(WeightFormat format) {
  return is_quantised(format) ? 1 : format == WeightFormat::Float32 ? 4 : 2;
}

void pack_row(const std::byte* from, ptrdiff_t stride, WeightFormat format, Dtype products,
              int depth, std::byte* panel, int lane) {
  if (is_quantised(format)) {
    pack_blocks(format, from, depth, panel, lane);
  } else if (is_integer(products)) {
    kernels().integers->pack_row({from, stride, format}, depth, products, panel, lane);
  } else {
    const FloatLayout layout(format, products, depth);
    (element_bytes(format) == 4 ? copy_column<4> : copy_column<2>)(from, stride, layout, lane, panel);
  }
}

}  // namespace

size_t stored_row_bytes(WeightFormat format, int depth) {
  return is_quantised(format) ? stored_bytes(format, depth) : depth * element_bytes(format);
}

void widen_stored_row(const std::byte* row, WeightFormat format, int depth, float* out) {
  thread_local std::vector<float> room;
  room.resize(std::max(room.size(), panel_bytes(format, Dtype::Float32, depth) / 4 + kPanel));
  auto* panel = reinterpret_cast<std::byte*>(room.data());
  pack_row(row, 1, format, Dtype::Float32, depth, panel, 0);
  kernels().widen_row(panel, format, Dtype::Float32, 0, depth, out);
}

size_t panel_bytes(WeightFormat format, Dtype products, int depth) {
  if (is_quantised(format)) return layout_of(format).bytes(depth);
  if (is_integer(products)) return rounded_panel_bytes(products, depth);
  return FloatLayout(format, products, depth).bytes();
}

Matrix::Matrix(int outputs, int depth, WeightFormat format, Numerics numerics)
    : outputs_(outputs), depth_(depth), format_(format), products_(numerics.products) {
  require(outputs > 0, "a matrix cannot be empty");
  check_rows(format, depth);
  require(!is_integer(products_) || !has_float_codes(format), "integers need integer codes");
  weights_ = take_from_slab(panels() * panel_bytes());
}

size_t Matrix::element_bytes() const { return logitd::element_bytes(format_); }

size_t Matrix::row_elements() const { return stored_row_bytes(format_, depth_) / element_bytes(); }

void Matrix::fill(int first, int count, const void* source, ptrdiff_t output_stride,
                  ptrdiff_t depth_stride) {
  if (first < 0 || first + count > outputs_) throw std::out_of_range("rows outside the matrix");
  require(!is_quantised(format_) || depth_stride == 1, "blocks must be contiguous");
  const ptrdiff_t size = element_bytes();
  StandardArithmetic arithmetic;
  for (int i = 0; i < count; ++i) {
    const std::byte* from = static_cast<const std::byte*>(source) + i * output_stride * size;
    pack_row(from, depth_stride, format_, products_, depth_, panel((first + i) / kPanel),
             (first + i) % kPanel);
  }
}

void Matrix::set_bias(std::vector<float> bias) {
  require(int(bias.size()) == outputs_, "a bias has the wrong length");
  bias.resize(panels() * kPanel);
  bias_ = std::move(bias);
}

void Matrix::set_input_order(std::vector<int> order) {
  const auto is_input = [this](int input) { return 0 <= input && input < depth_; };
  require(int(order.size()) == depth_ && std::all_of(order.begin(), order.end(), is_input),
          "an order does not fit the inputs");
  input_order_ = std::move(order);
}

void Matrix::multiply(const Multiply& job) const {
  if (is_integer(products_)) return kernels().integers->multiply(job, products_);
  (products_ == Dtype::BFloat16 ? kernels().multiply_rounded : kernels().multiply)(job);
}

size_t Matrix::chunk_floats() const {
  if (is_integer(products_)) return chunk_bytes(products_, group_of(format_)) / sizeof(float);
  return Rows::stride_for(PreparedRow(depth_).size);
}

void Matrix::prepare_row(const float* in, float* out, size_t chunk_stride) const {
  std::vector<float> ordered(input_order_.size());
  for (size_t k = 0; k < ordered.size(); ++k) ordered[k] = in[input_order_[k]];
  if (!ordered.empty()) in = ordered.data();
  if (!is_integer(products_)) return kernels().prepare_row(in, depth_, format_, products_, out);
  kernels().integers->round_row(in, depth_, format_, products_, out, chunk_stride);
}

float Matrix::multiply_one(const float* in, int output) const {
  const int index = output / kPanel;
  float out[kPanel];
  std::vector<float> prepared(prepares_inputs() ? chunks() * chunk_floats() : 0);
  if (prepares_inputs()) {
    prepare_row(in, prepared.data(), chunk_floats());
    in = prepared.data();
  }
  multiply(
      {in, chunk_floats(), 1, depth_, panel(index), format_, 1, 1, bias(index), false, out, 0});
  return out[output % kPanel];
}

void Matrix::read_row(int output, float* out) const {
  const std::byte* from = panel(output / kPanel);
  if (is_rounded()) kernels().integers->widen_row(from, products_, output % kPanel, depth_, out);
  else kernels().widen_row(from, format_, products_, output % kPanel, depth_, out);
}

Projection::Projection(std::vector<Weights> matrices) : matrices_(std::move(matrices)) {
  require(!matrices_.empty(), "a projection cannot be empty");
  for (const Weights& matrix : matrices_) {
    require(outputs_ % kPanel == 0 && matrix->depth() == depth(), "matrices cannot be fused");
    outputs_ += matrix->outputs();
  }
}

void PackedWeights::check(MatrixRef matrix) const {
  const Projection& packed = projections_.at(matrix.index);
  require(packed.outputs() == matrix.outputs && packed.depth() == matrix.depth,
          "a matrix was packed in another shape than the graph's");
}

const Weights& PackedWeights::table(MatrixRef matrix) const {
  check(matrix);
  require((*this)[matrix].matrices().size() == 1, "a table must have one format");
  return (*this)[matrix].matrices().front();
}

void Products::add(const Matrix& matrix, Rows in, int rows, Rows out, bool accumulate) {
  if (rows > 0) products_.push_back({&matrix, in, out, rows, accumulate});
}

void Products::add(const Projection& projection, Rows in, int rows, Rows out, bool accumulate) {
  for (const Weights& matrix : projection.matrices()) {
    add(*matrix, in, rows, out, accumulate);
    out.data += matrix->outputs();
  }
}

// Once for each row, and not in each of the tasks that read it.
void Products::prepare_inputs(Pool& pool) {
  const auto rows_of = [](const Product& each) {
    return each.matrix->prepares_inputs() ? each.rows : 0;
  };
  int rows = 0;
  size_t floats = 0;
  for (Product& product : products_) {
    product.first_row = rows;
    rows += rows_of(product);
    floats += rows_of(product) * product.matrix->chunks() * product.matrix->chunk_floats();
  }
  if (rows == 0) return;
  float* next = prepared_.reserve_floats(floats);
  for (Product& product : products_) {
    product.prepared = {next, product.matrix->chunk_floats()};
    next = product.prepared[rows_of(product) * product.matrix->chunks()];
  }
  pool.run_rows(rows, [this](int row, int) {
    const auto started = [row](const Product& each) { return each.first_row <= row; };
    const Product& product = std::partition_point(products_.begin(), products_.end(), started)[-1];
    row -= product.first_row;
    product.matrix->prepare_row(product.in[row], product.prepared[row],
                                product.rows * product.prepared.stride);
  });
  for (Product& product : products_) {
    if (product.matrix->prepares_inputs()) product.in = product.prepared;
  }
}

void Products::run(Pool& pool) {
  prepare_inputs(pool);
  int tasks = 0;
  for (Product& product : products_) {
    product.first_task = tasks;
    tasks += product.cut(pool.threads());
  }
  const Product *first = products_.data(), *last = first + products_.size();
  pool.run(tasks, [first, last](int task, int) {
    const auto started = [task](const Product& each) { return each.first_task <= task; };
    const Product& product = std::partition_point(first + 1, last, started)[-1];
    product.run(task - product.first_task);
  });
  products_.clear();
}

// Returns the number of tasks.
int Products::Product::cut(int threads) {
  const Kernels& build = kernels();
  const int panels = matrix->panels();
  const bool integers = is_integer(matrix->products_);
  abreast = (integers ? build.integers->panels_abreast : build.panels_abreast)(rows,
                                                                               matrix->format_);
  if (abreast > 1) {
    parts = std::min(threads, panels);
    columns = divide_up(divide_up(panels, parts), abreast);
    return parts * columns;
  }
  block_rows = int(round_up(divide_up(rows, divide_up(rows, kBlockRows)), build.tile_rows));
  width = int(round_up(std::max<size_t>(kTaskBytes / matrix->panel_bytes(), 1), 2));
  if (rows > 24) width = std::max(width, kPanelsPerBlockTask);
  width = int(round_up(width, build.tile_panels));
  columns = divide_up(panels, width);
  return divide_up(rows, block_rows) * columns;
}

// A core reads memory a quarter faster as four long streams than as one. So each thread has an
// equal part of the panels, a task's lie far apart in it, and the next task continues each of them.
void Products::Product::run_abreast(int task) const {
  const Matrix& m = *matrix;
  const auto edge = [&](int64_t part) { return int(m.panels() * part / parts); };
  const int first = edge(task / columns) + task % columns, end = edge(task / columns + 1);
  if (first >= end) return;
  m.multiply({in.data, in_stride(), rows, m.depth_, m.panel(first), m.format_,
              divide_up(end - first, columns), size_t(columns), m.bias(first), accumulate,
              out.data + first * kPanel, out.stride});
}

void Products::Product::run(int task) const {
  if (abreast > 1) return run_abreast(task);
  const Matrix& m = *matrix;
  const int row = task / columns * block_rows, first = task % columns * width;
  m.multiply({in[row], in_stride(), std::min(block_rows, rows - row), m.depth_, m.panel(first),
              m.format_, std::min(width, m.panels() - first), 1, m.bias(first), accumulate,
              out[row] + first * kPanel, out.stride});
}

}  // namespace logitd
