#pragma once

#include <algorithm>

#include "matrix.h"

namespace logitd {

// The keys and values, by slot, of the layers that have one shape of heads.
//
// Slots are stored in blocks of [layer][head][keys, values][slot][record]. Consecutive slots of
// one head are then contiguous, and the memory in use grows from one end.
class KvCache {
 public:
  KvCache(int heads, int record_floats) : heads_(heads), record_floats_(record_floats) {}

  // Returns the new layer's number. All are added before `allocate`.
  int add_layer() { return layers_++; }
  size_t slot_bytes() const { return block_floats() * sizeof(float) / kBlockSlots; }
  void allocate(int slots) {
    pages_ = Pages(bytes_for(slots));
    touched_ = 0;
  }

  // Call before the first store to a slot. Threads that store side by side would all fault on one
  // new page, and each would clear it. Here each takes pages of its own.
  void make_room(int slot, Pool& pool) {
    const size_t needed = bytes_for(slot + 1);
    if (needed <= touched_) return;
    const size_t together = kHugePage * std::min(pool.threads(), kMostPagesAhead);
    const size_t begin = touched_, bytes = round_up(needed - begin, together);
    touched_ += bytes;
    pool.run(int(bytes / kHugePage), [&](int page, int) {
      pages_.touch(begin + page * kHugePage, kHugePage);
    });
  }

  // From `keys` or `values` to those of a slot.
  int64_t offset(int slot) const {
    return slot / kBlockSlots * block_floats() + slot % kBlockSlots * record_floats_;
  }
  float* keys(int layer, int head) const {
    return pages_.floats() + (size_t(layer) * heads_ + head) * 2 * plane_floats();
  }
  float* values(int layer, int head) const { return keys(layer, head) + plane_floats(); }

 private:
  static constexpr int kBlockSlots = 64, kMostPagesAhead = 8;

  size_t bytes_for(int slots) const { return round_up(slots, kBlockSlots) * slot_bytes(); }
  size_t plane_floats() const { return size_t(kBlockSlots) * record_floats_; }
  // The padding keeps one head's blocks from all landing in the same cache sets.
  size_t block_floats() const { return size_t(layers_) * heads_ * 2 * plane_floats() + 1024; }

  int heads_, record_floats_;
  int layers_ = 0;
  Pages pages_;
  size_t touched_ = 0;
};

}  // namespace logitd
