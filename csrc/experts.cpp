#include "experts.h"

#include <numeric>

#include "distribution.h"
#include "scalar.h"

namespace logitd {

// Ties go to the lower index.
void Experts::route(const op::Experts& op, int rows, Rows scores) {
  const int count = op.scores.width, k = op.per_token;
  choices_.resize(size_t(rows) * k);
  std::vector<std::vector<Ranked>> heaps(pool_.threads());
  for (auto& heap : heaps) heap.reserve(k);
  pool_.run_rows(rows, [&](int row, int thread) {
    std::vector<Ranked>& top = heaps[thread];
    select_top(scores[row], count, 0, k, top);
    top.resize(k, {NAN, 0});  // short only if the model overflowed, which must then show
    const float most = top[0].value;
    double total = 0;
    for (const Ranked& chosen : top) total += exponential(chosen.value - most);
    if (!op.renormalise) total = kernels().exponentials(scores[row], count, most, 1, nullptr);
    for (int i = 0; i < k; ++i) {
      const double weight = exponential(top[i].value - most) / total * op.scales[top[i].id];
      choices_[size_t(row) * k + i] = {top[i].id, float(weight), 0};
    }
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
    float *gate = inner[i], *up = gate + inner_width;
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
