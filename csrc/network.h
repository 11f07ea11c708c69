#pragma once

#include <memory>
#include <vector>

#include "attention.h"
#include "experts.h"
#include "graph.h"
#include "head.h"
#include "indexer.h"
#include "low_rank.h"
#include "mapped_table.h"
#include "recurrence.h"

namespace logitd {

// Executes a graph on the processor, and owns the state that its layers keep. One call runs a
// whole step. Several networks may share a pool, and then take turns.
class Network {
 public:
  Network(Graph graph, std::vector<Projection> weights, std::vector<MappedTable> tables,
          Numerics numerics, std::shared_ptr<Pool> pool);

  Head& head() { return head_; }
  // The part that final hidden states share. It is empty unless the cache holds integers.
  const std::vector<float>& hidden_centre() const { return hidden_centre_; }
  int stream_width() const { return graph_.stream.width; }
  size_t slot_bytes() const;
  size_t state_bytes() const { return recurrence_.state_bytes(); }
  void allocate(int slots, int states);
  void forward(const std::vector<Segment>& segments);

 private:
  struct Token {
    const int32_t* path;
    int position;
    int slot;  // negative if it is cached already
    int adapter;
  };
  // Where a layer of the graph's KV cache lives.
  struct KvLayer {
    Attention* attention;
    int layer;
  };

  const MappedTable& mapped(MatrixRef table) const;
  void find_centres();
  void take_tokens(const std::vector<Segment>& segments);
  void begin_layer(int layer);
  int rows() const { return int(tokens_.size()); }
  Rows at(View view) const;
  template <class Body>
  void each_row(const Body& body);

  void run(const op::Embed& op);
  void run(const op::EmbedNgrams& op);
  void run(const op::Normalise& op);
  void run(const op::Linear& op);
  void run(const op::LinearByHead& op);
  void run(const op::LowRank& op);
  void run(const op::Activate& op);
  void run(const op::Scale& op);
  void run(const op::Similarity& op);
  void run(const op::ScaleByPosition& op);
  void run(const op::RopeTable& op);
  void run(const op::Attention& op);
  void run(const op::Experts& op);
  void run(const op::Convolve& op);
  void run(const op::LinearAttention& op);

  Graph graph_;
  PackedWeights weights_;
  std::vector<MappedTable> tables_;
  std::shared_ptr<Pool> pool_;
  Head head_;
  Experts experts_;
  LowRank low_rank_;
  Recurrence recurrence_;
  Indexer indexer_;
  std::vector<std::unique_ptr<Attention>> attentions_;  // one for each shape of heads
  std::vector<KvLayer> kv_layers_;
  int token_limit_ = INT32_MAX, position_limit_ = 1 << 24;
  int adapters_;
  std::vector<float> hidden_centre_;
  std::vector<Extent> extents_;  // of the linear layers and the head, in their order

  // Of the current step.
  const std::vector<Segment>* segments_ = nullptr;
  std::vector<Token> tokens_;
  std::vector<Pages> buffers_;
  Pages lensed_;  // the streams that wait for the final norm
  Products products_;
  size_t extents_used_ = 0;
};

}  // namespace logitd
