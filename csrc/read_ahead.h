#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace logitd {

struct Extent {
  uintptr_t begin;
  size_t bytes;
};

// The weights that are needed next, which idle threads bring into cache. Memory bounds decoding,
// and would otherwise rest whenever one thread works alone.
//
// A prefetch cannot fault, so it does no harm if an extent is torn by an update, or is freed.
class ReadAhead {
 public:
  static constexpr int kMostExtents = 8;
  // Any more might leave the last-level cache before it is used.
  static constexpr size_t kMostBytes = 12 << 20;
  // A worker looks for a task after this many bytes.
  static constexpr size_t kBite = 2048;

  void expect(const Extent* extents, int count) {
    count = std::min(count, kMostExtents);
    for (int i = 0; i < count; ++i) {
      begins_[i].store(extents[i].begin, std::memory_order_relaxed);
      sizes_[i].store(extents[i].bytes, std::memory_order_relaxed);
    }
    count_.store(count, std::memory_order_relaxed);
  }

  // One worker's share, a little at a time. Each thread will begin at its own part of an extent,
  // so all parts advance together.
  class Reader {
   public:
    Reader(const ReadAhead& of, int worker, int threads)
        : of_(of), first_(worker), threads_(threads), bite_(worker) {}

    // Returns false if nothing is left.
    bool read_some() {
      if (extent_ >= of_.count_.load(std::memory_order_relaxed)) return false;
      if (done_ + bite_ * kBite >= kMostBytes) return false;
      const size_t bytes = of_.sizes_[extent_].load(std::memory_order_relaxed);
      const uintptr_t begin = of_.begins_[extent_].load(std::memory_order_relaxed);
      const uintptr_t at = begin + bite_ % threads_ * (bytes / threads_) + bite_ / threads_ * kBite;
      for (size_t line = 0; line < kBite; line += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(at + line), 0, 2);
      }
      bite_ += std::max<size_t>(threads_ - 1, 1);
      if (bite_ * kBite >= bytes) ++extent_, done_ += bytes, bite_ = first_;
      return true;
    }

   private:
    const ReadAhead& of_;
    const size_t first_, threads_;
    size_t bite_, done_ = 0;
    int extent_ = 0;
  };

 private:
  std::atomic<int> count_{0};
  std::atomic<uintptr_t> begins_[kMostExtents] = {};
  std::atomic<size_t> sizes_[kMostExtents] = {};
};

}  // namespace logitd
