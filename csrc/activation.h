#pragma once

namespace logitd {

enum class Activation { Silu, Gelu, GeluTanh, Relu, Sigmoid, Identity };

}  // namespace logitd
