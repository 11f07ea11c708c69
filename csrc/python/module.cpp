// The Python bindings, whose types are in src/logitd/_native.pyi.
//
// Only the long calls release the GIL: taking it back can cost a whole switch interval.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "distribution.h"
#include "kernels/kernels.h"
#include "pool.h"
#include "require.h"
#include "scalar.h"
#include "tree.h"

namespace logitd {
void bind_graph(nb::module_& m);
void bind_network(nb::module_& m);
void bind_cuda(nb::module_& m);
}  // namespace logitd

using namespace logitd;
using namespace nb::literals;

namespace {

void bind_tree(nb::module_& m) {
  nb::class_<Tree>(m, "Tree")
      .def(nb::init<int>())
      .def_prop_ro("capacity", &Tree::capacity)
      .def_prop_ro("size", &Tree::size)
      .def_prop_ro("held", &Tree::held)
      .def("admit",
           [](Tree& tree, Ids tokens, int room, int64_t space) {
             const int length = int(tokens.size());
             const Tree::Match found = tree.match(tokens.data(), length, space);
             std::vector<int32_t> slots;
             if (length - found.held <= room) tree.extend(tokens.data(), length, 0, slots, space);
             return std::pair(length - found.held, length - found.cached);
           },
           "tokens"_a, "room"_a, "namespace"_a = 0)
      .def("extend",
           [](Tree& tree, Ids tokens, int limit, int64_t space) {
             std::vector<int32_t> slots;
             slots.reserve(tokens.size());
             const int cached =
                 tree.extend(tokens.data(), int(tokens.size()), limit, slots, space);
             return std::pair(to_array(slots), cached);
           },
           "tokens"_a, "limit"_a, "namespace"_a = 0)
      .def("release", &Tree::release)
      .def("continuation", &Tree::continuation)
      .def("check", &Tree::check);
}

using RowToShape = std::tuple<Floats, double, int, double, double, bool>;

std::vector<Distribution> distributions(const std::vector<RowToShape>& rows, Pool& pool) {
  std::vector<std::optional<Distribution>> made(rows.size());
  pool.run_without_waiting(int(rows.size()), [&](int i, int) {
    const auto& [row, temperature, top_k, top_p, min_p, first] = rows[i];
    try {
      made[i].emplace(row.data(), int(row.size()), Shaping{temperature, top_k, top_p, min_p, first});
    } catch (const std::bad_alloc&) {  // a task must not throw
    }
  });
  std::vector<Distribution> all;
  for (auto& each : made) all.push_back(each ? std::move(*each) : throw std::bad_alloc());
  return all;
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
      .def_prop_ro("log_total", &Distribution::log_total)
      .def("draw", &Distribution::draw)
      .def("apportion",
           [](const Distribution& self, int32_t count, double offset) {
             Shares shares = self.apportion(count, offset);
             return std::pair(std::move(shares.tokens), std::move(shares.counts));
           })
      .def("logprobs",
           [](const Distribution& self) {
             auto row = new_array<float>({size_t(self.row_size())});
             self.write_logprobs(row.data());
             return row;
           })
      .def("split",
           [](const Distribution& self, uint64_t key, Ids streams, uint64_t step,
              std::optional<Vector<int32_t>> grouped) {
             require(!grouped || grouped->size() == streams.size(), "the sizes differ");
             Split split = self.split(key, streams.data(), streams.size(), step,
                                      grouped ? grouped->data() : nullptr);
             return std::pair(std::move(split.tokens), std::move(split.ends));
           },
           "key"_a, "streams"_a, "step"_a, "grouped"_a = nb::none());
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
  m.def("moments", [](Floats logprobs) {
    StandardArithmetic arithmetic;
    const Moments moments = kernels().moments(logprobs.data(), int(logprobs.size()));
    return std::pair(moments.entropy, moments.variance);
  });
  m.def("distributions", &distributions);
  m.def(
      "apply_mask",
      [](Vector<float> row, Ids words) {
        apply_mask(row.data(), int(row.size()), reinterpret_cast<const uint32_t*>(words.data()),
                   int(words.size()));
      },
      "row"_a.noconvert(), "words"_a);
}

// NumPy's and the C library's differ between processors in their last bit.
void bind_arithmetic(nb::module_& m) {
  m.def("exp", &exponential);
  m.def("log", &logarithm);
  m.def("log_add", &log_add);
  m.def("log_sum_exp", [](Vector<const double> logs) {
    const double *begin = logs.data(), *end = begin + logs.size();
    const double most = begin == end ? -INFINITY : *std::max_element(begin, end);
    if (std::isinf(most)) return most;
    double sum = 0;
    for (const double* log = begin; log != end; ++log) sum += exponential(*log - most);
    return most + logarithm(sum);
  });
}

void bind_machine(nb::module_& m) {
  m.def("instruction_set", [] { return kernels().name; });
  m.def(
      "burn",
      [](int64_t rounds) {
        kernels().burn(rounds);
        return rounds * kBurnFlopsPerRound;
      },
      nb::call_guard<nb::gil_scoped_release>());
  m.def("stream", [](Floats x) {
    nb::gil_scoped_release unlocked;
    return kernels().stream(x.data(), x.size());
  });
}

}  // namespace

NB_MODULE(_native, m) {
  // The engine's thread may hold a model when the interpreter exits.
  nb::set_leak_warnings(false);
  bind_graph(m);
  bind_network(m);
  bind_cuda(m);
  bind_tree(m);
  bind_sampling(m);
  bind_arithmetic(m);
  bind_machine(m);
}
