#include "pool.h"

#include <chrono>
#include <ctime>

#include "scalar.h"

namespace logitd {
namespace {

using Clock = std::chrono::steady_clock;

// Microseconds of spinning. A worker's spans the Python between two steps. The caller's is short,
// so that a long wait shows to the governor as time without a core.
constexpr int kWorkerSpin = 2000, kCallerSpin = 200;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

double seconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return double(now.tv_sec) + 1e-9 * double(now.tv_nsec);
}

// Returns -1 if the run is empty.
int claim(std::atomic<uint64_t>& bounds, bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  for (;;) {
    const uint32_t begin = uint32_t(seen), end = uint32_t(seen >> 32);
    if (begin >= end) return -1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
    if (bounds.compare_exchange_weak(seen, rest)) return int(from_front ? begin : end - 1);
  }
}

}  // namespace

template <class Ready>
void Pool::Signal::await(int spin, const Ready& ready, ReadAhead::Reader* meanwhile) {
  if (ready()) return;
  const auto start = Clock::now(), deadline = start + std::chrono::microseconds(spin);
  const auto polite = start + std::chrono::microseconds(kCallerSpin);
  while (Clock::now() < deadline) {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return;
      if (!meanwhile || !meanwhile->read_some()) relax();
    }
    // Between steps the server's other threads have work, and now is the cheapest time for it.
    if (Clock::now() > polite) std::this_thread::yield();
  }
  std::unique_lock<std::mutex> lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  // Passing through the lock orders this after a sleeper's last look at its condition.
  { std::lock_guard<std::mutex> lock(mutex_); }
  changed_.notify_all();
}

Pool::Step::Step(Pool& pool)
    : pool_(pool),
      turn_(pool.turn_),
      wall_(seconds(CLOCK_MONOTONIC)),
      processor_(seconds(CLOCK_THREAD_CPUTIME_ID)) {}

Pool::Step::~Step() {
  const double now = seconds(CLOCK_MONOTONIC);
  const double running = seconds(CLOCK_THREAD_CPUTIME_ID) - processor_;
  const int threads = pool_.governor_.after_step(now, now - wall_, running);
  if (pool_.in_use_.exchange(threads) < threads) pool_.recalled_.notify();
}

Pool::Pool(int threads) : runs_(threads), governor_(threads), in_use_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++round_;
  started_.notify();
  recalled_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::dispatch(int count, const void* context, Function function) {
  const uint64_t n = in_use_;
  if (n == 1 || count <= 1) {
    for (int task = 0; task < count; ++task) function(context, task, 0);
    return;
  }
  function_ = function;
  context_ = context;
  unfinished_ = count;
  for (uint64_t i = 0; i < n; ++i) runs_[i].bounds = (count * (i + 1) / n) << 32 | count * i / n;
  ++round_;
  started_.notify();
  work(0);
  finished_.await(kCallerSpin, [this] { return unfinished_ == 0; });
}

// The function is read only after a claim, which keeps its round from ending.
void Pool::work(int thread) {
  int done = 0;
  for (int i = 0, n = in_use_; i < n; ++i) {
    auto& bounds = runs_[(thread + i) % n].bounds;
    for (int task; (task = claim(bounds, i == 0)) >= 0; ++done) function_(context_, task, thread);
  }
  if (done && (unfinished_ -= done) == 0) finished_.notify();
}

void Pool::serve(int thread) {
  StandardArithmetic arithmetic;
  for (uint64_t seen = 0; !stopping_;) {
    ReadAhead::Reader reader(read_ahead_, thread - 1, in_use_);
    started_.await(kWorkerSpin, [&] { return round_ != seen || stopping_; }, &reader);
    recalled_.await(0, [&] { return thread < in_use_ || stopping_; });
    seen = round_;
    work(thread);
  }
}

}  // namespace logitd
