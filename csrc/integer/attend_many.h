// Attention for many queries, which lie across the lanes of vectors. So no key is transposed, and
// the softmax never adds lanes together.
#pragma once

#include "lanes.h"

namespace logitd {
namespace {

// The vectors of queries in a tile, and the keys or dimensions that go with so many.
constexpr int kMostColumns = kRegisters == 32 ? 3 : 2;
constexpr int tile_height(int columns) { return kRegisters == 32 || columns == 1 ? 8 : 4; }

// Some vectors of queries, over one run.
template <int Columns>
class RunTile {
 public:
  // The run has `count` positions, which is a multiple of `kSumLanes`.
  RunTile(const Queries& job, const Lanes& at, const KeySpan& span, int lane, int run, int count)
      : job_(job), at_(at), span_(span), lane_(lane), run_(run), count_(count) {}

  // The first tile of a run brings in its values, and later the next run's keys.
  void score(bool prefetch) {
    const float* queries = at_.codes + lane_;
    const ptrdiff_t stride = at_.stride, words = at_.words;
    for (int first = 0; first < count_; first += kHeight) {
      const int64_t* offsets = span_.offsets + run_ + first;
      const float* keys[kHeight];
      LOGITD_UNROLL
      for (int r = 0; r < kHeight; ++r) keys[r] = span_.keys + offsets[r];
      for (int r = 0; prefetch && r < kHeight; ++r) at_.prefetch(span_.values + offsets[r]);
      Words sums[kHeight][Columns];
      clear(sums);
      const float* word = queries;
      ptrdiff_t k = 0;
      do {
        asm("" : "+r"(k));  // one index for all keys, not a pointer to advance for each
        LOGITD_UNROLL
        for (int i = 0; i < 4; ++i, word += stride) {
          add_dots<Dot::Halves>(sums, [&](int r) LOGITD_LAMBDA { return keys[r] + k + i; },
                                [&](int c) LOGITD_LAMBDA { return words_at(word + c * kLanes); });
        }
      } while ((k += 4) < words);
      Vec scales[Columns];
      LOGITD_UNROLL
      for (int c = 0; c < Columns; ++c) scales[c] = load(at_.scales + lane_ + c * kLanes);
      each_sum<kHeight, Columns>([&](int r, int c) LOGITD_LAMBDA {
        store(scores_[first + r][c],
              sums_as_floats<Dot::Halves>(sums[r][c]) * splat(keys[r][words]) * scales[c]);
      });
    }
  }

  void cap() {
    for (int i = 0; i < count_; ++i) {
      for (float* score : scores_[i]) store(score, capped(load(score), job_.soft_cap));
    }
  }

  void mask() {
    for (int c = 0; c < Columns; ++c) {
      const Vec begin = load(at_.begins + lane_ + c * kLanes);
      const Vec end = load(at_.ends + lane_ + c * kLanes);
      Vec position = splat(float(run_));
      for (int i = 0; i < count_; ++i, position = position + splat(1)) {
        store(scores_[i][c], masked(load(scores_[i][c]), position, begin, end));
      }
    }
  }

  // Turns the scores into rounded shares, two positions to a word.
  void weigh(const float* value_scales, float* softmax) {
    for (int c = 0; c < Columns; ++c) {
      float* highest = at_.highest(softmax) + lane_ + c * kLanes;
      float* total = at_.total(softmax) + lane_ + c * kLanes;
      const Vec before = load(highest);
      Vec most[4];
      LOGITD_UNROLL
      for (int j = 0; j < 4; ++j) most[j] = before;
      for (int i = 0; i < count_; i += 4) {
        LOGITD_UNROLL
        for (int j = 0; j < 4; ++j) most[j] = larger(load(scores_[i + j][c]), most[j]);
      }
      const Vec top = larger(larger(most[0], most[1]), larger(most[2], most[3]));
      store(highest, top);
      kept_[c] = power_of_two_negative(before - top);

      Vec weights[kSumLanes], shares[kSumLanes];
      LOGITD_UNROLL
      for (int j = 0; j < kSumLanes; ++j) weights[j] = shares[j] = splat(0);
      for (int i = 0; i < count_; i += kSumLanes) {
        LOGITD_UNROLL
        for (int j = 0; j < kSumLanes; ++j) {
          const Vec weight = power_of_two_negative(load(scores_[i + j][c]) - top);
          const Vec share = weight * splat(value_scales[i + j]);
          store(scores_[i + j][c], share);
          weights[j] = weights[j] + weight, shares[j] = shares[j] + share;
        }
      }
      store(total, fma(load(total), kept_[c], sum_of(weights)));

      const Shares rounding = shares_[c] = Shares(sum_of(shares));
      _Pragma("GCC unroll 4")
      for (int i = 0; i < count_; i += 2) {
        const Vec even = rounding.round(load(scores_[i][c]));
        const Vec odd = rounding.round(load(scores_[i + 1][c]));
        store_words(scores_[i / 2][c], join_halves(even, odd, false));
      }
    }
  }

  // `pairs` has the values as [pair of positions][dimension]. `later` positions are prefetched.
  void mix(const uint32_t* pairs, float* softmax, int later) const {
    const ptrdiff_t width = 2 * at_.words, stride = at_.stride;
    const int each = (later * kHeight + int(width) - 1) / int(width);
    float* out = at_.out(softmax, 0) + lane_;
    for (int first = 0, fetched = 0; first < width; first += kHeight) {
      for (int end = lesser(fetched + each, later); fetched < end; ++fetched) {
        at_.prefetch(span_.keys + span_.offsets[run_ + kRun + fetched]);
      }
      Words sums[kHeight][Columns];
      clear(sums);
      const uint32_t* pair = pairs + first;
      int k = 0;
      do {
        LOGITD_UNROLL
        for (int i = 0; i < 4; ++i, pair += width) {
          add_dots<Dot::Halves>(sums, [&](int r) LOGITD_LAMBDA { return pair + r; },
                                [&](int c) LOGITD_LAMBDA { return words_at(scores_[k + i][c]); });
        }
      } while ((k += 4) < count_ / 2);
      each_sum<kHeight, Columns>([&](int r, int c) LOGITD_LAMBDA {
        float* to = out + c * kLanes;
        store(to, shares_[c].add(sums_as_floats<Dot::Halves>(sums[r][c]), load(to), kept_[c]));
        if (c == Columns - 1) out += stride;
      });
    }
  }

 private:
  static constexpr int kHeight = tile_height(Columns);

  LOGITD_INLINE static Vec sum_of(const Vec (&x)[kSumLanes]) {
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
  }

  const Queries& job_;
  const Lanes& at_;
  const KeySpan& span_;
  const int lane_, run_, count_;
  alignas(64) float scores_[kRun][Columns][kLanes];
  Vec kept_[Columns];
  Shares shares_[Columns];
};

// Interleaves the values of each two positions, for the products of pairs.
void pair_values(const KeySpan& span, int run, int count, int width, uint32_t* __restrict pairs,
                 float* __restrict scales) {
  for (int i = 0; i < count; i += 2, pairs += width) {
    const float* even = span.values + span.offsets[run + i];
    const float* odd = span.values + span.offsets[run + i + 1];
    for (int d = 0; d < width; d += kPanel) {
      uint16_t low[kPanel], high[kPanel];
      std::memcpy(low, even + d / 2, sizeof low), std::memcpy(high, odd + d / 2, sizeof high);
      _Pragma("GCC unroll 1")
      for (int j = 0; j < kPanel; ++j) pairs[d + j] = low[j] | uint32_t(high[j]) << 16;
    }
    scales[i] = even[width / 2], scales[i + 1] = odd[width / 2];
  }
}

void attend_many(const Queries& job, const KeySpan& span, float* softmax) {
  const Lanes at(job);
  // Lanes of other rows see nothing, and every lane sees the positions in [open, shut).
  const int first = span.first_row * job.group, end = first + span.rows * job.group;
  const int first_lane = first / kLanes * kLanes, end_lane = int(round_up(end, kLanes));
  const bool whole = first == first_lane && (end == end_lane || end == job.rows * job.group);
  int open = 0, shut = whole ? span.end : 0;
  for (int lane = first_lane; lane < end_lane; ++lane) at.begins[lane] = at.ends[lane] = 0;
  for (int row = span.first_row, lane = first; lane < end; ++row) {
    const int length = job.lengths[row], begin = job.window ? length - job.window : 0;
    open = greater(open, begin), shut = lesser(shut, length);
    for (int g = 0; g < job.group; ++g, ++lane) {
      at.begins[lane] = float(begin), at.ends[lane] = float(length);
    }
  }

  auto* pairs = reinterpret_cast<uint32_t*>(at.spare);
  float value_scales[kRun];
  for (int run = span.begin; run < span.end; run += kRun) {
    const int count = int(round_up(lesser(kRun, span.end - run), kSumLanes));
    const int later = lesser(kRun, span.end - run - kRun);
    for (int lane = first_lane, columns; lane < end_lane; lane += columns * kLanes) {
      columns = lesser(kMostColumns, (end_lane - lane) / kLanes);
      with_constant<kMostColumns>(columns, [&](auto constant) {
        RunTile<constant> tile(job, at, span, lane, run, count);
        tile.score(lane == first_lane);
        if (job.soft_cap != 0) tile.cap();
        if (run < open || run + count > shut) tile.mask();
        if (lane == first_lane) pair_values(span, run, count, job.width(), pairs, value_scales);
        tile.weigh(value_scales, softmax);
        tile.mix(pairs, softmax, lane == first_lane ? later : 0);
      });
    }
  }
}

}  // namespace
}  // namespace logitd
