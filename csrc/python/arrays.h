// NumPy arrays, as the bindings take and return them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "require.h"

namespace logitd {

namespace nb = nanobind;

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = Vector<const int32_t>;
using Floats = Vector<const float>;
using Table = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class T>
nb::ndarray<nb::numpy, T> new_array(std::initializer_list<size_t> shape) {
  size_t count = 1;
  for (size_t extent : shape) count *= extent;
  T* data = new T[count];
  return {data, shape, nb::capsule(data, [](void* p) noexcept { delete[] static_cast<T*>(p); })};
}

template <class T>
nb::ndarray<nb::numpy, T> to_array(const std::vector<T>& values) {
  auto array = new_array<T>({values.size()});
  std::copy(values.begin(), values.end(), array.data());
  return array;
}

// The logits that any executor's head gives some hidden states.
template <class Head>
auto head_logits(Head& head, Table states) {
  require(states.shape(1) == size_t(head.width()), "the hidden states do not fit the head");
  auto logits = new_array<float>({states.shape(0), size_t(head.vocabulary())});
  {
    nb::gil_scoped_release unlocked;
    head.logits(states.data(), int(states.shape(0)), logits.data());
  }
  return logits;
}

}  // namespace logitd
