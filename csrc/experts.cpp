#include "experts.h"

#include <numeric>

#include "gates.h"

namespace logitd {
namespace {

// Sets to -inf the scores outside the best groups.
void keep_best_groups(const SigmoidRouting& routing, std::vector<float>& scores,
                      std::vector<Ranked>& top) {
  const int size = int(scores.size()) / routing.groups;
  std::vector<float> sums(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    select_top(&scores[group * size], size, 0, 2, top);
    for (Ranked best : top) sums[group] += best.value;
  }
  select_top(sums.data(), routing.groups, 0, routing.groups, top);
  for (size_t place = routing.chosen_groups; place < top.size(); ++place) {
    std::fill_n(&scores[top[place].id * size], size, -INFINITY);
  }
}

}  // namespace

void Experts::route_by_softmax(const op::Experts& op, float* scores, std::vector<Ranked>& top,
                               Choice* choices) {
  const int count = op.scores.width, k = op.per_token;
  select_top(scores, count, 0, k, top);
  top.resize(k, {NAN, 0});  // short only if the model overflowed, which must then show
  const float most = top[0].value;
  double total = 0;
  for (const Ranked& chosen : top) total += exponential(chosen.value - most);
  if (!op.renormalise) total = kernels().exponentials(scores, count, most, 1, nullptr);
  for (int i = 0; i < k; ++i) {
    choices[i] = {top[i].id, expert_weight(top[i].value, most, total, op.scales[top[i].id]), 0};
  }
}

void Experts::route_by_sigmoids(const op::Experts& op, float* scores, std::vector<Ranked>& top,
                                Choice* choices) {
  const SigmoidRouting& routing = *op.sigmoid;
  const int count = op.scores.width, k = op.per_token;
  kernels().activate(Activation::Sigmoid, scores, nullptr, count, scores);
  std::vector<float> biased = routing.biases;
  kernels().scale(scores, count, 1, true, biased.data());
  if (routing.chosen_groups < routing.groups) keep_best_groups(routing, biased, top);
  select_top(biased.data(), count, 0, k, top);
  double total = op.renormalise ? routing.epsilon : 1;
  if (int(top.size()) < k) total = NAN;  // as above
  top.resize(k, {NAN, 0});
  for (int i = 0; op.renormalise && i < k; ++i) total += scores[top[i].id];
  for (int i = 0; i < k; ++i) {
    choices[i] = {top[i].id, float(scores[top[i].id] / total * op.scales[top[i].id]), 0};
  }
}

void Experts::route(const op::Experts& op, int rows, Rows scores) {
  choices_.resize(size_t(rows) * op.per_token);
  std::vector<std::vector<Ranked>> heaps(pool_.threads());
  for (auto& heap : heaps) heap.reserve(op.per_token);
  pool_.run_rows(rows, [&](int row, int thread) {
    Choice* choices = &choices_[size_t(row) * op.per_token];
    (op.sigmoid ? route_by_sigmoids : route_by_softmax)(op, scores[row], heaps[thread], choices);
  });
}

void Experts::group(int experts) {
  starts_.assign(experts + 1, 0);
  for (Choice& choice : choices_) choice.place = starts_[choice.expert + 1]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (Choice& choice : choices_) choice.place += starts_[choice.expert];
}

void Experts::multiply(const std::vector<MatrixRef>& matrices, Rows in, Rows out) {
  for (size_t expert = 0; expert < matrices.size(); ++expert) {
    const int first = starts_[expert], rows = starts_[expert + 1] - first;
    const Rows from{in[first], in.stride}, to{out[first], out.stride};
    products_.add(weights_[matrices[expert]], from, rows, to, false);
  }
  products_.run(pool_);
}

void Experts::run(const op::Experts& op, int rows, Rows scores, Rows in, Rows out) {
  const int width = op.in.width, inner_width = op.down[0].depth, k = op.per_token;
  const Rows outer = Rows::reserve(outer_, size_t(rows) * k, width);
  const Rows inner = Rows::reserve(inner_, size_t(rows) * k, 2 * inner_width);
  route(op, rows, scores);
  group(op.scores.width);

  pool_.run_rows(rows * k, [&](int i, int) {
    std::copy_n(in[i / k], width, outer[choices_[i].place]);
  });
  multiply(op.gate_and_up, outer, inner);
  pool_.run_rows(rows * k, [&](int i, int) {
    float *gate = inner[i], *up = op.gated() ? gate + inner_width : nullptr;
    if (const auto* clamped = std::get_if<ClampedSwiglu>(&op.activation)) {
      kernels().clamped_swiglu(gate, up, inner_width, clamped->slope, clamped->limit, gate);
    } else {
      kernels().activate(std::get<Activation>(op.activation), gate, up, inner_width, gate);
    }
  });
  multiply(op.down, inner, outer);

  // A row's experts are added in the order of their scores, whatever else is in the batch.
  pool_.run_rows(rows, [&](int row, int) {
    for (int i = 0; i < k; ++i) {
      const Choice& choice = choices_[size_t(row) * k + i];
      kernels().scale(outer[choice.place], width, choice.weight, op.accumulate || i > 0, out[row]);
    }
  });
}

}  // namespace logitd
