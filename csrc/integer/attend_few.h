// Attention for a few queries, as in decoding. Positions and then dimensions lie across the lanes.
#pragma once

#include "lanes.h"

namespace logitd {
namespace {

constexpr int kFewQueries = kLanes / 2;

template <int Count>
class FewQueries {
 public:
  FewQueries(const Queries& job, const KeySpan& span)
      : job_(job), at_(job), span_(span), lane_(span.first_row * job.group) {}

  __attribute__((noinline)) void attend(float* softmax) {
    each_output(softmax, [](float& stored, float& own) { own = stored; });
    for (run_ = span_.begin; run_ < span_.end; run_ += kRun) {
      count_ = int(round_up(lesser(kRun, span_.end - run_), kLanes));
      for (int first = 0; first < count_; first += kLanes) score(first);
      for (int q = 0; q < Count; ++q) weigh(q, softmax);
      for (int word = 0; word < at_.words; word += kLanes) mix(word);
    }
    each_output(softmax, [](float& stored, float& own) { stored = own; });
  }

 private:
  // Here the even dimensions lie apart from the odd ones, as they are halves of the same words.
  template <class Body>
  LOGITD_INLINE void each_output(float* softmax, Body body) {
    for (int q = 0; q < Count; ++q) {
      float* stored = at_.out(softmax, 0) + lane_ + q;
      for (int word = 0; word < at_.words; ++word, stored += 2 * at_.stride) {
        body(stored[0], out_[q][0][word]), body(stored[at_.stride], out_[q][1][word]);
      }
      for (int word = int(at_.words); word % kLanes; ++word) {
        out_[q][0][word] = out_[q][1][word] = 0;
      }
    }
  }

  // The offsets of the run that is to be prefetched.
  const int64_t* later() const {
    return span_.offsets + run_ + (span_.end - run_ > kRun ? kRun : 0);
  }

  LOGITD_INLINE void score(int first) {
    const int64_t* offsets = span_.offsets + run_ + first;
    const ptrdiff_t words = at_.words, stride = at_.stride;
    const float* keys[kLanes];
    float key_scales[kLanes];
    LOGITD_UNROLL
    for (int i = 0; i < kLanes; ++i) keys[i] = span_.keys + offsets[i];
    Words sums[Count][1];
    clear(sums);
    const int each = (4 * kLanes + int(words) - 1) / int(words);
    const int64_t* later = this->later() + first;
    const float* queries = at_.codes + lane_;
    for (int word = 0, fetched = 0; word < words; word += 4) {
      for (int end = lesser(fetched + each, kLanes); fetched < end; ++fetched) {
        at_.prefetch(span_.keys + later[fetched]);
      }
      Vec columns[4];
      load_columns(keys, word, columns);
      LOGITD_UNROLL
      for (int i = 0; i < 4; ++i, queries += stride) {
        add_dots<Dot::Halves>(sums, [&](int q) LOGITD_LAMBDA { return queries + q; },
                              [&](int) LOGITD_LAMBDA { return bits_of(columns[i]); });
      }
    }
    LOGITD_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      key_scales[i] = keys[i][words], value_scales_[first + i] = span_.values[offsets[i] + words];
    }
    each_sum<Count, 1>([&](int q, int) LOGITD_LAMBDA {
      const Vec scaled = sums_as_floats<Dot::Halves>(sums[q][0]) * load(key_scales);
      store(scores_[q] + first, scaled * splat(at_.scales[lane_ + q]));
    });
  }

  // Turns a query's scores into rounded shares.
  LOGITD_INLINE void weigh(int q, float* softmax) {
    constexpr float kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    float &highest = at_.highest(softmax)[lane_ + q], &total = at_.total(softmax)[lane_ + q];
    float* scores = scores_[q];
    const int end = job_.lengths[span_.first_row + q / job_.group];
    const int begin = job_.window ? end - job_.window : 0;
    Vec most = splat(highest);
    for (int i = 0; i < count_; i += kLanes) {
      Vec score = load(scores + i);
      if (job_.soft_cap != 0) score = capped(score, job_.soft_cap);
      const Vec positions = load(kSteps) + splat(float(run_ + i));
      score = masked(score, positions, splat(float(begin)), splat(float(end)));
      store(scores + i, score);
      most = larger(score, most);
    }
    const Vec before = splat(highest);
    float lanes[kLanes];
    store(lanes, most);
    for (int half = kLanes / 2; half; half /= 2) {
      for (int i = 0; i < half; ++i) {
        lanes[i] = lanes[i] > lanes[i + half] ? lanes[i] : lanes[i + half];
      }
    }
    const Vec top = splat(highest = lanes[0]);
    kept_[q] = power_of_two_negative(before - top);

    Sum weights, shares;
    for (int i = 0; i < count_; i += kLanes) {
      const Vec weight = power_of_two_negative(load(scores + i) - top);
      const Vec share = weight * load(value_scales_ + i);
      store(scores + i, share);
      weights.add(weight, kLanes), shares.add(share, kLanes);
    }
    store(lanes, fma(splat(total), kept_[q], splat(sum_lanes(weights))));
    total = lanes[0];
    shares_[q] = Shares(splat(sum_lanes(shares)));
    for (int i = 0; i < count_; i += kLanes) {
      store(lanes, shares_[q].round(load(scores + i)));
      _Pragma("GCC unroll 1")
      for (int j = 0; j < kLanes; ++j) rounded_[q][i + j] = int16_t(bit_cast<int32_t>(lanes[j]));
    }
  }

  // A vector may reach past a value's codes. Those lanes are never read.
  LOGITD_INLINE void mix(int word) {
    const int64_t *offsets = span_.offsets + run_, *later = this->later();
    const float* values = span_.values + word;
    Words sums[Count][2];
    clear(sums);
    int i = 0;
    do {
      __builtin_prefetch(values + later[i] + kLanes, 0, 2);
      __builtin_prefetch(values + later[i + 1] + kLanes, 0, 2);
      if (word == 0)
        __builtin_prefetch(values + later[i], 0, 2),
            __builtin_prefetch(values + later[i + 1], 0, 2);
      const Vec first = load(values + offsets[i]), second = load(values + offsets[i + 1]);
      add_dots<Dot::Halves>(sums, [&](int q) LOGITD_LAMBDA { return rounded_[q] + i; },
                            [&](int odd) LOGITD_LAMBDA { return join_halves(first, second, odd); });
    } while ((i += 2) < count_);
    each_sum<Count, 2>([&](int q, int odd) LOGITD_LAMBDA {
      float* out = out_[q][odd] + word;
      store(out, shares_[q].add(sums_as_floats<Dot::Halves>(sums[q][odd]), load(out), kept_[q]));
    });
  }

  const Queries& job_;
  const Lanes at_;
  const KeySpan& span_;
  const int lane_;
  int run_, count_;
  alignas(64) float scores_[Count][kRun], value_scales_[kRun], out_[Count][2][kLargestHead / 2];
  alignas(64) int16_t rounded_[Count][kRun];
  Vec kept_[Count];
  Shares shares_[Count];
};

}  // namespace
}  // namespace logitd
