#pragma once

#include <array>
#include <span>
#include <vector>

#include "model/model.h"
#include "model/scratch.h"
#include "model/streams.h"

namespace kapitsa {

// What the mixers need to know of a pass.
struct Pass {
  std::span<const Segment> segments;
  float* turns;  // for each of the model's RoPE tables in turn, as in Rotary
  int rows;
  std::span<const Token> tokens = {};  // for an n-gram table
};

// The mixers and feed-forwards of one model, as backend operations. The decoder and the block
// drafters' backbone are both made of these.
class Sublayers {
 public:
  Sublayers(const Model& model, Backend& backend);

  // The host writes `turns` at once, so no unfinished pass may be using it.
  Pass begin(std::span<const Segment> segments, Scratch& turns) const;

  void run(const Attention& attention, Rows in, const Pass& pass, Sink sink);
  void run(const Recurrence& layer, Rows in, const Pass& pass, Sink sink);
  void run(const FeedForward& weights, Rows in, Sink sink);
  // In these two, `state` is the input before the layer's norm, if there is a gain.
  void run(const Mixture& mixture, Rows state, const float* gain, Sink sink) {
    mix(mixture, state, gain, {}, sink);
  }
  void run(const DenseAndExperts& both, Rows in, Rows state, Sink sink);
  // The rows of `embeddings` are those of `in`.
  void run(const LayerEmbedding& weights, Rows in, Rows embeddings, Sink sink);

  Streams& streams() { return streams_; }

 private:
  void mix(const Mixture& mixture, Rows state, const float* router_gain, Rows in, Sink sink);
  KvLayer cache_of(const Attention& attention, int group, const Pass& pass,
                   std::vector<Segment>& segments) const;
  void attend_sparsely(const Attention& attention, const KvLayer& cache, Rows in,
                       const AttentionInputs& inputs, const Pass& pass, Rows out);
  Rows turns_of(const Pass& pass, int table) const;

  const Model& model_;
  Backend& backend_;
  Streams streams_;
  std::vector<Segment> segments_, index_segments_;  // each with the blocks of one group
  Scratch mixed_, routed_, expert_input_, expert_output_;
  std::array<Scratch, 4> projected_;
};

}  // namespace kapitsa
