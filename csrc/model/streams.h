// Hyper-connections: the residual is several streams side by side. A sublayer reads a gated mean of
// them, and each stream takes its own share of the sublayer's output.
#pragma once

#include <string>
#include <vector>

#include "model/scratch.h"

namespace kapitsa {

// With `writes`, for a sublayer, and otherwise for the head.
StreamGates load_stream_gates(TensorSource& source, const std::string& prefix, const Spec& spec,
                              bool writes);

// What it returns lasts until the next call of the same function.
class Streams {
 public:
  Streams(const Model& model, Backend& backend);

  // Every stream starts as a copy of the embedding.
  Rows spread(Rows embeddings);

  // Each stream by itself, with its own part of `gain`.
  void norm(Rows state, const float* gain, Rows out);

  // The mean of sigmoid(up(silu(down(n) / streams))) * n, where n is the normed state.
  Rows read(const StreamGates& gates, Rows state);

  // Adds 2 * sigmoid(inject(n) / streams) * branch to each stream of the state that was read last.
  void write(Rows branch, Rows state);

  Rows mean(Rows state);

  // Combines one stream of each row with `out`, from `column` on.
  void pick(Combine how, Rows state, int stream, Rows out, int column);

 private:
  Backend& backend_;
  int count_;
  int hidden_;
  float epsilon_;
  Scratch state_, normed_, narrow_, wide_, shares_, mean_;
  Rows injected_ = {};
  std::vector<int> picked_;
};

}  // namespace kapitsa
