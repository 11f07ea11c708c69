// Branches that attend together must get the bits that each of their rows gets alone.
#include <cmath>
#include <cstring>

#include "check.h"
#include "float_attention.h"
#include "integer_attention.h"
#include "noise.h"

namespace {

using namespace logitd;

// Paths that fork from each other anywhere, and some that share nothing.
class Forest {
 public:
  Forest(int trunk, int count, int most_rows, int reach = 40) {
    grow({}, trunk);
    while (int(paths_.size()) < count) {
      std::vector<int32_t> path = paths_[below(int(paths_.size()))];
      const int length = int(path.size());
      path.resize(below(8) ? length - below(std::min(length, reach)) : below(2) * below(length));
      grow(path, below(50) + path.empty());
    }
    for (const std::vector<int32_t>& path : paths_) {
      const int length = int(path.size()), rows = below(3) ? 1 : 1 + below(most_rows);
      segments.push_back({nullptr, path.data(), length, std::max(0, length - rows)});
    }
  }

  std::vector<Segment> segments;
  int slots = 0;

 private:
  int below(int limit) { return int(uniform(2, draws_++, 0) * limit); }
  void grow(std::vector<int32_t> path, int count) {
    while (count--) path.push_back(slots++);
    paths_.push_back(path);
  }

  uint64_t draws_ = 0;
  std::vector<std::vector<int32_t>> paths_;
};

template <class Kind = FloatAttention>
void check_against_single_rows(const Forest& forest, Heads heads, int threads, int window) {
  Noise noise;
  Pool pool(threads);
  Kind attention(pool, heads);
  const int layer = attention.cache().add_layer(), width = heads.queries * heads.size;
  attention.cache().allocate(forest.slots);
  const int last_slot = forest.segments[0].length - 1;
  for (int slot = 0; slot < forest.slots; ++slot) {
    const int size = heads.key_values * heads.size;
    std::vector<float> both = noise.numbers(2 * size);
    // It must reach only the rows that see it.
    if (slot == last_slot) both[size] = NAN;
    attention.store(layer, slot, &both[0], &both[size]);
  }
  op::Attention op{};
  op.scale = 0.7f;
  if ((op.window = window)) {
    op.soft_cap = 3;
    op.sinks = noise.numbers(heads.queries);
  }
  const auto attend = [&](const std::vector<Segment>& segments, float* queries, int rows) {
    std::vector<float> out(rows * width);
    Pool::Step step(pool);
    attention.plan(segments);
    attention.attend(op, layer, {queries, size_t(width)}, {out.data(), size_t(width)});
    return out;
  };

  int rows = 0, row = 0;
  for (const Segment& segment : forest.segments) rows += segment.length - segment.start;
  std::vector<float> queries = noise.numbers(rows * width);
  const std::vector<float> together = attend(forest.segments, queries.data(), rows);
  for (const Segment& segment : forest.segments) {
    for (int at = segment.start; at < segment.length; ++at, ++row) {
      const auto alone = attend({{nullptr, segment.slots, at + 1, at}}, &queries[row * width], 1);
      for (int i = 0; i < width; ++i) {
        const float found = together[row * width + i];
        CHECK(std::isnan(alone[i]) ? std::isnan(found) : !std::memcmp(&alone[i], &found, 4));
      }
    }
  }
}

TEST(nested_branches_attend_as_each_row_does_alone) {
  const Forest forest(70, 40, 20);
  for (int window : {0, 5, 75}) {
    check_against_single_rows(forest, {3, 1, 7}, 1, window);
    check_against_single_rows(forest, {2, 2, 16}, 2, window);
  }
}

TEST(they_do_so_on_a_cache_of_integers) {
  const Forest forest(150, 25, 20, 100), longer(kStretch + 30, 4, 3, 100);
  for (int window : {0, 5, 75}) {
    check_against_single_rows<IntegerAttention>(forest, {3, 1, 7}, 1, window);
    check_against_single_rows<IntegerAttention>(forest, {2, 2, 16}, 2, window);
    check_against_single_rows<IntegerAttention>(longer, {6, 3, 40}, 2 + window % 7, window);
  }
}

TEST(a_few_long_branches_do_so_when_their_task_is_cut_in_parts) {
  const Forest forest(290, 5, 3);
  for (int window : {0, 90}) {
    for (int threads : {2, 5}) check_against_single_rows(forest, {6, 3, 72}, threads, window);
  }
}

}  // namespace
