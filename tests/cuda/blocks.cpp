#include "blocks.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <vector>

// A sanitizer would take a jump between stacks for the end of one.
#define JUMPS __attribute__((noinline, no_sanitize("address")))

namespace stand_in {

Index threadIdx, blockIdx;

namespace {

constexpr unsigned kMostThreads = 1024, kWarp = 32;
constexpr size_t kStack = 256 << 10;

struct Copy {
  void* to;
  const void* from;
  unsigned group;
};

struct Thread {
  void* place[5] = {};
  int line = 0;           // of the barrier that it waits at
  unsigned turns[2] = {};  // its exchanges so far, with a part of its warp and with all of it
  std::vector<Copy> copies;
  unsigned groups = 0;
};

// Each has a bit for each lane.
struct Warp {
  uint32_t ready, exchanging, at_barrier;
  Offer offers[2][2][kWarp];
};

Thread threads[kMostThreads];
Warp warps[kMostThreads / kWarp];
void* scheduler[5];
Body body;
const void* argument;
const char* failure;
std::minstd_rand randomness;

std::map<std::string, Kernel>& kernels() {
  static std::map<std::string, Kernel> listed;
  return listed;
}

JUMPS void jump(void** to) { __builtin_longjmp(to, 1); }

JUMPS void go(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause() { go(threads[threadIdx.x].place, scheduler); }

void serve() {
  for (;;) pause(), body(argument);
}

// `swapcontext` makes a system call, so a context is used only to begin.
JUMPS void begin_thread(unsigned number) {
  static ucontext_t context;
  getcontext(&context);
  void* stack = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // The tops of stacks would otherwise all share the same sets of the cache.
  context.uc_stack = {stack, 0, kStack - number * 320 % (kStack / 4)};
  makecontext(&context, serve, 0);
  threadIdx.x = number;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

std::vector<unsigned> in_order(size_t count, Order order) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::Falling) std::reverse(numbers.begin(), numbers.end());
  if (order == Order::Shuffled) std::shuffle(numbers.begin(), numbers.end(), randomness);
  return numbers;
}

void run_warp(unsigned number, const std::vector<unsigned>& lanes) {
  Warp& warp = warps[number];
  while (warp.ready) {
    for (unsigned lane : lanes) {
      if (!(warp.ready >> lane & 1)) continue;
      warp.ready &= ~(1u << lane);
      threadIdx.x = number * kWarp + lane;
      go(scheduler, threads[threadIdx.x].place);
    }
  }
  if (warp.exchanging) fail("some lanes of a mask never came to a shuffle or an mma");
}

void run_block(const std::vector<unsigned>& numbers, const std::vector<unsigned>& lanes) {
  for (unsigned i = 0; i < numbers.size() * kWarp; ++i) {
    threads[i].turns[0] = threads[i].turns[1] = threads[i].groups = 0, threads[i].copies.clear();
  }
  for (unsigned number : numbers) warps[number].ready = ~0u, warps[number].exchanging = 0;
  while (!failure) {
    for (unsigned number : numbers) warps[number].at_barrier = 0, run_warp(number, lanes);
    const auto waits = [](unsigned number) { return warps[number].at_barrier != 0; };
    if (std::none_of(numbers.begin(), numbers.end(), waits)) return;
    for (unsigned i = 0; i < numbers.size() * kWarp; ++i) {
      if (~warps[i / kWarp].at_barrier || threads[i].line != threads[0].line) {
        fail("not all threads came to the same barrier");
      }
    }
    for (unsigned number : numbers) warps[number].ready = ~0u;
  }
}

}  // namespace

bool add_kernel(const char* name, unsigned count, Body run) {
  return kernels().emplace(name, Kernel{name, count, run}).second;
}

Kernel* find_kernel(const std::string& name) {
  return kernels().count(name) ? &kernels().at(name) : nullptr;
}

const char* run_grid(const Kernel& kernel, Index grid, const void* job, Order order,
                     unsigned skipped) {
  body = kernel.body, argument = job;
  for (unsigned i = 0; i < kernel.threads; ++i) {
    if (!threads[i].place[0] && !threads[i].place[1]) begin_thread(i);
  }
  const auto numbers = in_order(kernel.threads / kWarp, order), lanes = in_order(kWarp, order);
  for (unsigned block : in_order(grid.x * grid.y * grid.z, order)) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    if (block >= skipped) run_block(numbers, lanes);
  }
  return failure;
}

// As on a GPU, no kernel runs after one has failed.
void fail(const char* cause) { failure = failure ? failure : cause; }

void wait_for_block(int line) {
  threads[threadIdx.x].line = line;
  warps[threadIdx.x / kWarp].at_barrier |= 1u << threadIdx.x % kWarp;
  pause();
}

// A lane can be only one exchange ahead of its partners, so two sets of offers are enough.
const Offer* exchange(uint32_t mask, Offer own) {
  Warp& warp = warps[threadIdx.x / kWarp];
  const unsigned lane = threadIdx.x % kWarp, is_whole = mask == ~0u;
  if (!(mask >> lane & 1)) fail("a lane is outside its own mask");
  Offer* offers = warp.offers[is_whole][threads[threadIdx.x].turns[is_whole]++ % 2];
  offers[lane] = own;
  if (((warp.exchanging |= 1u << lane) & mask) == mask) {
    warp.exchanging &= ~mask, warp.ready |= mask;
  }
  pause();
  return offers;
}

void copy_async(void* to, const void* from) {
  if ((uintptr_t(to) | uintptr_t(from)) % 16) fail("a copy is not aligned");
  std::memset(to, 0x55, 16);
  threads[threadIdx.x].copies.push_back({to, from, threads[threadIdx.x].groups});
}

void commit_copies() { ++threads[threadIdx.x].groups; }

void finish_copies(unsigned latest) {
  Thread& thread = threads[threadIdx.x];
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group + latest < thread.groups; ++copy) {
    std::memcpy(copy->to, copy->from, 16);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace stand_in
