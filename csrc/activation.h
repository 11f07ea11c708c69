#pragma once

namespace logitd {

enum class Activation { Silu, Gelu, GeluTanh, Relu, ReluSquared, Sigmoid, Identity };

}  // namespace logitd
