#include <algorithm>
#include <cstdint>

#include "check.h"
#include "kv_cache.h"
#include "pages.h"

namespace {

using namespace logitd;

bool ends_are(const std::byte* block, size_t size, std::byte value) {
  return block[0] == value && block[size - 1] == value;
}

TEST(blocks_of_slabs_start_as_zero_and_outlive_their_neighbours) {
  // More than a slab in all, with one block that is large enough to have its own.
  std::vector<size_t> sizes{1, 4096, 4097, 20 << 20, 77};
  sizes.resize(16, (12 << 20) + 1);
  std::vector<std::shared_ptr<std::byte>> blocks;
  for (size_t size : sizes) {
    std::byte* block = blocks.emplace_back(take_from_slab(size)).get();
    CHECK(ends_are(block, size, std::byte{}));
    block[0] = block[size - 1] = std::byte(blocks.size());
  }
  for (size_t i = 0; i < sizes.size(); ++i) {
    CHECK(ends_are(blocks[i].get(), sizes[i], std::byte(i + 1)));
    blocks[i].reset();
  }
}

#ifndef __SANITIZE_ADDRESS__
TEST(small_blocks_lie_side_by_side_from_the_start_of_a_huge_page) {
  const auto first = take_from_slab(kHugePage / 2), second = take_from_slab(kHugePage / 2);
  CHECK(reinterpret_cast<uintptr_t>(first.get()) % kHugePage == 0);
  CHECK(second.get() == first.get() + kHugePage / 2);
}
#endif

TEST(making_room_for_a_slot_keeps_what_the_others_hold) {
  constexpr int kSlots = 1500, kSize = 1024;
  Pool pool(2);
  KvCache cache(1, kSize);
  cache.add_layer();
  cache.allocate(kSlots);
  const std::vector<float> numbers(kSize, 1.1f);
  for (int slot = 0; slot < kSlots; ++slot) {
    cache.make_room(slot, pool);
    for (float* to : {cache.keys(0, 0), cache.values(0, 0)}) {
      std::copy_n(numbers.data(), kSize, to + cache.offset(slot));
    }
  }
  for (int slot = 0; slot < kSlots; ++slot) {
    CHECK(std::equal(numbers.begin(), numbers.end(), cache.keys(0, 0) + cache.offset(slot)));
  }
}

}  // namespace
