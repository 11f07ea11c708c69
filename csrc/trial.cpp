#include "trial.h"

#include <algorithm>
#include <cstring>

#include "isa.h"
#include "scalar.h"

namespace logitd {

uint32_t Trial::random() { return state_ = state_ * 1664525 + 1013904223; }

std::vector<float> Trial::numbers(size_t count, float size) {
  std::vector<float> values(count);
  for (float& value : values) value = float(int32_t(random())) * 0x1p-29f * size;
  return values;
}

std::vector<std::byte> Trial::weights(WeightFormat format, size_t bytes) {
  std::vector<std::byte> made(bytes);
  for (size_t at = 0; at < bytes; at += 4) {
    // Without the top bit of their exponents, floats of every kind are finite. Those with eight
    // bits of exponent are kept close in size, or the largest alone would decide a sum.
    uint32_t word = (random() ^ state_ >> 15) & 0xbfbfbfbf;
    if (format == WeightFormat::Float32 || format == WeightFormat::BFloat16) word |= 0x3c003c00;
    std::memcpy(&made[at], &word, 4);
  }
  return made;
}

void Trial::note(const std::vector<float>& results) {
  results_.insert(results_.end(), results.begin(), results.end());
}

void Trial::note(double result) { note({float(result), float(result - float(result))}); }

bool Trial::same_bits(const Trial& other) const {
  return results_.size() == other.results_.size() &&
         !std::memcmp(results_.data(), other.results_.data(), results_.size() * sizeof(float));
}

void Trial::multiply(WeightFormat format, Dtype products, Shape shape, float size) {
  const auto [rows, depth, panels, panel_step] = shape;
  const size_t spanned = (panels - 1) * panel_step + 1, width = spanned * kPanel;
  const bool rounded = products == Dtype::BFloat16, prepared = rounded || needs_input_sums(format);
  const size_t stride = prepared ? PreparedRow(depth).size : depth;
  const auto packed = weights(format, spanned * panel_bytes(format, products, depth));
  const auto bias = numbers(width, size);
  auto in = numbers(rows * stride, size), out = numbers(rows * width, size);
  for (int r = 0; prepared && r < rows; ++r) {
    build_.prepare_row(numbers(depth, size).data(), depth, format, products, &in[r * stride]);
  }
  const auto multiply = rounded ? build_.multiply_rounded : build_.multiply;
  multiply({in.data(), stride, rows, depth, packed.data(), format, panels, size_t(panel_step),
            rows % 2 ? bias.data() : nullptr, rows % 3 == 1, out.data(), width});
  note(out);
  out.resize(depth);
  build_.widen_row(packed.data(), format, products, (rows + depth + panels) % kPanel, depth,
                   out.data());
  note(out);
}

void Trial::least_normal_sums() {
  const float x[] = {0x1p-126f, 0x1p-126f};
  uint32_t pairs[kPanel];
  // The odd weight is 1, and the even one goes from -2^-22 to nearly -2^-26.
  for (int i = 0; i < kPanel; ++i) pairs[i] = 0x3f80b480 - 0x20 * i;
  std::vector<float> in(PreparedRow(2).size), out(kPanel);
  build_.prepare_row(x, 2, WeightFormat::BFloat16, Dtype::BFloat16, in.data());
  build_.multiply_rounded({in.data(), 0, 1, 2, reinterpret_cast<const std::byte*>(pairs),
                           WeightFormat::BFloat16, 1, 1, nullptr, false, out.data(), 0});
  note(out);
}

void Trial::multiply_integers(WeightFormat format, Dtype products, Shape shape, int codes) {
  const IntegerKernels& build = *build_.integers;
  const auto [rows, depth, panels, panel_step] = shape;
  const size_t spanned = (panels - 1) * panel_step + 1, width = spanned * kPanel;
  const size_t bytes = panel_bytes(format, products, depth);
  auto packed = weights(format, spanned * bytes);
  if (is_quantised(format)) {
    const BlockLayout& layout = layout_of(format);
    for (size_t panel = 0; panel < packed.size(); panel += bytes) {
      for (int first = 0; first < depth; first += kBlockChain) {
        const int chain = std::min(kBlockChain, depth - first);
        const size_t end = panel + layout.bytes(first + chain);
        for (size_t at = end - layout.codes_bytes(chain); at < end; ++at) {
          packed[at] = std::byte(codes < 0 ? random() >> 24 : codes);
        }
      }
    }
  } else {
    const int stride = 1 + rows % 2, size = format == WeightFormat::Float32 ? 4 : 2;
    for (size_t output = 0; output < width; ++output) {
      const auto row = weights(format, round_up(depth * stride * size, 4));
      build.pack_row({row.data(), stride, format}, depth, products,
                     &packed[output / kPanel * bytes], output % kPanel);
    }
    std::vector<float> row(depth);
    build.widen_row(packed.data(), products, (rows + depth) % kPanel, depth, row.data());
    note(row);
  }
  const size_t chunk = chunk_bytes(products, group_of(format)) / sizeof(float);
  std::vector<float> in(round_up(depth, kIntegerBlock) / kIntegerBlock * rows * chunk);
  for (int r = 0; r < rows; ++r) {
    const auto row = codes < 0 ? numbers(depth) : std::vector<float>(depth, r % 2 ? -127 : 127);
    build.round_row(row.data(), depth, format, products, &in[r * chunk], rows * chunk);
  }
  const auto bias = numbers(width);
  auto out = numbers(rows * width);
  build.multiply({in.data(), rows * chunk, rows, depth, packed.data(), format, panels,
                  size_t(panel_step), rows % 2 ? bias.data() : nullptr, rows % 3 == 1, out.data(),
                  width},
                 products);
  note(out);
}

void Trial::attend_integers(int rows, int group, int size, int length, int window) {
  const IntegerKernels& build = *build_.integers;
  const int record = record_floats(size), width = group * size;
  std::vector<float> keys(length * record), values(length * record + kPanel), out(rows * width);
  std::vector<int64_t> offsets(length + kOffsetsPadding);
  for (int i = 0; i < length; ++i) {
    const int64_t at = offsets[i] = (length - 1 - i) * record;
    build.round_key_and_value(numbers(size).data(), numbers(size).data(), size, &keys[at],
                              &values[at]);
  }
  const auto queries = numbers(rows * width, 0.1f), sinks = numbers(group);
  std::vector<int> lengths;
  std::vector<const float*> from;
  std::vector<float*> to;
  for (int r = 0; r < rows; ++r) {
    lengths.push_back(length - rows + 1 + r);
    from.push_back(&queries[r * width]), to.push_back(&out[r * width]);
  }
  Queries job{rows, group, lengths.data(), size, window, 0.4f, window ? 3.f : 0,
              window ? sinks.data() : nullptr, nullptr};
  std::vector<float> scratch(job.scratch_floats()), first(job.softmax_floats()), second = first;
  job.scratch = scratch.data();
  build.round_queries(job, from.data());
  build.begin_softmax(job, first.data()), build.begin_softmax(job, second.data());
  const int middle = length / 2 / kRun * kRun;
  build.attend(job, {keys.data(), values.data(), offsets.data(), 0, rows, 0, middle}, first.data());
  build.attend(job, {keys.data(), values.data(), offsets.data(), 0, rows, middle, length},
               second.data());
  build.merge_softmax(job, second.data(), first.data());
  build.finish_softmax(job, first.data(), to.data());
  note(out);
}

void Trial::row_functions(int n) {
  const auto x = numbers(n), y = numbers(n);
  auto out = numbers(n);
  for (bool odd : {false, true}) {
    build_.normalise(x.data(), n, y.data(), odd ? x.data() : nullptr, 1e-5f, odd, odd, out.data());
    note(out);
    build_.scale(x.data(), n, 0.3f, odd, out.data());
    note(out);
    note(build_.exponentials(x.data(), n, 4, odd ? 0.09f : 1, out.data()));
    note(out);
  }
  for (int kind = 0; kind <= int(Activation::Identity); ++kind) {
    build_.activate(Activation(kind), x.data(), kind % 2 ? nullptr : y.data(), n, out.data());
    note(out);
  }
  build_.clamped_swiglu(x.data(), y.data(), n, 1.7f, 3, out.data());
  build_.add_products(x.data(), y.data(), n, out.data());
  note(out);
  build_.soft_cap(out.data(), n, 5);
  note(out);
  note(build_.maximum(x.data(), n));
  note(build_.divergence(x.data(), 4.1, y.data(), 4.2, n));
  build_.subtract(x.data(), n, 4.1, out.data());
  const Moments moments = build_.moments(out.data(), n);
  note({moments.entropy, moments.variance});
  std::vector<int32_t> above(n);
  above.resize(build_.find_above(x.data(), n / 5, n, 3, above.data()));
  note(std::vector<float>(above.begin(), above.end()));
}

void Trial::delta_step(int key_size, int columns) {
  const auto query = numbers(key_size), key = numbers(key_size), value = numbers(columns);
  auto state = numbers(key_size * kDeltaColumns), out = numbers(columns);
  for (bool recalls : {true, false}) {
    build_.delta_step({state.data(), state.data(), key_size, columns, query.data(), key.data(),
                       value.data(), 0.9f, 0.4f, recalls, out.data()});
    note(state), note(out);
  }
}

// The plain build takes nearly all of the time, so the shapes are the least that fill a tile.
bool passes_self_test(const Kernels& build) {
  StandardArithmetic arithmetic;
  Trial trials[] = {Trial(build), Trial(*supported_builds().back())};
  for (Trial& trial : trials) {
    for (auto format : {WeightFormat::Float32, WeightFormat::Float16, WeightFormat::BFloat16}) {
      trial.multiply(format, Dtype::Float32, {7, 9, build.tile_panels});
    }
    for (auto format :
         {WeightFormat::Q8_0, WeightFormat::Q5_1, WeightFormat::IQ4_NL, WeightFormat::FP8_32}) {
      trial.multiply(format, Dtype::Float32, {1, kSlab, 3});
    }
    trial.multiply(WeightFormat::BFloat16, Dtype::BFloat16, {7, 9, build.tile_panels});
    trial.multiply(WeightFormat::Q4_1, Dtype::BFloat16, {1, kSlab, 3});
    trial.multiply(WeightFormat::BFloat16, Dtype::BFloat16, {1, 6, 2}, Trial::kNearDenormal);
    trial.least_normal_sums();
    for (Dtype products : {Dtype::Int8, Dtype::Int16}) {
      trial.multiply_integers(WeightFormat::BFloat16, products, {6, 9, build.tile_panels});
      trial.multiply_integers(WeightFormat::Q5_1, products, {1, kSlab, 3});
    }
    trial.multiply_integers(WeightFormat::Q4_K, Dtype::Int8, {1, kIntegerBlock, 2});
    trial.attend_integers(1, 1, 8, 5, 0), trial.attend_integers(3, 3, 8, 5, 0);
    trial.row_functions(43);
    trial.delta_step(3, 19);
  }
  return trials[0].same_bits(trials[1]);
}

}  // namespace logitd
