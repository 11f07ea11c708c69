#include "head.h"

#include <algorithm>
#include <functional>

#include "distribution.h"
#include "require.h"
#include "scalar.h"

namespace logitd {
namespace {

// The head runs on this many rows at a time, so that nothing holds tokens x vocabulary.
constexpr int kHeadRows = 96;

void gather(const float* row, const std::vector<int32_t>& ids, float* out) {
  for (int32_t id : ids) *out++ = row[id];
}

float log_mass(const float* logprobs, int n) {
  const float most = kernels().maximum(logprobs, n);
  return log_mass_of(most, kernels().exponentials(logprobs, n, most, 1, nullptr));
}

// Takes readouts from one row of logits.
struct Reader {
  const float* logits;
  int size;
  double total;
  size_t row;  // of the readout
  std::vector<Ranked>& top;
  float* scratch;  // two rows

  void operator()(const readout::Summary& out) const {
    out.log_sum_exps[row] = total;
    select_top(logits, size, total, out.k, top);
    top.resize(out.k, {-INFINITY, 0});  // short only if the model overflowed
    for (int i = 0; i < out.k; ++i) {
      out.top_ids[row * out.k + i] = top[i].id;
      out.top_logprobs[row * out.k + i] = top[i].value;
    }
  }

  void operator()(const readout::WholeRows& out) const {
    kernels().subtract(logits, size, total, out.logprobs + row * size);
  }

  void operator()(const readout::Divergences& out) const {
    const float* reference = out.reference_logits + row * size;
    const double reference_total = log_sum_exp(reference, size);
    out.nats[row] = float(kernels().divergence(reference, reference_total, logits, total, size));
  }

  void operator()(const readout::Measurements& out) const {
    float *logprobs = scratch, *members = scratch + size;
    kernels().subtract(logits, size, total, logprobs);
    const Moments moments = kernels().moments(logprobs, size);
    out.logprobs[row] = logprobs[out.tokens[row]];
    out.entropy[row] = moments.entropy;
    out.variance[row] = moments.variance;
    out.ranks[row] = rank_of(logprobs, size, out.tokens[row]);
    gather(logprobs, out.ids, out.id_logprobs + row * out.ids.size());
    for (size_t i = 0; i < out.sets.size(); ++i) {
      gather(logprobs, out.sets[i], members);
      out.log_masses[row * out.sets.size() + i] = log_mass(members, int(out.sets[i].size()));
    }
  }

  void operator()(const readout::TokenLogits&) const {}
  void operator()(const readout::HiddenStates&) const {}
};

}  // namespace

void Head::set_centre(std::vector<float> centre, std::vector<float> logits) {
  require(int(centre.size()) == depth(), "a centre has the wrong length");
  matrix_->set_bias(std::move(logits));
  centre_ = std::move(centre);
}

void Head::store(int slot, const float* row, int adapter) const {
  std::copy_n(row, depth(), hidden_state(slot));
  if (!updates_.empty()) hidden_state(slot)[depth()] = float(adapter);
}

void Head::copy_centred(const float* hidden_state, float* out) const {
  std::copy_n(hidden_state, depth(), out);
  for (size_t i = 0; i < centre_.size(); ++i) out[i] -= centre_[i];
}

const Head::Update* Head::update_of(const float* hidden_state) const {
  const float adapter = updates_.empty() ? 0 : hidden_state[depth()];
  if (!(1 <= adapter && adapter <= float(updates_.size()))) return nullptr;
  const Update& update = updates_[size_t(adapter) - 1];
  return update.down ? &update : nullptr;
}

void Head::add_update(const Update& update, Rows in, int rows, Rows logits) {
  const Rows narrow = Rows::reserve(narrow_, rows, update.down->outputs());
  const Rows wide = Rows::reserve(wide_, rows, vocabulary());
  products_.add(*update.down, in, rows, narrow, false);
  products_.run(pool_);
  products_.add(*update.up, narrow, rows, wide, false);
  products_.run(pool_);
  pool_.run(rows, [&](int r, int) {
    kernels().scale(wide[r], vocabulary(), update.scale, true, logits[r]);
  });
}

template <class Source, class Take>
void Head::run(int count, const Source& hidden_state_of, const Take& take) {
  StandardArithmetic arithmetic;
  Pool::Step step(pool_);
  const int size = vocabulary(), most = std::min(count, kHeadRows);
  const Rows in = Rows::reserve(inputs_, most, width()),
             logits = Rows::reserve(logits_, most, size);

  for (int first = 0; first < count; first += kHeadRows) {
    const int rows = std::min(kHeadRows, count - first);
    for (int r = 0; r < rows; ++r) copy_centred(hidden_state_of(first + r), in[r]);
    products_.add(*matrix_, in, rows, logits, false);
    products_.run(pool_);
    for (int r = 0, n; r < rows; r += n) {
      const Update* update = update_of(hidden_state_of(first + r));
      for (n = 0; r + n < rows && update_of(hidden_state_of(first + r + n)) == update; ++n) {
        if (update) std::copy_n(hidden_state_of(first + r + n), depth(), in[n]);
      }
      if (update) add_update(*update, in, n, {logits[r], logits.stride});
    }
    pool_.run(rows, [&](int r, int thread) {
      if (logit_cap_ != 0) kernels().soft_cap(logits[r], size, logit_cap_);
      take(first + r, logits[r], thread);
    });
  }
}

void Head::read_directly(const int32_t* slots, const Readout& readout) const {
  const auto state_of = [&](size_t row) { return hidden_state(slots[readout.first + row]); };
  if (const auto* hidden = std::get_if<readout::HiddenStates>(&readout.kind)) {
    for (size_t row = 0; row < readout.count; ++row) {
      std::copy_n(state_of(row), width(), hidden->states + row * width());
    }
    return;
  }
  const auto& out = std::get<readout::TokenLogits>(readout.kind);
  StandardArithmetic arithmetic;
  pool_.run_without_waiting(int(readout.count), [&](int row, int) {
    std::vector<float> in(width());
    copy_centred(state_of(row), in.data());
    out.logits[row] = matrix_->multiply_one(in.data(), out.tokens[row]);
    const Update* update = update_of(state_of(row));
    if (!update) return;
    std::vector<float> narrow(update->down->outputs());
    for (size_t i = 0; i < narrow.size(); ++i) {
      narrow[i] = update->down->multiply_one(state_of(row), int(i));
    }
    const float added = update->up->multiply_one(narrow.data(), out.tokens[row]);
    kernels().scale(&added, 1, update->scale, true, &out.logits[row]);
  });
  if (logit_cap_ != 0) kernels().soft_cap(out.logits, int(readout.count), logit_cap_);
}

void Head::read(const int32_t* slots, int count, const std::vector<Readout>& readouts) {
  std::vector<std::vector<Ranked>> heaps(pool_.threads());
  for (const Readout& each : readouts) {
    if (!each.needs_rows()) read_directly(slots, each);
    if (const auto* summary = std::get_if<readout::Summary>(&each.kind)) {
      for (auto& heap : heaps) heap.reserve(summary->k);
    }
  }
  if (std::none_of(readouts.begin(), readouts.end(), std::mem_fn(&Readout::needs_rows))) return;
  const int size = vocabulary();
  const Rows scratch = Rows::reserve(scratch_, pool_.threads(), 2 * size);
  const auto hidden_state_of = [&](size_t row) { return hidden_state(slots[row]); };
  run(count, hidden_state_of, [&](size_t row, const float* logits, int thread) {
    const double total = log_sum_exp(logits, size);
    for (const auto& [first, rows, kind] : readouts) {
      if (row < first || row >= first + rows) continue;
      std::visit(Reader{logits, size, total, row - first, heaps[thread], scratch[thread]}, kind);
    }
  });
}

void Head::logits(const float* hidden_states, int count, float* out) {
  const auto hidden_state_of = [&](size_t row) { return hidden_states + row * width(); };
  run(count, hidden_state_of, [&](size_t row, const float* logits, int) {
    std::copy_n(logits, vocabulary(), out + row * vocabulary());
  });
}

}  // namespace logitd
