#pragma once

#include <array>
#include <memory>
#include <span>

#include "cache/sequence_cache.h"
#include "model/model.h"

namespace kapitsa {

// The result of a pass, valid until the decoder's next one.
struct Logits {
  Rows rows = {};
  std::span<const TopChoices> top;
  int choosable = 0;

  // The logits of the tokens that may be chosen.
  std::span<const float> operator[](int row) const {
    return {row_of(rows, row), static_cast<size_t>(choosable)};
  }
};

// The one forward path. A batch is a list of segments; plain decoding is a tree of one row, and a
// piece of a prompt is a chain. It owns the activations, which grow to the largest pass and stay.
class Decoder {
 public:
  Decoder(std::shared_ptr<const Model> model, std::shared_ptr<Backend> backend);

  // `tokens` has one for each row of the segments, all within the vocabulary. Stores every row's
  // keys and values, and gives logits for the last `wanted` rows only.
  Logits forward(std::span<const Segment> segments, std::span<const Token> tokens, int wanted);

  Logits forward(const Segment& segment, std::span<const Token> tokens, int wanted) {
    return forward({&segment, 1}, tokens, wanted);
  }

  // A tree's new rows.
  Logits forward(const Segment& segment, int wanted) {
    return forward(segment, std::span(segment.tree->token).subspan(segment.first, segment.count),
                   wanted);
  }

  // Applies the pending path, as the next pass would. Needed before a cache is read or copied.
  void flush(SequenceCache& cache);

  const Model& model() const { return *model_; }

 private:
  class Scratch {
   public:
    Rows rows(Backend& backend, int count, int width);

   private:
    Buffer buffer_;
    size_t floats_ = 0;
  };

  struct Pass {
    std::span<const Segment> segments;
    Rows turns;
    Rows state;  // the residual stream
    bool output_needed;
  };

  Rows write_turns(std::span<const Segment> segments, int rows);
  void mix(const Attention& attention, Rows in, const Pass& pass);
  void mix(const DeltaNet& net, Rows in, const Pass& pass);
  void feed_forward(const FeedForward& weights, Rows in, Rows state);
  void feed_forward(const Mixture& mixture, Rows in, Rows state);
  Projection into(const Linear& linear, Scratch& scratch, int rows);
  Logits read_out(Rows state);
  Rows normed(Rows state, const float* gain);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Backend> backend_;
  Scratch state_, normed_, turns_, mixed_, logits_, top_;
  std::array<Scratch, 4> projected_;  // a mixer's, and then the feed-forward's
};

}  // namespace kapitsa
