// The Python bindings, whose types are in src/logitd/_native.pyi.
//
// Only the long calls release the GIL: taking it back can cost a whole switch interval.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "distribution.h"
#include "network.h"
#include "tree.h"

namespace nb = nanobind;
using namespace logitd;
using namespace nb::literals;

namespace {

template <class T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = Vector<const int32_t>;
using Floats = Vector<const float>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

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

std::vector<float> to_vector(const Floats& x) { return {x.data(), x.data() + x.size()}; }

void bind_weights(nb::module_& m) {
  nb::enum_<WeightType>(m, "WeightType")
      .value("F32", WeightType::Float32)
      .value("F16", WeightType::Float16)
      .value("BF16", WeightType::BFloat16);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<int, int, WeightType>())
      .def("set_bias", [](Matrix& matrix, Floats bias) { matrix.set_bias(to_vector(bias)); })
      .def("fill", [](Matrix& matrix, int first, nb::ndarray<nb::ro, nb::ndim<2>> rows) {
        if (int(rows.shape(1)) != matrix.depth() || rows.itemsize() != matrix.element_bytes()) {
          throw std::invalid_argument("the rows do not fit the matrix");
        }
        nb::gil_scoped_release unlocked;
        matrix.fill(first, int(rows.shape(0)), rows.data(), rows.stride(0), rows.stride(1));
      });
  nb::class_<Norm>(m, "Norm").def(
      "__init__", [](Norm* norm, Floats weight, Floats bias, float epsilon, bool centred) {
        new (norm) Norm{to_vector(weight), to_vector(bias), epsilon, centred};
      });
}

void forward(Network& network, const std::vector<std::tuple<Ids, Ids, int>>& paths) {
  std::vector<Segment> segments;
  for (const auto& [tokens, slots, start] : paths) {
    if (tokens.size() != slots.size()) throw std::invalid_argument("each token needs a slot");
    segments.push_back({tokens.data(), slots.data(), int(slots.size()), start});
  }
  nb::gil_scoped_release unlocked;
  network.forward(segments);
}

auto summarise(Network& network, Ids slots, size_t k, bool dense) {
  const size_t rows = slots.size();
  auto totals = new_array<double>({rows});
  auto ids = new_array<int32_t>({rows, k});
  auto top = new_array<float>({rows, k});
  auto logprobs = new_array<float>({dense ? rows : 0, size_t(network.vocabulary())});
  {
    nb::gil_scoped_release unlocked;
    network.summarise(slots.data(), int(rows), int(k),
                      {totals.data(), ids.data(), top.data(), dense ? logprobs.data() : nullptr});
  }
  return std::tuple(totals, ids, top, logprobs);
}

auto token_logits(Network& network, Ids slots, Ids tokens) {
  if (tokens.size() != slots.size()) throw std::invalid_argument("each token needs a slot");
  auto logits = new_array<float>({slots.size()});
  network.token_logits(slots.data(), tokens.data(), int(slots.size()), logits.data());
  return logits;
}

void bind_network(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("RELU", Activation::Relu);
  nb::class_<Heads>(m, "Heads").def(nb::init<int, int, int>());
  nb::class_<AttentionLayer>(m, "AttentionLayer").def(nb::init<int, float, int, float>());
  nb::class_<Network>(m, "Network")
      .def(nb::init<int, Heads, int>())
      .def("add_buffer", &Network::add_buffer)
      .def("add_rotation",
           [](Network& network, Floats frequencies, float amplitude) {
             return network.add_rotation(to_vector(frequencies), amplitude);
           })
      .def("add_embedding", &Network::add_embedding)
      .def("add_positions", &Network::add_positions)
      .def("add_norm", &Network::add_norm, "norm"_a, "source"_a, "target"_a,
           "accumulate"_a = false, "offset"_a = 0, "groups"_a = 1)
      .def("add_linear", &Network::add_linear, "matrix"_a, "source"_a, "target"_a,
           "accumulate"_a = false)
      .def("add_activation", &Network::add_activation)
      .def("add_attention", &Network::add_attention)
      .def("set_head", &Network::set_head)
      .def_prop_ro("vocab_size", &Network::vocabulary)
      .def_prop_ro("slot_bytes", &Network::slot_bytes)
      .def("allocate", &Network::allocate)
      .def("forward", &forward)
      .def("summarise", &summarise)
      .def("token_logits", &token_logits);
}

void bind_tree(nb::module_& m) {
  nb::class_<Tree>(m, "Tree")
      .def(nb::init<int>())
      .def_prop_ro("capacity", &Tree::capacity)
      .def_prop_ro("size", &Tree::size)
      .def_prop_ro("held", &Tree::held)
      .def("admit",
           [](Tree& tree, Ids tokens, int room) {
             const int length = int(tokens.size());
             const Tree::Match found = tree.match(tokens.data(), length);
             std::vector<int32_t> slots;
             if (length - found.held <= room) tree.extend(tokens.data(), length, 0, slots);
             return std::pair(length - found.held, length - found.cached);
           })
      .def("extend",
           [](Tree& tree, Ids tokens, int limit) {
             std::vector<int32_t> slots;
             slots.reserve(tokens.size());
             const int cached = tree.extend(tokens.data(), int(tokens.size()), limit, slots);
             return std::pair(to_array(slots), cached);
           })
      .def("release", &Tree::release)
      .def("continuation", &Tree::continuation)
      .def("check", &Tree::check);
}

void bind_sampling(nb::module_& m) {
  nb::class_<Distribution>(m, "Distribution")
      .def("__init__",
           [](Distribution* self, Floats row, double temperature, int top_k, double top_p,
              double min_p, bool temperature_first) {
             new (self) Distribution(row.data(), int(row.size()),
                                     {temperature, top_k, top_p, min_p, temperature_first});
           })
      .def_prop_ro("empty", &Distribution::empty)
      .def("draw", &Distribution::draw)
      .def("logprobs",
           [](const Distribution& self) {
             auto row = new_array<float>({size_t(self.row_size())});
             self.write_logprobs(row.data());
             return row;
           })
      .def("split", [](const Distribution& self, uint64_t key, Ids streams, uint64_t step,
                       Vector<int32_t> grouped) {
        if (grouped.size() != streams.size()) throw std::invalid_argument("the sizes differ");
        Split split = self.split(key, streams.data(), streams.size(), step, grouped.data());
        return std::pair(std::move(split.tokens), std::move(split.ends));
      });
  m.def("uniform", &uniform);
  m.def("top", [](Floats row, int k) {
    std::vector<Ranked> top;
    select_top(row.data(), int(row.size()), 0, k, top);
    std::pair<std::vector<int32_t>, std::vector<float>> columns;
    for (const Ranked& entry : top) {
      columns.first.push_back(entry.id);
      columns.second.push_back(entry.value);
    }
    return columns;
  });
  m.def("rank", [](Floats row, size_t token) {
    if (token >= row.size()) throw std::out_of_range("no such token");
    return rank_of(row.data(), int(row.size()), int(token));
  });
  m.def(
      "apply_mask",
      [](Vector<float> row, Ids words) {
        apply_mask(row.data(), int(row.size()), reinterpret_cast<const uint32_t*>(words.data()),
                   int(words.size()));
      },
      "row"_a.noconvert(), "words"_a);
}

void bind_machine(nb::module_& m) {
  m.def("instruction_set", [] { return kernels().name; });
  m.def(
      "burn",
      [](int64_t rounds) {
        kernels().burn(rounds);
        return rounds * kBurnFlopsPerRound;
      },
      WithoutGil());
  m.def("stream", [](Floats x) {
    nb::gil_scoped_release unlocked;
    return kernels().stream(x.data(), x.size());
  });
}

}  // namespace

NB_MODULE(_native, m) {
  // The engine's thread may hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  bind_weights(m);
  bind_network(m);
  bind_tree(m);
  bind_sampling(m);
  bind_machine(m);
}
