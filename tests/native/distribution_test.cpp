#include "distribution.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "check.h"

namespace {

using namespace logitd;

// With ties, and with every third word of the mask missing some tokens.
std::vector<float> masked_row(int size) {
  std::vector<float> row(size);
  for (int i = 0; i < size; ++i) row[i] = std::floor(float(uniform(1, i, size)) * 40) / 4;
  std::vector<uint32_t> words((size + 31) / 32, ~0u);
  for (size_t i = 0; i < words.size(); i += 3) words[i] = 0x0f0f0f0f;
  apply_mask(row.data(), size, words.data(), int(words.size()));
  return row;
}

TEST(the_top_tokens_are_those_of_a_sort) {
  for (int size : {1, 7, 33, 300, 1001}) {
    const std::vector<float> row = masked_row(size);
    std::vector<Ranked> sorted, top;
    for (int id = 0; id < size; ++id) {
      if (std::isfinite(row[id])) sorted.push_back({row[id], id});
    }
    std::sort(sorted.begin(), sorted.end());
    select_top(row.data(), size, 0, 20, top);
    CHECK(top.size() == std::min<size_t>(20, sorted.size()));
    for (size_t i = 0; i < top.size(); ++i) {
      CHECK(top[i].id == sorted[i].id && rank_of(row.data(), size, top[i].id) == int(i) + 1);
    }
  }
}

// A row is stored whole or as a list, by how much of it is masked, and summed in blocks.
TEST(a_draw_inverts_the_distribution_function_however_much_is_masked) {
  for (int size : {127, 128, 129, 5000}) {
    for (double masked : {0.0, 0.3, 0.7, 0.99}) {
      std::vector<float> row(size);
      std::vector<double> before(size + 1);
      for (int id = 0; id < size; ++id) {
        const bool kept = id == 5 || (uniform(2, id, size) >= masked && id / 300 != 1);
        row[id] = kept ? float(uniform(1, id, size) * 6) : -INFINITY;
        before[id + 1] = before[id] + std::exp(row[id] / 0.5);
      }
      const Distribution distribution(row.data(), size, {0.5, 0, 1, 0, false});
      for (int stream = 0; stream < 500; ++stream) {
        const int32_t id = distribution.draw(3, stream, 4);
        const double target = uniform(3, stream, 4) * before[size], slack = 1e-6 * before[size];
        CHECK(std::isfinite(row[id]));
        CHECK(before[id] - slack <= target && target < before[id + 1] + slack);
      }
    }
  }
}

TEST(a_split_groups_the_streams_by_their_own_draws) {
  const Shaping shapings[] = {{1, 0, 1, 0, false},     {0, 0, 1, 0, false},
                              {0.7, 5, 0.9, 0, false}, {2, 0, 0.5, 0.1, true},
                              {1e-9, 0, 1, 1, true},   {1, 0, 1e-9, 0, false}};
  for (int size : {1, 7, 33, 300, 1001}) {
    for (const Shaping& shaping : shapings) {
      std::vector<float> row = masked_row(size);
      const Distribution distribution(row.data(), size, shaping);
      distribution.write_logprobs(row.data());
      CHECK(std::abs(log_sum_exp(row.data(), size)) < 1e-5);
      for (size_t count : {1, 9, 2000}) {
        std::vector<int32_t> streams(count), grouped(count);
        std::iota(streams.begin(), streams.end(), 0);
        const Split split = distribution.split(3, streams.data(), count, 4, grouped.data());
        CHECK(size_t(split.ends.back()) == count);
        for (size_t group = 0, i = 0; i < count; ++i) {
          group += int(i) == split.ends[group];
          CHECK(distribution.draw(3, grouped[i], 4) == split.tokens[group]);
          CHECK(std::isfinite(row[split.tokens[group]]));
        }
      }
    }
  }
}

}  // namespace
