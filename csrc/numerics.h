// The choices of arithmetic that decide a result's bits, on any executor.
#pragma once

namespace logitd {

enum class Dtype { Float32, BFloat16, Int16, Int8 };

constexpr bool is_integer(Dtype dtype) { return dtype >= Dtype::Int16; }

struct Numerics {
  Dtype products = Dtype::Float32;  // what is multiplied by a weight matrix is first rounded to it
  Dtype cache = Dtype::Float32;     // of the keys and values: that or Int16
};

}  // namespace logitd
