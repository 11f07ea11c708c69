#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "governor.h"
#include "read_ahead.h"

namespace logitd {

// Runs numbered tasks on several threads, the caller among them.
//
// Each thread has a run of consecutive tasks, so that it reads memory in order, and then takes
// from the far end of the others' runs. The caller waits for finished tasks, never for threads to
// arrive, so a thread that has no core delays nothing unless it holds a task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(runs_.size()); }
  ReadAhead& read_ahead() { return read_ahead_; }

  // Spans a series of runs, after which the governor may change the number of threads in use.
  // Callers that share a pool wait here for their turn.
  class Step {
   public:
    explicit Step(Pool& pool);
    ~Step();

   private:
    Pool& pool_;
    std::lock_guard<std::mutex> turn_;
    double wall_, processor_;
  };

  // Calls body(task, thread) for each task below `count`. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    dispatch(count, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  // Calls body(row, thread) for each row, where one row is too little work for a task.
  template <class Body>
  void run_rows(int count, const Body& body) {
    run((count + kRowsPerTask - 1) / kRowsPerTask, [&](int task, int thread) {
      const int end = std::min((task + 1) * kRowsPerTask, count);
      for (int row = task * kRowsPerTask; row < end; ++row) body(row, thread);
    });
  }

  // For brief work outside a step. The caller does it alone if another has the pool.
  template <class Body>
  void run_without_waiting(int count, const Body& body) {
    const std::unique_lock<std::mutex> turn(turn_, std::try_to_lock);
    if (turn) return run(count, body);
    for (int task = 0; task < count; ++task) body(task, 0);
  }

 private:
  static constexpr int kRowsPerTask = 4;

  using Function = void (*)(const void* context, int task, int thread);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // end << 32 | begin
  };

  // A condition that threads spin on briefly, and then sleep on.
  class alignas(128) Signal {
   public:
    template <class Ready>
    void await(int spin, const Ready& ready, ReadAhead::Reader* meanwhile = nullptr);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void dispatch(int count, const void* context, Function function);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  std::mutex turn_;
  Governor governor_;
  alignas(128) std::atomic<uint64_t> round_{0};
  std::atomic<int> in_use_;
  std::atomic<bool> stopping_{false};
  Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) ReadAhead read_ahead_;
  Signal started_, finished_, recalled_;
};

}  // namespace logitd
