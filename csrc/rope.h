// What depends on a token's position, on any executor.
#pragma once

#include "scalar.h"

namespace logitd {

// Writes one pair's cosine and sine in a row of a `RopeTable`.
inline void write_turn(int position, float frequency, float amplitude, int pairs, int pair,
                       float* table) {
  // The angle is rounded to a float, as it was when the model was trained.
  const Turn turn = cosine_and_sine(float(position) * frequency);
  table[pair] = float(turn.cosine) * amplitude;
  table[pairs + pair] = float(turn.sine) * amplitude;
}

struct Turned {
  float first, second;
};

// A head's dimensions `pair` and `pairs + pair`, turned by a row of a `RopeTable`.
inline Turned turned(const float* table, int pairs, int pair, const float* head) {
  const float x = head[pair], y = head[pairs + pair];
  const float cosine = table[pair], sine = table[pairs + pair];
  return {x * cosine - y * sine, y * cosine + x * sine};
}

// Turns the first 2 * pairs dimensions of some heads.
inline void rotate(const float* table, int pairs, float* heads, int count, int size) {
  for (float* head = heads; head < heads + count * size; head += size) {
    for (int i = 0; i < pairs; ++i) {
      const Turned both = turned(table, pairs, i, head);
      head[i] = both.first, head[pairs + i] = both.second;
    }
  }
}

// That of `op::ScaleByPosition`.
inline float position_factor(int position, float strength, int period) {
  return float(1 + strength * logarithm(1 + position / period));
}

}  // namespace logitd
