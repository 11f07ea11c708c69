#include "pool.h"

#include <chrono>

#include "check.h"

namespace {

using logitd::Pool;

// The counts are plain integers, so that a sanitizer sees any missing order between rounds.
void count_in_rounds(Pool& pool, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    Pool::Step step(pool);
    std::vector<int> runs(round * 7 % 23), by_thread(pool.threads());
    for (int pass = 0; pass < 3; ++pass) {
      pool.run(int(runs.size()), [&](int task, int thread) {
        CHECK(runs[task]++ == pass);
        ++by_thread.at(thread);
        if (task % 5 == 0) std::this_thread::yield();
      });
    }
    for (int count : runs) CHECK(count == 3);
  }
}

TEST(each_task_runs_once) {
  for (int threads : {1, 2, 5}) {
    Pool pool(threads);
    count_in_rounds(pool, 40 * effort);
  }
}

TEST(workers_wake_from_sleep_and_take_tasks) {
  Pool pool(2);
  for (int round = 0; round < 3; ++round) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    std::atomic<int> arrived{0};
    pool.run(2, [&](int, int) {
      for (++arrived; arrived < 2;) std::this_thread::yield();
    });
  }
}

TEST(the_governor_parks_workers_and_recalls_them) {
  Pool pool(3);
  for (int round = 0; round < 2 * effort; ++round) {
    {
      Pool::Step without_a_core(pool);
      std::this_thread::sleep_for(std::chrono::milliseconds(70));
    }
    Pool::Step step(pool);
    pool.run(20, [&](int, int thread) { CHECK(round > 0 || thread < 2); });
  }
  for (const auto start = std::chrono::steady_clock::now();
       std::chrono::steady_clock::now() < start + std::chrono::milliseconds(300 * effort);) {
    count_in_rounds(pool, 5);
  }
}

TEST(callers_that_share_a_pool_take_turns) {
  Pool pool(3);
  std::thread other([&] { count_in_rounds(pool, 40 * effort); });
  for (int round = 0; round < 40 * effort; ++round) {
    std::vector<int> runs(19);
    pool.run_without_waiting(19, [&](int row, int) { ++runs[row]; });
    for (int count : runs) CHECK(count == 1);
    count_in_rounds(pool, 2);
  }
  other.join();
}

TEST(a_pool_can_end_before_its_workers_start) {
  for (int round = 0; round < 10 * effort; ++round) Pool pool(4);
}

}  // namespace
