#pragma once

#include <vector>

#include "graph.h"
#include "readout.h"
#include "segment.h"

namespace logitd {

// Runs a graph, and owns the state that its layers keep. This class has the checks and the steps
// that are the same on every device. One thread calls it at a time.
class Executor {
 public:
  virtual ~Executor() = default;

  int vocabulary() const { return graph_.head.outputs; }
  int stream_width() const { return graph_.stream.width; }
  virtual int hidden_size() const { return graph_.head.depth; }
  virtual size_t slot_bytes() const = 0;
  virtual size_t state_bytes() const = 0;

  void allocate(int slots, int states);
  // Runs a whole step.
  void forward(const std::vector<Segment>& segments);
  // Fills every readout. If any needs whole rows of logits, each slot's are computed once.
  void read(const int32_t* slots, int count, const std::vector<Readout>& readouts);

  // The part that final hidden states share. It is empty unless the cache holds integers.
  const std::vector<float>& hidden_centre() const { return hidden_centre_; }
  // From now on, the head multiplies each hidden state less that centre, and adds its `logits`.
  // Those should come from weights that are not rounded.
  virtual void centre_head(std::vector<float> logits) = 0;

 protected:
  // A row of a step.
  struct Token {
    const int32_t* path;
    int position;
    int slot;  // negative if it is cached already
    int adapter;
  };

  explicit Executor(Graph graph);

  virtual void resize(int slots, int states) = 0;
  // These two get what has passed the checks.
  virtual void step(const std::vector<Segment>& segments) = 0;
  virtual void fill(const int32_t* slots, int count, const std::vector<Readout>& readouts) = 0;

  // An executor whose cache holds integers calls this last in its constructor.
  void find_centres();
  // All heads' keys in a slot, as they were rounded.
  virtual std::vector<float> cached_keys(int kv_layer, int slot) const = 0;
  // From now on, a layer stores each key less this. A softmax ignores what all keys share, and in
  // some models that is twenty times the rest.
  virtual void centre_keys(int kv_layer, std::vector<float> centre) = 0;

  // Calls run(op) for each operation, and begin_layer(number) before each layer and the final norm.
  template <class Run, class Begin>
  void walk(const Run& run, const Begin& begin_layer) const {
    size_t done = 0;
    for (size_t layer = 0; layer < graph_.layer_starts.size(); ++layer) {
      for (; done < size_t(graph_.layer_starts[layer]); ++done) {
        std::visit(run, graph_.operations[done]);
      }
      begin_layer(int(layer));
    }
    for (; done < graph_.operations.size(); ++done) std::visit(run, graph_.operations[done]);
  }

  int rows() const { return int(tokens_.size()); }

  const Graph graph_;
  std::vector<Token> tokens_;  // of the current step

 private:
  void check_slots(const int32_t* slots, int count) const;
  void check_segment(const Segment& segment) const;
  void check_readout(const Readout& readout, int slots) const;

  int token_limit_ = INT32_MAX, position_limit_ = 1 << 24;
  int adapters_, slots_ = 0, states_ = 0;
  std::vector<float> hidden_centre_;
};

}  // namespace logitd
