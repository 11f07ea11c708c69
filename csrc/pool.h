#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "governor.h"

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

  // Spans a series of runs, after which the governor may change the number of threads in use.
  class Step {
   public:
    explicit Step(Pool& pool);
    ~Step();

   private:
    Pool& pool_;
    double wall_, processor_;
  };

  // Calls body(task, thread) for each task below `count`. The body must not throw.
  template <class Body>
  void run(int count, const Body& body) {
    dispatch(count, &body, [](const void* context, int task, int thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, int task, int thread);

  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};  // end << 32 | begin
  };

  // A condition that threads spin on briefly, and then sleep on.
  class alignas(128) Signal {
   public:
    template <class Ready>
    void await(int spin, const Ready& ready);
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
  Governor governor_;
  alignas(128) std::atomic<uint64_t> round_{0};
  std::atomic<int> in_use_;
  std::atomic<bool> stopping_{false};
  Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  Signal started_, finished_, recalled_;
};

}  // namespace logitd
