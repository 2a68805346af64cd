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

  // With a gain, `in` is the input before the layer's norm.
  void run(const Attention& attention, Rows in, const Pass& pass, Sink sink,
           const float* gain = nullptr);
  void run(const Recurrence& layer, Rows in, const Pass& pass, Sink sink,
           const float* gain = nullptr);
  void run(const FeedForward& weights, Rows in, Sink sink, const float* gain = nullptr);
  void run(const Mixture& mixture, Rows in, Sink sink, const float* gain) {
    mix(mixture, in, gain, {}, sink);
  }
  // `state` is the input before the layer's norm.
  void run(const DenseAndExperts& both, Rows in, Rows state, Sink sink);
  // The rows of `embeddings` are those of `in`.
  void run(const LayerEmbedding& weights, Rows in, Rows embeddings, Sink sink);

  Streams& streams() { return streams_; }

 private:
  Norm defer_norm(Rows& in, const float* gain);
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
  Scratch mixed_, normed_, expert_input_, expert_output_;
  std::array<Scratch, 4> projected_;
};

}  // namespace kapitsa
