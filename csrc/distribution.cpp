#include "distribution.h"

#include <algorithm>
#include <cfloat>
#include <stdexcept>
#include <utility>

#include "kernels/kernels.h"
#include "pages.h"
#include "scalar.h"

namespace logitd {
namespace {

// A top_p or min_p that names a probability exactly should not miss it by a rounding error.
constexpr double kSlack = 1 - 1e-6;
// Masses are summed as integers, so that the order of the terms cannot matter.
constexpr double kMassUnit = 0x1p40;
constexpr size_t kBlock = 128;

// A guess from a sample, which decides only how a row is stored.
bool is_mostly_masked(const float* x, int n) {
  int balance = 0;
  for (int i = 0; i < n; i += n / 64 + 1) balance += x[i] > -INFINITY ? -1 : 1;
  return balance > 0;
}

inline double philox(uint64_t key, uint64_t stream, uint64_t step) {
  uint32_t a = uint32_t(stream), b = uint32_t(stream >> 32);
  uint32_t c = uint32_t(step), d = uint32_t(step >> 32);
  uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t first = uint64_t(0xD2511F53) * a, second = uint64_t(0xCD9E8D57) * c;
    a = uint32_t(second >> 32) ^ b ^ low;
    b = uint32_t(second);
    c = uint32_t(first >> 32) ^ d ^ high;
    d = uint32_t(first);
  }
  return double(int64_t((uint64_t(a) << 32 | b) >> 11)) * 0x1p-53;
}

}  // namespace

double log_sum_exp(const float* x, int n) {
  const float most = kernels().maximum(x, n);
  return most + logarithm(kernels().exponentials(x, n, most, 1, nullptr));
}

double log_add(double a, double b) {
  if (a < b) std::swap(a, b);
  return std::isinf(a) ? a : a + logarithm(1 + exponential(b - a));
}

void select_top(const float* x, int n, double shift, int k, std::vector<Ranked>& top) {
  constexpr int kChunk = 256;
  int32_t found[kChunk];
  float threshold = -INFINITY;
  top.clear();
  for (int begin = 0; begin < n && k > 0; begin += kChunk) {
    const int count = kernels().find_above(x, begin, std::min(begin + kChunk, n), threshold, found);
    for (int i = 0; i < count; ++i) {
      const Ranked candidate{float(x[found[i]] - shift), found[i]};
      if (!std::isfinite(candidate.value)) continue;
      if (int(top.size()) == k) {
        if (!(candidate < top.front())) continue;
        std::pop_heap(top.begin(), top.end());
        top.pop_back();
      }
      top.push_back(candidate);
      std::push_heap(top.begin(), top.end());
    }
    if (int(top.size()) == k) threshold = x[top.front().id];
  }
  std::sort_heap(top.begin(), top.end());
}

int rank_of(const float* x, int n, int token) {
  const float value = x[token];
  int ahead = 0;
  for (int i = 0; i < token; ++i) ahead += x[i] >= value;
  for (int i = token + 1; i < n; ++i) ahead += x[i] > value;
  return ahead + 1;
}

void apply_mask(float* x, int n, const uint32_t* words, int count) {
  for (int first = 0; first < n; first += 32) {
    const uint32_t word = first / 32 < count ? words[first / 32] : 0;
    const int size = std::min(32, n - first);
    if (word == 0) {
      std::fill_n(x + first, size, -INFINITY);
      continue;
    }
    for (uint32_t clear = ~word; clear && __builtin_ctz(clear) < size; clear &= clear - 1) {
      x[first + __builtin_ctz(clear)] = -INFINITY;
    }
  }
}

double uniform(uint64_t key, uint64_t stream, uint64_t step) { return philox(key, stream, step); }

Distribution::Distribution(const float* logits, int n, Shaping shaping)
    : row_size_(n),
      most_(kernels().maximum(logits, n)),
      temperature_(float(std::clamp(shaping.temperature, 1e-30, 1e30))) {
  if (!std::isfinite(most_)) return;
  StandardArithmetic arithmetic;
  if (shaping.temperature == 0 || shaping.top_p == 0) shaping.top_k = 1;
  const float divisor = shaping.temperature_first ? temperature_ : 1;
  // The lowest logit whose weight, where the likeliest token has 1, may reach `weight`.
  auto floor_for = [&](double weight) {
    const double floor = most_ + divisor * logarithm(weight);
    const float rounded = float(std::max(floor, -double(FLT_MAX)));
    return rounded < floor ? std::nextafter(rounded, INFINITY) : rounded;
  };
  auto below = [](float value) { return std::nextafter(value, -INFINITY); };

  if (0 < shaping.top_k && shaping.top_k < n) {
    std::vector<Ranked> top;
    select_top(logits, n, 0, shaping.top_k, top);
    collect(logits, below(top.back().value));
    keep_through(top.back());
    if (shaping.top_p < 1) {
      const int kept = int(logits_.size());
      const double total = kernels().exponentials(logits_.data(), kept, most_, divisor, nullptr);
      keep_nucleus(shaping.top_p * total, divisor);
    }
  } else if (shaping.top_p < 1) {
    // Tokens lighter than this cannot hold the mass outside the nucleus even all together.
    const double total = kernels().exponentials(logits, n, most_, divisor, nullptr);
    collect(logits, below(floor_for((1 - shaping.top_p) * total / n)));
    keep_nucleus(shaping.top_p * total, divisor);
  } else if (shaping.min_p > 0) {
    collect(logits, below(floor_for(shaping.min_p * kSlack)));
  } else if (is_mostly_masked(logits, n)) {
    collect(logits, -INFINITY);
  } else {
    keep_all(logits);
  }
  if (shaping.min_p > 0) keep_through({floor_for(shaping.min_p * kSlack), INT32_MAX});

  double cumulative[kBlock];
  sums_.resize((logits_.size() + kBlock - 1) / kBlock + 1);
  for (size_t i = 0; i + 1 < sums_.size(); ++i) sums_[i + 1] = sum_block(i, cumulative);
}

void Distribution::collect(const float* logits, float threshold) {
  constexpr int kChunk = 2048;
  int32_t found[kChunk];
  for (int begin = 0; begin < row_size_; begin += kChunk) {
    const int end = std::min(begin + kChunk, row_size_);
    const int count = kernels().find_above(logits, begin, end, threshold, found);
    ids_.insert(ids_.end(), found, found + count);
  }
  logits_.resize(ids_.size());
  for (size_t i = 0; i < ids_.size(); ++i) logits_[i] = logits[ids_[i]];
}

// A masked token adds nothing to the running sum, so keeping it changes no draw.
void Distribution::keep_all(const float* logits) {
  logits_.assign(logits, logits + row_size_);
  for (float& logit : logits_) logit = logit > -INFINITY ? logit : -INFINITY;  // NaN is masked too
}

double Distribution::sum_block(size_t block, double* cumulative) const {
  const int size = int(std::min(kBlock, logits_.size() - block * kBlock));
  float weights[kBlock];
  kernels().exponentials(&logits_[block * kBlock], size, most_, temperature_, weights);
  double sum = sums_[block];
  for (int i = 0; i < size; ++i) cumulative[i] = sum += weights[i];
  return sum;
}

std::vector<double> Distribution::cumulative() const {
  if (empty()) throw std::domain_error("nothing is left to draw");
  StandardArithmetic arithmetic;
  std::vector<double> all(logits_.size());
  for (size_t i = 0; i + 1 < sums_.size(); ++i) sum_block(i, &all[i * kBlock]);
  return all;
}

void Distribution::keep_through(Ranked last) {
  size_t kept = 0;
  for (size_t i = 0; i < ids_.size(); ++i) {
    const float logit = logits_[kept] = logits_[i];
    const int32_t id = ids_[kept] = ids_[i];
    // Without a branch, which would be mispredicted.
    kept += (logit > last.value) | ((logit == last.value) & (id <= last.id));
  }
  ids_.resize(kept);
  logits_.resize(kept);
}

// Finds the band of logits in which the mass is reached, and then the token, by halving.
void Distribution::keep_nucleus(double mass, float divisor) {
  struct Weighted : Ranked {
    int64_t mass;
  };
  std::vector<float> weights(ids_.size());
  kernels().exponentials(logits_.data(), int(ids_.size()), most_, divisor, weights.data());
  constexpr int kBands = 512;
  const float bands_per_logit = 16 / divisor;
  const auto band_of = [&](size_t i) {
    return int(std::min((most_ - logits_[i]) * bands_per_logit, float(kBands - 1)));
  };
  const auto mass_of = [&](size_t i) { return int64_t(weights[i] * kMassUnit); };
  int64_t masses[kBands] = {}, missing = int64_t(mass * kSlack * kMassUnit);
  for (size_t i = 0; i < ids_.size(); ++i) masses[band_of(i)] += mass_of(i);
  int band = 0;
  while (band < kBands && masses[band] < missing) missing -= masses[band++];
  if (band == kBands) return;

  std::vector<Weighted> tokens;
  for (size_t i = 0; i < ids_.size(); ++i) {
    if (band_of(i) == band) tokens.push_back({{logits_[i], ids_[i]}, mass_of(i)});
  }
  auto low = tokens.begin(), high = tokens.end();
  while (high - low > 1) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    int64_t likelier = 0;
    for (auto token = low; token != middle; ++token) likelier += token->mass;
    if (likelier >= missing) {
      high = middle;
    } else {
      missing -= likelier;
      low = middle;
    }
  }
  keep_through(*low);
}

void Distribution::write_logprobs(float* out) const {
  std::fill_n(out, row_size_, -INFINITY);
  if (empty()) return;
  const double log_total = logarithm(total());
  for (size_t i = 0; i < logits_.size(); ++i) {
    const double logprob = (double(logits_[i]) - most_) / temperature_ - log_total;
    out[id(i)] = logprob < -FLT_MAX ? -INFINITY : float(logprob);
  }
}

// A uniform below 1 times the total is below the total, so some place lies above it.
int32_t Distribution::draw(uint64_t key, uint64_t stream, uint64_t step) const {
  if (empty()) throw std::domain_error("nothing is left to draw");
  const double target = uniform(key, stream, step) * total();
  const size_t block = std::upper_bound(sums_.begin(), sums_.end(), target) - sums_.begin() - 1;
  StandardArithmetic arithmetic;
  double cumulative[kBlock];
  sum_block(block, cumulative);
  size_t place = 0;
  while (cumulative[place] <= target) ++place;
  return id(block * kBlock + place);
}

Split Distribution::split(uint64_t key, const int32_t* streams, size_t count, uint64_t step,
                          int32_t* grouped) const {
  const std::vector<double> sums = this->cumulative();
  // A guide from the uniform's leading bits narrows most searches to one place.
  int buckets = 1;
  while (buckets < 1 << 16 && size_t(buckets) * 8 < count) buckets *= 2;
  const int last = int(sums.size()) - 1;
  const double* cumulative = sums.data();
  const double total = cumulative[last];
  std::vector<int32_t> guide(buckets + 1, last);
  for (int bucket = 0, place = 0; bucket < buckets; ++bucket) {
    while (cumulative[place] <= double(bucket) / buckets * total) ++place;
    guide[bucket] = place;
  }

  // For a million draws, ordinary pages would cost a thousand faults.
  const Pages memory = grouped ? Pages(count * sizeof(int32_t)) : Pages();
  int32_t* places = reinterpret_cast<int32_t*>(memory.bytes());
  std::vector<int32_t> starts(sums.size());
  constexpr size_t kChunk = 256;  // away from the searches' branches, the generator pipelines
  double uniforms[kChunk];
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t size = std::min(kChunk, count - first);
    for (size_t i = 0; i < size; ++i) uniforms[i] = philox(key, uint32_t(streams[first + i]), step);
    for (size_t i = 0; i < size; ++i) {
      const int32_t* bounds = &guide[int(uniforms[i] * buckets)];
      const double target = uniforms[i] * total;
      int32_t place = bounds[0];
      place += cumulative[place] <= target;
      if (cumulative[place] <= target) {
        place = std::upper_bound(cumulative + place, cumulative + bounds[1], target) - cumulative;
      }
      ++starts[place];
      if (grouped) places[first + i] = place;
    }
  }
  Split result;
  int32_t end = 0;
  for (int place = 0; place <= last; ++place) {
    const int32_t drawn = std::exchange(starts[place], end);
    if (drawn == 0) continue;
    result.tokens.push_back(id(place));
    result.ends.push_back(end += drawn);
  }
  for (size_t i = 0; grouped && i < count; ++i) grouped[starts[places[i]]++] = streams[i];
  return result;
}

Shares Distribution::apportion(int32_t count, double offset) const {
  const std::vector<double> sums = cumulative();
  Shares shares;
  const double total = sums.back();
  const auto last = std::lower_bound(sums.begin(), sums.end(), total);
  auto place = sums.begin();
  for (int32_t drawn = 0; drawn < count; ++place) {
    place = std::upper_bound(place, last, (drawn + offset) / count * total);
    const double reached = place == last ? count : std::ceil(*place / total * count - offset);
    const int32_t through = int32_t(std::clamp<double>(reached, drawn + 1, count));
    shares.tokens.push_back(id(place - sums.begin()));
    shares.counts.push_back(through - drawn);
    drawn = through;
  }
  return shares;
}

double Distribution::log_total() const {
  return empty() ? -INFINITY : most_ + logarithm(total());
}

}  // namespace logitd
