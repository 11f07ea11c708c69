#pragma once

namespace logitd {

// Turns the first 2 * pairs dimensions of some heads by a row of a `RopeTable`.
inline void rotate(const float* table, int pairs, float* heads, int count, int size) {
  const float *cosines = table, *sines = table + pairs;
  for (float* head = heads; head < heads + count * size; head += size) {
    for (int i = 0; i < pairs; ++i) {
      const float x = head[i], y = head[pairs + i];
      head[i] = x * cosines[i] - y * sines[i];
      head[pairs + i] = y * cosines[i] + x * sines[i];
    }
  }
}

}  // namespace logitd
