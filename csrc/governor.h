#pragma once

#include <algorithm>

namespace logitd {

// Decides how many of a pool's threads to use.
//
// A thread that shares its core with another program is stopped for milliseconds at a time,
// nearly always in the middle of a task, and all the others then wait for it. Past some point it
// is quicker to do without that thread. Whether the core is free again can only be found by trying.
class Governor {
 public:
  explicit Governor(int threads) : most_(threads), threads_(threads) {}

  // Takes the time, the seconds that a step lasted, and those in which its caller had a core.
  int after_step(double now, double elapsed, double running) {
    elapsed_ += elapsed;
    lost_ += elapsed - running;
    if (elapsed_ < kWindow) return threads_;
    if (threads_ > 1 && lost_ / elapsed_ > std::max(0.15, 0.65 / threads_)) {
      if (trying_) patience_ = std::min(patience_ * 3, kMostPatience);
      change(now, threads_ - 1);
    } else if (now - changed_at_ > (trying_ ? kTrial : patience_)) {
      if (trying_) patience_ = kLeastPatience;
      change(now, std::min(threads_ + 1, most_));
    }
    elapsed_ = lost_ = 0;
    return threads_;
  }

 private:
  static constexpr double kWindow = 0.06, kTrial = 0.2, kLeastPatience = 0.1, kMostPatience = 2;

  void change(double now, int threads) {
    trying_ = threads > threads_;
    threads_ = threads;
    changed_at_ = now;
  }

  int most_, threads_;
  bool trying_ = false;
  double elapsed_ = 0, lost_ = 0, changed_at_ = 0, patience_ = kLeastPatience;
};

}  // namespace logitd
