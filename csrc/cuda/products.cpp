#include "products.h"

#include "../require.h"

namespace logitd::cuda {
namespace {

// Up to here, reading the weights from cache for each few rows beats a tile that is mostly empty.
constexpr int kFewRows = 32;

size_t operand_bytes(const Layout& layout, size_t rows) {
  return rows * (layout.bytes + is_integer(layout.products) * layout.parts * sizeof(float));
}

Operand operand_at(std::byte* memory, const Layout& layout, size_t rows) {
  float* scales = reinterpret_cast<float*>(memory + rows * layout.bytes);
  return {memory, is_integer(layout.products) ? scales : nullptr, layout};
}

void prepare_rows(Device& device, int rows, const Preparing& job) {
  const Layout& layout = job.to.layout;
  if (!is_integer(layout.products)) device.launch_columns(rows, layout.width, PadRows{job});
  else device.launch_columns(rows, layout.parts * kWarp, RoundRows{job});
}

// Calls body(job) with the kernel for a tile of so many rows.
template <class Body>
auto with_kernel(Dtype dtype, bool is_few, const Product& product, Body body) {
  if (!is_integer(dtype)) {
    return is_few ? body(MultiplyFewFloats{product}) : body(MultiplyFloats{product});
  }
  if (is_few) return body(MultiplyFewIntegers{product});
  return dtype == Dtype::Int8 ? body(MultiplyInt8{product}) : body(MultiplyInt16{product});
}

}  // namespace

Weights::Weights(std::shared_ptr<Device> device, int outputs, int depth, WeightFormat format,
                 Dtype products)
    : device_(std::move(device)), outputs_(outputs) {
  require(outputs > 0 && depth > 0, "a matrix cannot be empty");
  require(!is_quantised(format) && products != Dtype::BFloat16, "a GPU has no such product");
  const Layout layout(products, format, depth);
  data_ = device_->take_from_slab(operand_bytes(layout, outputs));
  matrix_ = {operand_at(data_.get(), layout, outputs), nullptr};
}

size_t Weights::stored_row_bytes() const {
  return depth() * (matrix_.weights.layout.format == WeightFormat::Float32 ? 4 : 2);
}

void Weights::fill(int first, int count, const std::byte* rows) {
  require(0 <= first && first + count <= outputs_, "rows outside the matrix");
  Scratch stored(*device_);
  const std::byte* from = stored.upload(rows, count * stored_row_bytes());
  prepare_rows(*device_, count,
               {from, stored_row_bytes(), nullptr, nullptr, true, matrix_.weights.from(first)});
}

void Weights::set_bias(std::vector<float> bias) {
  require(int(bias.size()) == outputs_, "a bias has the wrong length");
  bias.resize(round_up(outputs_, 4));
  bias_ = device_->allocate(bias.size() * sizeof(float));
  device_->upload(bias_.get(), bias.data(), bias.size() * sizeof(float));
  matrix_.bias = reinterpret_cast<const float*>(bias_.get());
}

int Products::tile_rows(int rows) const {
  return with_kernel(dtype_, rows <= kFewRows, {}, [](const auto& job) { return job.kRows; });
}

Operand Products::prepare(Inputs inputs) {
  const Layout layout(dtype_, WeightFormat::Float32, inputs.depth);
  std::byte* room = prepared_.reserve<std::byte>(operand_bytes(layout, inputs.rows));
  const Operand to = operand_at(room, layout, inputs.rows);
  prepare_rows(device_, inputs.rows,
               {reinterpret_cast<const std::byte*>(inputs.in.data),
                inputs.in.stride * sizeof(float), inputs.sources, inputs.centre, false, to});
  return to;
}

void Products::launch(const Product& product, int tile_rows, int tiles) {
  with_kernel(dtype_, tile_rows <= kFewRows, product, [&](const auto& job) {
    device_.launch({tiles, divide_up(job.outputs, job.kOutputs)}, job);
  });
}

void Products::multiply(const Weights& weights, Inputs inputs, Rows out, bool accumulate) {
  const int height = tile_rows(inputs.rows);
  launch({prepare(inputs), inputs.rows, weights.outputs(), weights.matrix(), nullptr, nullptr, out,
          accumulate},
         height, divide_up(inputs.rows, height));
}

void Products::multiply(Tiles tiles, int outputs, Inputs inputs, Rows out) {
  launch({prepare(inputs), inputs.rows, outputs, {}, tiles.tiles, tiles.matrices, out, false},
         tiles.rows, tiles.count);
}

}  // namespace logitd::cuda
