#pragma once

#include <vector>

#include "matrix.h"
#include "segment.h"

namespace logitd {

// Chooses the blocks of positions that each row of an indexed layer attends to, and owns the keys
// that it chooses by. It works in float32 in every dtype, as a small error can change a choice.
//
// A token stores its own key, except that the last of a block stores the block's. So a path can
// fork inside a block.
class Indexer {
 public:
  struct IndexRows {
    Rows queries, keys, query_rope, block_rope;
  };

  Indexer(Pool& pool, const Graph& graph);

  size_t slot_bytes() const { return slot_floats_ * sizeof(float); }
  void allocate(int slots);
  // The segments must last until the step's end.
  void plan(const std::vector<Segment>& segments);
  // Gives paths for the same rows, in which a row past the budget has one of its own: its chosen
  // blocks, and then what follows the last whole block. Null if no row is past the budget.
  const std::vector<Segment>* select(const op::Attention& op, const IndexRows& at);

 private:
  struct Row {
    const Segment* segment;
    int position;
  };
  // Some consecutive rows of one segment.
  struct Task {
    int row, rows;
    size_t path, offsets;  // where its own begin, in `paths_` and `offsets_`
  };

  float* key(const op::Attention& op, int slot) const;
  void store(const op::Attention& op, const IndexRows& at);
  void cut(const op::Attention& op);
  void choose(const op::Attention& op, const IndexRows& at, const Task& task, float* scratch);

  Pool& pool_;
  size_t slot_floats_ = 0, slots_ = 0;
  std::vector<size_t> layer_offsets_;  // in a slot's floats, by layer of the KV cache
  Pages keys_, scratch_;

  // Of the current step.
  const std::vector<Segment>* segments_ = nullptr;
  std::vector<Row> rows_;
  std::vector<Task> tasks_;
  std::vector<int64_t> offsets_;  // of the blocks' keys
  std::vector<Segment> paths_;
  std::vector<int32_t> chosen_;  // room for the slots of each row's path
  size_t scores_stride_ = 0;
};

}  // namespace logitd
