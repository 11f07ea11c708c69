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

namespace logitd {
namespace {

using namespace nb::literals;
using Numbers = std::vector<float>;
using MaybeView = std::optional<View>;
using Projections = std::vector<Projection>;
using Table = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Path = std::tuple<Ids, Ids, int, int, int, decltype(Segment::saves), int>;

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
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<int, int, WeightFormat, bool>(), "outputs"_a, "depth"_a, "format"_a,
           "rounded"_a = false)
      .def("set_bias", [](Matrix& matrix,
                          Floats bias) { matrix.set_bias({bias.data(), bias.data() + bias.size()}); })
      .def("fill", &fill);
  nb::class_<Projection>(m, "Projection")
      .def(nb::init<std::vector<Weights>>())
      .def_prop_ro("outputs", &Projection::outputs)
      .def_prop_ro("depth", &Projection::depth)
      .def_ro_static("panel", &kPanel);
}

void bind_operations(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("SILU", Activation::Silu)
      .value("GELU", Activation::Gelu)
      .value("GELU_TANH", Activation::GeluTanh)
      .value("RELU", Activation::Relu)
      .value("SIGMOID", Activation::Sigmoid)
      .value("IDENTITY", Activation::Identity);
  nb::class_<ClampedSwiglu>(m, "ClampedSwiglu").def(nb::init<float, float>());
  nb::class_<op::Embed>(m, "Embed")
      .def(nb::init<Weights, bool, float, View>(), "table"_a, "by_position"_a, "scale"_a, "out"_a);
  nb::class_<op::Normalise>(m, "Normalise")
      .def(nb::init<Numbers, Numbers, float, bool, View, View, bool>(), "weight"_a, "bias"_a,
           "epsilon"_a, "centred"_a, "x"_a, "out"_a, "accumulate"_a);
  nb::class_<op::Linear>(m, "Linear").def(nb::init<Projection, View, View, bool>());
  nb::class_<op::LowRank::Update>(m, "LowRankUpdate")
      .def(nb::init<Weights, Weights, float, int>(), "down"_a, "up"_a, "scale"_a, "column"_a);
  nb::class_<op::LowRank>(m, "LowRank").def(nb::init<decltype(op::LowRank::updates), View, View>());
  nb::class_<op::Activate>(m, "Activate")
      .def(nb::init<Activation, View, MaybeView, View>(), "activation"_a, "x"_a, "times"_a.none(),
           "out"_a);
  nb::class_<op::Scale>(m, "Scale")
      .def(nb::init<float, View, View, bool>(), "factor"_a, "x"_a, "out"_a, "accumulate"_a);
  nb::class_<op::RopeTable>(m, "RopeTable").def(nb::init<Numbers, float, View>());
  nb::class_<op::ScaleByPosition>(m, "ScaleByPosition").def(nb::init<float, int, View>());
  nb::class_<op::Attention>(m, "Attention")
      .def(nb::init<int, View, MaybeView, MaybeView, MaybeView, float, int, float, Numbers, View>(),
           "kv_layer"_a, "queries"_a, "keys"_a.none(), "values"_a.none(), "rope"_a.none(),
           "scale"_a, "window"_a, "soft_cap"_a, "sinks"_a, "out"_a);
  nb::class_<op::Experts>(m, "Experts")
      .def(nb::init<Projections, Projections, Numbers, decltype(op::Experts::activation), int, bool,
                    View, View, View, bool>(),
           "gate_and_up"_a, "down"_a, "scales"_a, "activation"_a, "per_token"_a, "renormalise"_a,
           "scores"_a, "x"_a, "out"_a, "accumulate"_a);
  nb::class_<op::Convolve>(m, "Convolve")
      .def(nb::init<Numbers, Numbers, bool, size_t, View, View>(), "weights"_a, "bias"_a,
           "by_token"_a, "state"_a, "x"_a, "out"_a)
      .def_prop_ro("state_floats", &op::Convolve::state_floats);
  nb::class_<op::DeltaRule>(m, "DeltaRule")
      .def(nb::init<int, Numbers, Numbers, size_t, View, View, View, View, View, View>(),
           "key_size"_a, "log_rates"_a, "step_biases"_a, "state"_a, "queries"_a, "keys"_a,
           "values"_a, "steps"_a, "betas"_a, "out"_a)
      .def_prop_ro("state_floats", &op::DeltaRule::state_floats);
}

void forward(Network& network, const std::vector<Path>& paths) {
  std::vector<Segment> segments;
  for (const auto& [tokens, slots, start, repeated, state, saves, adapter] : paths) {
    require(tokens.size() == slots.size(), "each token needs a slot");
    const int length = int(slots.size());
    segments.push_back(
        {tokens.data(), slots.data(), length, start, repeated, state, saves, adapter});
  }
  nb::gil_scoped_release unlocked;
  network.forward(segments);
}

auto read_head(Network& network, Ids slots, size_t k, bool whole_rows,
               std::optional<Table> reference) {
  const size_t rows = slots.size();
  auto totals = new_array<double>({rows});
  auto ids = new_array<int32_t>({rows, k});
  auto top = new_array<float>({rows, k});
  auto logprobs = new_array<float>({whole_rows ? rows : 0, size_t(network.head().vocabulary())});
  std::vector<Readout> readouts{readout::TopTokens{int(k), ids.data(), top.data()}};
  if (whole_rows) readouts.push_back(readout::WholeRow{logprobs.data()});
  auto divergences = new_array<float>({reference ? rows : 0});
  if (reference) {
    require(reference->shape(0) == rows && reference->shape(1) == logprobs.shape(1),
            "each slot needs a whole row of the reference's logits");
    readouts.push_back(readout::Divergence{reference->data(), divergences.data()});
  }
  {
    nb::gil_scoped_release unlocked;
    network.head().read(slots.data(), int(rows), totals.data(), readouts);
  }
  return std::tuple(totals, ids, top, logprobs, divergences);
}

// For each request: the token after each of its slots, the ids to report, and the sets to weigh.
using Asked = std::tuple<Ids, Ids, std::vector<Ids>>;

auto measure(Network& network, Ids slots, size_t k, const std::vector<Asked>& requests) {
  const size_t rows = slots.size();
  auto totals = new_array<double>({rows});
  auto top_ids = new_array<int32_t>({rows, k});
  auto top = new_array<float>({rows, k});
  std::vector<Readout> readouts{readout::TopTokens{int(k), top_ids.data(), top.data()}};
  const auto listed = [](Ids ids) { return std::vector(ids.data(), ids.data() + ids.size()); };
  nb::list found;
  size_t first = 0;
  for (const auto& [tokens, ids, sets] : requests) {
    const size_t count = tokens.size();
    auto logprobs = new_array<float>({count}), entropy = new_array<float>({count});
    auto variance = new_array<float>({count}), id_logprobs = new_array<float>({count, ids.size()});
    auto log_masses = new_array<float>({count, sets.size()});
    auto ranks = new_array<int32_t>({count});
    std::vector<std::vector<int32_t>> members;
    for (Ids set : sets) members.push_back(listed(set));
    readouts.push_back(readout::Measures{first, count, tokens.data(), listed(ids), std::move(members),
                                         logprobs.data(), entropy.data(), variance.data(),
                                         ranks.data(), id_logprobs.data(), log_masses.data()});
    found.append(std::tuple(logprobs, entropy, variance, ranks, id_logprobs, log_masses));
    first += count;
  }
  require(first == rows, "each slot needs a token");
  {
    nb::gil_scoped_release unlocked;
    network.head().read(slots.data(), int(rows), totals.data(), readouts);
  }
  return std::tuple(totals, top_ids, top, found);
}

auto hidden_states(Network& network, Ids slots) {
  const Head& head = network.head();
  head.check_slots(slots.data(), int(slots.size()));
  auto states = new_array<float>({slots.size(), size_t(head.width())});
  for (size_t i = 0; i < slots.size(); ++i) {
    std::copy_n(head.hidden_state(slots(i)), head.width(), states.data() + i * head.width());
  }
  return states;
}

auto head_logits(Head& head, Table states) {
  require(states.shape(1) == size_t(head.width()), "the hidden states do not fit the head");
  auto logits = new_array<float>({states.shape(0), size_t(head.vocabulary())});
  {
    nb::gil_scoped_release unlocked;
    head.logits(states.data(), int(states.shape(0)), logits.data());
  }
  return logits;
}

auto token_logits(Network& network, Ids slots, Ids tokens) {
  require(tokens.size() == slots.size(), "each token needs a slot");
  auto logits = new_array<float>({slots.size()});
  network.head().token_logits(slots.data(), tokens.data(), int(slots.size()), logits.data());
  return logits;
}

}  // namespace

void bind_graph(nb::module_& m) {
  bind_weights(m);
  nb::class_<View>(m, "View")
      .def(nb::init<int, int, int>())
      .def_ro("buffer", &View::buffer)
      .def_ro("offset", &View::offset)
      .def_ro("width", &View::width);
  nb::class_<Heads>(m, "Heads")
      .def(nb::init<int, int, int>());
  bind_operations(m);
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<std::vector<int>, std::vector<Heads>, size_t, size_t, std::vector<Operation>,
                    View, Weights, float>(),
           "buffers"_a, "kv_layers"_a, "token_floats"_a, "recurrent_floats"_a, "operations"_a,
           "hidden"_a, "head"_a, "logit_cap"_a);
}

void bind_network(nb::module_& m) {
  m.def("rejected_builds", [] { return chosen_build().rejected; });
  m.def("has_bfloat16_instructions", [] { return kernels().has_bfloat16_instructions; });
  nb::class_<Pool>(m, "Pool", nb::is_weak_referenceable()).def(nb::init<int>());
  nb::class_<Head>(m, "Head").def("logits", &head_logits);
  nb::class_<Network>(m, "Network")
      .def(nb::init<Graph, std::shared_ptr<Pool>>())
      .def_prop_ro("slot_bytes", &Network::slot_bytes)
      .def_prop_ro("state_bytes", &Network::state_bytes)
      .def("allocate", &Network::allocate)
      .def("forward", &forward)
      .def("read_head", &read_head, "slots"_a, "k"_a, "whole_rows"_a, "reference"_a = nb::none())
      .def("measure", &measure)
      .def("hidden_states", &hidden_states)
      .def("head", [](Network& network, Pool& pool) { return network.head().without_slots(pool); },
           nb::keep_alive<0, 2>())
      .def("token_logits", &token_logits);
}

}  // namespace logitd
