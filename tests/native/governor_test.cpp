// The governor on a simulated machine, whose clock moves only when a step runs.
#include "governor.h"

#include "check.h"

namespace {

struct Machine {
  explicit Machine(int threads) : governor(threads), threads(threads) {}

  // Runs steps of 10 ms. With more threads than free cores, the caller loses `loss` of its time.
  // Returns the seconds for which that was so.
  double run(double seconds, int free_cores, double loss = 0.5) {
    double crowded = 0;
    for (const double end = now + seconds; now < end; now += kStep) {
      if (threads > free_cores) crowded += kStep;
      const double running = kStep * (threads > free_cores ? 1 - loss : 1);
      threads = governor.after_step(now + kStep, kStep, running);
      fewest = std::min(fewest, threads), most = std::max(most, threads);
    }
    return crowded;
  }

  static constexpr double kStep = 0.01;
  logitd::Governor governor;
  int threads, fewest = threads, most = threads;
  double now = 100;
};

TEST(an_idle_machine_keeps_every_thread) {
  Machine machine(4);
  machine.run(10, 4);
  CHECK(machine.fewest == 4 && machine.most == 4);
}

TEST(a_small_loss_is_not_worth_a_thread) {
  Machine pair(2), many(16);
  pair.run(10, 1, 0.25), many.run(10, 15, 0.25);
  CHECK(pair.fewest == 2 && many.fewest == 15);
}

TEST(one_late_step_changes_nothing) {
  Machine machine(4);
  machine.run(0.005, 0, 0.8);
  machine.run(1, 4);
  CHECK(machine.fewest == 4);
}

TEST(it_settles_on_the_free_cores_and_tries_for_more_ever_more_rarely) {
  Machine machine(8);
  CHECK(machine.run(0.4, 5) < 0.3);
  const double early = machine.run(2, 5), late = machine.run(20, 5) / 10;
  CHECK(0 < late && late < 0.1 && late < early);
  CHECK(machine.fewest == 5);
}

TEST(it_never_goes_below_one_thread) {
  Machine machine(3);
  machine.run(10, 0);
  CHECK(machine.fewest == 1);
}

TEST(threads_come_back_soon_after_a_long_wait) {
  Machine machine(8);
  machine.run(600, 2);
  machine.run(5, 8);
  CHECK(machine.threads == 8 && machine.most == 8);
}

}  // namespace
