#include "recurrence.h"

#include <algorithm>
#include <utility>

namespace logitd::cuda {
namespace {

std::vector<int> states_of(const Segment& segment) {
  std::vector<int> states(segment.start > 0, segment.state);
  for (const auto& [length, state] : segment.saves) states.push_back(state);
  return states;
}

}  // namespace

Recurrence::Recurrence(Device& device, Constants& constants, const Graph& graph)
    : device_(device), constants_(constants) {
  const auto add = [this](const void* op, size_t& total, size_t floats) {
    offsets_[op] = std::exchange(total, total + floats);
  };
  for (const Operation& operation : graph.operations) {
    if (const auto* op = std::get_if<op::Convolve>(&operation)) {
      if (op->by_token) add(op, token_floats_, op->in.width);
      else add(op, state_floats_, size_t(op->taps() - 1) * op->in.width);
    } else if (const auto* op = std::get_if<op::LinearAttention>(&operation)) {
      add(op, state_floats_, size_t(op->values.width) * op->key_size);
    }
  }
}

void Recurrence::resize(int slots, int states) {
  token_room_.release(), state_room_.release();
  tokens_ = token_room_.reserve<float>(slots * token_floats_);
  states_ = state_room_.reserve<float>(states * state_floats_);
}

// Segments must keep their order only where they touch one state. The rest run side by side.
void Recurrence::plan_carries(const std::vector<Segment>& segments) {
  std::map<int, size_t> last_users;
  for (size_t i = 0; i < segments.size(); ++i) {
    for (int state : states_of(segments[i])) last_users[state] = i;
  }
  std::vector<Carry> carries;
  std::vector<int> starts{0};
  for (size_t i = 0, bound = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    const size_t first = carries.size();
    carries.resize(first + segment.length - segment.start, {Carry::kRowBefore, -1});
    carries[first].from = segment.start > 0 ? segment.state : Carry::kZeros;
    for (const auto& [length, state] : segment.saves) {
      carries[first + length - segment.start - 1].to = state;
    }
    for (int state : states_of(segment)) bound = std::max(bound, last_users[state]);
    if (bound <= i) starts.push_back(int(carries.size()));
  }
  carries_ = {carry_room_.upload(carries), start_room_.upload(starts), {}};
  runs_ = int(starts.size()) - 1;
}

void Recurrence::plan(const std::vector<Segment>& segments) {
  if (state_floats_) plan_carries(segments);
  if (!token_floats_) return;
  std::vector<int32_t> earlier;
  for (const Segment& segment : segments) {
    for (int position = segment.start; position < segment.length; ++position) {
      for (int back = 1; back <= Convolve::kMostPast; ++back) {
        earlier.push_back(back <= position ? segment.slots[position - back] : -1);
      }
    }
  }
  earlier_ = earlier_room_.upload(earlier);
}

Carrying Recurrence::carrying(const void* op) const {
  // While centres are found there are no states, and none is touched.
  float* first = states_ ? states_ + offsets_.at(op) : nullptr;
  return {carries_.carries, carries_.starts, {first, state_floats_}};
}

void Recurrence::convolve(const op::Convolve& op, int rows, const int32_t* slots, Rows in,
                          Rows out) {
  const int width = op.in.width;
  Convolve job{carrying(&op), constants_(op.weights), constants_(op.bias), width, op.taps() - 1,
               in, out, nullptr, {}};
  if (op.by_token) {
    job.earlier = earlier_, job.stored = {tokens_ + offsets_.at(&op), token_floats_};
    device_.launch_columns(rows, width, CopyRows{in, job.stored, width, nullptr, slots});
  }
  device_.launch_columns(op.by_token ? rows : runs_, width, job);
}

void Recurrence::attend(const op::LinearAttention& op, int rows, const AttentionRows& at) {
  const int heads = op.heads(), group = heads / (op.keys.width / op.key_size);
  const Rows gates = gates_.rows(rows, 2 * heads);
  device_.launch_columns(rows, heads,
                         FindGates{at.steps, at.betas, constants_(op.step_biases),
                                   constants_(op.log_rates), heads, op.most_beta, gates});
  device_.launch({runs_, divide_up(op.value_size(), Recur::kThreads), heads},
                 Recur{carrying(&op), at.queries, at.keys, at.values, gates, at.out, heads, group,
                       op.key_size, op.value_size(), op.betas.has_value(), constants_(op.skips)});
}

}  // namespace logitd::cuda
