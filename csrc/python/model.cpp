// Bindings for building a graph and running it.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "arrays.h"
#include "blocks.h"
#include "isa.h"
#include "network.h"
#include "require.h"
#include "scalar.h"

namespace logitd {
namespace {

using namespace nb::literals;
using Numbers = std::vector<float>;
using MaybeView = std::optional<View>;
using Matrices = std::vector<MatrixRef>;
using Tapped = nb::ndarray<float, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using Taps = std::optional<std::pair<std::vector<int>, Tapped>>;
using Path = std::tuple<Ids, Ids, int, int, int, decltype(Segment::saves), int, int, Taps>;

void fill(Matrix& matrix, int first, nb::ndarray<nb::ro, nb::ndim<2>> rows) {
  require(rows.shape(1) == matrix.row_elements() && rows.itemsize() == matrix.element_bytes(),
          "the rows do not fit the matrix");
  nb::gil_scoped_release unlocked;
  matrix.fill(first, int(rows.shape(0)), rows.data(), rows.stride(0), rows.stride(1));
}

void bind_weights(nb::module_& m) {
  nb::enum_<WeightFormat> formats(m, "WeightFormat");
  formats.value("F32", WeightFormat::Float32)
      .value("F16", WeightFormat::Float16)
      .value("BF16", WeightFormat::BFloat16);
  for (WeightFormat format : block_formats()) formats.value(name_of(format), format);
  m.def("set_grid", &set_grid);
  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::Float32)
      .value("bfloat16", Dtype::BFloat16)
      .value("int16", Dtype::Int16)
      .value("int8", Dtype::Int8);
  nb::class_<Numerics>(m, "Numerics")
      .def(nb::init<Dtype, Dtype>(), "products"_a, "cache"_a)
      .def_ro("products", &Numerics::products);
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<int, int, WeightFormat, Numerics>(), "outputs"_a, "depth"_a, "format"_a,
           "numerics"_a = Numerics{})
      .def("set_bias",
           [](Matrix& matrix, Floats bias) {
             matrix.set_bias({bias.data(), bias.data() + bias.size()});
           })
      .def("set_input_order", &Matrix::set_input_order)
      .def("fill", &fill);
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<std::vector<Weights>>())
      .def_prop_ro("outputs", &Projection::outputs)
      .def_prop_ro("depth", &Projection::depth)
      .def_ro_static("panel", &kPanel);
  nb::class_<MappedTable>(m, "MappedTable")
      .def(nb::init<int, WeightFormat>(), "depth"_a, "format"_a)
      .def(nb::init<int, Numbers>(), "depth"_a, "values"_a)
      .def("add", [](MappedTable& table, nb::bytes path, size_t offset, int rows) {
        table.add({path.c_str(), path.size()}, offset, rows);
      });
}

void bind_operations(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("RELU", Activation::Relu)
      .value("RELU_SQUARED", Activation::ReluSquared)
      .value("SIGMOID", Activation::Sigmoid)
      .value("IDENTITY", Activation::Identity);
  nb::class_<ClampedSwiglu>(m, "ClampedSwiglu").def(nb::init<float, float>());
  nb::class_<op::Embed>(m, "Embed")
      .def(nb::init<MatrixRef, bool, float, View, bool>(), "table"_a, "by_position"_a, "scale"_a,
           "out"_a, "mapped"_a = false);
  nb::class_<op::EmbedNgrams::Hash>(m, "NgramHash")
      .def(nb::init<int, int, int>(), "tokens"_a, "modulus"_a, "first_row"_a);
  nb::class_<op::EmbedNgrams>(m, "EmbedNgrams")
      .def(nb::init<MatrixRef, std::vector<int64_t>, decltype(op::EmbedNgrams::hashes), int, View>(),
           "table"_a, "multipliers"_a, "hashes"_a, "boundary"_a, "out"_a);
  nb::class_<op::Normalise>(m, "Normalise")
      .def(nb::init<Numbers, Numbers, float, bool, View, View, bool>(), "weight"_a, "bias"_a,
           "epsilon"_a, "centred"_a, "x"_a, "out"_a, "accumulate"_a);
  nb::class_<op::Linear>(m, "Linear").def(nb::init<MatrixRef, View, View, bool>());
  nb::class_<op::LinearByHead>(m, "LinearByHead").def(nb::init<Matrices, View, View>());
  nb::class_<op::LowRank::Update>(m, "LowRankUpdate")
      .def(nb::init<MatrixRef, MatrixRef, float, int>(), "down"_a, "up"_a, "scale"_a, "column"_a);
  nb::class_<op::LowRank>(m, "LowRank").def(nb::init<decltype(op::LowRank::updates), View, View>());
  nb::class_<op::Activate>(m, "Activate")
      .def(nb::init<Activation, View, MaybeView, View>(), "activation"_a, "x"_a, "times"_a.none(),
           "out"_a);
  nb::class_<op::Scale>(m, "Scale")
      .def(nb::init<float, View, View, bool>(), "factor"_a, "x"_a, "out"_a, "accumulate"_a);
  nb::class_<op::Similarity>(m, "Similarity").def(nb::init<float, View, View, View>());
  nb::class_<op::RopeTable>(m, "RopeTable").def(nb::init<Numbers, float, int, View>());
  nb::class_<op::ScaleByPosition>(m, "ScaleByPosition").def(nb::init<float, int, View>());
  nb::class_<op::Index>(m, "Index")
      .def(nb::init<int, int, View, View, Numbers, float, View>(), "block"_a, "budget"_a,
           "queries"_a, "keys"_a, "key_norm"_a, "epsilon"_a, "block_rope"_a);
  nb::class_<op::Attention>(m, "Attention")
      .def(nb::init<int, View, MaybeView, MaybeView, MaybeView, float, int, float, Numbers, View,
                    std::optional<op::Index>>(),
           "kv_layer"_a, "queries"_a, "keys"_a.none(), "values"_a.none(), "rope"_a.none(),
           "scale"_a, "window"_a = 0, "soft_cap"_a = 0.f, "sinks"_a = Numbers{}, "out"_a,
           "index"_a = nb::none());
  nb::class_<SigmoidRouting>(m, "SigmoidRouting")
      .def(nb::init<Numbers, int, int, float>(), "biases"_a, "groups"_a, "chosen_groups"_a,
           "epsilon"_a);
  nb::class_<op::Experts>(m, "Experts")
      .def(nb::init<Matrices, Matrices, Numbers, decltype(op::Experts::activation), int, bool,
                    View, View, View, bool, std::optional<SigmoidRouting>>(),
           "gate_and_up"_a, "down"_a, "scales"_a, "activation"_a, "per_token"_a, "renormalise"_a,
           "scores"_a, "x"_a, "out"_a, "accumulate"_a, "sigmoid"_a.none());
  nb::class_<op::Convolve>(m, "Convolve")
      .def(nb::init<Numbers, Numbers, bool, View, View>(), "weights"_a, "bias"_a,
           "by_token"_a, "x"_a, "out"_a);
  nb::class_<op::LinearAttention>(m, "LinearAttention")
      .def(nb::init<int, Numbers, Numbers, View, View, View, View, MaybeView, float, Numbers,
                    View>(),
           "key_size"_a, "log_rates"_a, "step_biases"_a, "queries"_a, "keys"_a, "values"_a,
           "steps"_a, "betas"_a = nb::none(), "most_beta"_a = 1.f, "skips"_a = Numbers{}, "out"_a);
}

void forward(Executor& network, const std::vector<Path>& paths) {
  std::vector<Segment> segments;
  for (const auto& [tokens, slots, start, repeated, state, saves, adapter, lens, taps] : paths) {
    require(tokens.size() == slots.size(), "each token needs a slot");
    const int length = int(slots.size());
    segments.push_back(
        {tokens.data(), slots.data(), length, start, repeated, state, saves, adapter, lens});
    if (!taps) continue;
    const auto& [layers, out] = *taps;
    require(out.shape(0) == layers.size() && out.shape(1) == size_t(length - start) &&
                out.shape(2) == size_t(network.stream_width()),
            "the array of some taps has the wrong shape");
    segments.back().taps = layers, segments.back().tapped = out.data();
  }
  nb::gil_scoped_release unlocked;
  network.forward(segments);
}

// Checks that an array can be written in place, and has this shape.
template <class T, class... Extents>
T* output(nb::handle readout, const char* name, Extents... shape) {
  using Array = nb::ndarray<T, nb::ndim<sizeof...(shape)>, nb::c_contig, nb::device::cpu>;
  const auto array = nb::cast<Array>(readout.attr(name), false);
  size_t axis = 0;
  require(((array.shape(axis++) == size_t(shape)) && ...), "a readout's array has the wrong shape");
  return array.data();
}

std::vector<int32_t> listed(nb::handle ids) {
  const auto array = nb::cast<Ids>(ids);
  return {array.data(), array.data() + array.size()};
}

// `from` is one of the tuples in _backends/readouts.py. `made` keeps a reference's logits alive.
decltype(Readout::kind) convert(const Executor& network, nb::handle from, size_t rows,
                                std::vector<Table>& made) {
  const auto kind = nb::cast<std::string>(from.type().attr("__name__"));
  if (kind == "Summary") {
    const int k = nb::cast<int>(from.attr("top_ids").attr("shape")[1]);
    return readout::Summary{k, output<double>(from, "log_sum_exp", rows),
                            output<int32_t>(from, "top_ids", rows, k),
                            output<float>(from, "top_logprobs", rows, k)};
  }
  if (kind == "WholeRows") {
    return readout::WholeRows{output<float>(from, "logprobs", rows, network.vocabulary())};
  }
  if (kind == "TokenLogits") {
    return readout::TokenLogits{listed(from.attr("tokens")), output<float>(from, "logits", rows)};
  }
  if (kind == "HiddenStates") {
    return readout::HiddenStates{output<float>(from, "states", rows, network.hidden_size())};
  }
  if (kind == "Divergences") {
    const nb::object found = from.attr("reference").attr("logits")(from.attr("reference_states"));
    const Table& logits = made.emplace_back(nb::cast<Table>(found));
    require(logits.shape(0) == rows && logits.shape(1) == size_t(network.vocabulary()),
            "each slot needs a whole row of the reference's logits");
    return readout::Divergences{logits.data(), output<float>(from, "nats", rows)};
  }
  require(kind == "Measurements", "no such readout");
  const std::vector<int32_t> ids = listed(from.attr("measures").attr("ids"));
  std::vector<std::vector<int32_t>> sets;
  for (nb::handle set : nb::object(from.attr("measures").attr("sets"))) sets.push_back(listed(set));
  float* log_masses = output<float>(from, "log_masses", rows, sets.size());
  return readout::Measurements{listed(from.attr("tokens")), ids, std::move(sets),
                               output<float>(from, "logprobs", rows),
                               output<float>(from, "entropy", rows),
                               output<float>(from, "variance", rows),
                               output<int32_t>(from, "rank", rows),
                               output<float>(from, "id_logprobs", rows, ids.size()), log_masses};
}

void read_slots(Executor& network, Ids slots,
                const std::vector<std::pair<size_t, nb::object>>& placed) {
  std::vector<Table> made;
  std::vector<Readout> readouts;
  for (const auto& [first, each] : placed) {
    const size_t rows = nb::len(nb::object(each[0]));
    readouts.push_back({first, rows, convert(network, each, rows, made)});
  }
  std::optional<nb::gil_scoped_release> unlocked;
  for (const Readout& each : readouts) {
    if (each.needs_rows() && !unlocked) unlocked.emplace();
  }
  network.read(slots.data(), int(slots.size()), readouts);
}

// In doubles and in a fixed order, which NumPy does not promise.
Numbers multiply_exactly(Table rows, const Numbers& x) {
  require(rows.shape(1) == x.size(), "the rows do not fit the vector");
  nb::gil_scoped_release unlocked;
  StandardArithmetic arithmetic;
  Numbers out;
  for (const float* row = rows.data(); out.size() < rows.shape(0); row += x.size()) {
    double sum = 0;
    for (size_t i = 0; i < x.size(); ++i) sum += double(row[i]) * x[i];
    out.push_back(float(sum));
  }
  return out;
}

}  // namespace

void bind_graph(nb::module_& m) {
  nb::class_<MatrixRef>(m, "MatrixRef")
      .def(nb::init<int, int, int>())
      .def_ro("index", &MatrixRef::index)
      .def_ro("outputs", &MatrixRef::outputs)
      .def_ro("depth", &MatrixRef::depth);
  nb::class_<View>(m, "View")
      .def(nb::init<int, int, int>())
      .def_ro("buffer", &View::buffer)
      .def_ro("offset", &View::offset)
      .def_ro("width", &View::width);
  nb::class_<Heads>(m, "Heads")
      .def(nb::init<int, int, int>());
  bind_operations(m);
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<std::vector<int>, std::vector<Heads>, std::vector<Operation>, View, MatrixRef,
                    float, decltype(Graph::head_updates), View, std::vector<int>>(),
           "buffers"_a, "kv_layers"_a, "operations"_a, "hidden"_a, "head"_a, "logit_cap"_a,
           "head_updates"_a = nb::list(), "stream"_a = View{}, "layer_starts"_a = nb::list());
}

void bind_network(nb::module_& m) {
  bind_weights(m);
  m.def("rejected_builds", [] { return chosen_build().rejected; });
  m.def("has_bfloat16_instructions", [] { return kernels().has_bfloat16_instructions; });
  m.def("multiply_exactly", &multiply_exactly);
  nb::class_<Pool>(m, "Pool", nb::is_weak_referenceable()).def(nb::init<int>());
  nb::class_<Head>(m, "Head").def("logits", &head_logits<Head>);
  nb::class_<Executor>(m, "Executor")
      .def_prop_ro("slot_bytes", &Executor::slot_bytes)
      .def_prop_ro("state_bytes", &Executor::state_bytes)
      .def_prop_ro("hidden_size", &Executor::hidden_size)
      .def_prop_ro("hidden_centre", &Executor::hidden_centre)
      .def("centre_head", &Executor::centre_head)
      .def("allocate", &Executor::allocate)
      .def("forward", &forward)
      .def("read", &read_slots);
  nb::class_<Network, Executor>(m, "Network")
      .def(nb::init<Graph, std::vector<Projection>, std::vector<MappedTable>, Numerics,
                    std::shared_ptr<Pool>>())
      .def("head", [](Network& network) { return network.head().without_slots(); });
}

}  // namespace logitd
