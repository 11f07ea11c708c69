#include "low_rank.h"

#include <algorithm>

namespace logitd {

void LowRank::plan(const std::vector<Segment>& segments) {
  runs_.clear();
  rows_ = 0;
  int previous = 0;
  for (const Segment& segment : segments) {
    const int rows = segment.length - segment.start;
    if (segment.adapter != 0) {
      if (segment.adapter != previous) runs_.push_back({segment.adapter, rows_, 0});
      runs_.back().rows += rows;
    }
    previous = segment.adapter;
    rows_ += rows;
  }
}

void LowRank::run(const op::LowRank& op, Rows in, Rows out) {
  // A product writes whole panels, and an update's columns of `out` need not be.
  terms_.clear();
  int narrow_width = 0, wide_width = 0;
  for (const Run& run : runs_) {
    int narrow = 0, wide = 0;
    for (const op::LowRank::Update& update : op.updates[run.adapter - 1]) {
      terms_.push_back({&update, run, narrow, wide});
      narrow += int(round_up(update.down.outputs, kPanel));
      wide += int(round_up(update.up.outputs, kPanel));
    }
    narrow_width = std::max(narrow_width, narrow), wide_width = std::max(wide_width, wide);
  }
  if (terms_.empty()) return;
  const Rows narrow = Rows::reserve(narrow_, rows_, narrow_width);
  const Rows wide = Rows::reserve(wide_, rows_, wide_width);

  const auto from = [](Rows rows, const Term& term, int column) {
    return Rows{rows[term.run.first] + column, rows.stride};
  };
  for (const Term& term : terms_) {
    products_.add(weights_[term.update->down], from(in, term, 0), term.run.rows,
                  from(narrow, term, term.narrow), false);
  }
  products_.run(pool_);
  for (const Term& term : terms_) {
    products_.add(weights_[term.update->up], from(narrow, term, term.narrow), term.run.rows,
                  from(wide, term, term.wide), false);
  }
  products_.run(pool_);
  pool_.run_rows(rows_, [&](int row, int) {
    for (const Term& term : terms_) {
      if (row < term.run.first || row >= term.run.first + term.run.rows) continue;
      const op::LowRank::Update& update = *term.update;
      kernels().scale(wide[row] + term.wide, update.up.outputs, update.scale, true,
                      out[row] + update.column);
    }
  });
}

}  // namespace logitd
