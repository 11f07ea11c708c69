// Runs a GPU's blocks and threads on one thread of the processor.
//
// A warp goes as far as it can before the next one starts, and so does each of its threads. So a
// missing barrier gives a wrong result in one order or another.
#pragma once

#include <cstdint>
#include <string>

namespace stand_in {

struct Index {
  unsigned x, y, z;
};
extern Index threadIdx, blockIdx;

using Body = void (*)(const void* job);
struct Kernel {
  std::string name;
  unsigned threads;
  Body body;
};

bool add_kernel(const char* name, unsigned threads, Body body);
Kernel* find_kernel(const std::string& name);

enum class Order { Rising, Falling, Shuffled };
// Returns what went wrong, or null. It leaves out so many blocks from the first.
const char* run_grid(const Kernel& kernel, Index grid, const void* job, Order order,
                     unsigned skipped);

// The rest is for kernels.
void fail(const char* cause);
void wait_for_block(int line);

struct Offer {
  uint32_t words[6];
};
// Waits for the lanes of the mask, and returns what each lane of the warp offered.
const Offer* exchange(uint32_t mask, Offer own);

// Until it is waited for, a copy's destination holds garbage.
void copy_async(void* to, const void* from);
void commit_copies();
void finish_copies(unsigned latest);

}  // namespace stand_in
