#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/sequence_cache.h"
#include "model/sublayers.h"

namespace kapitsa {

// The result of a pass, readable after the backend's finish() and until the decoder's next pass.
struct Logits {
  Rows rows = {};
  std::span<const TopChoices> top;
  int choosable = 0;
  Rows hidden = {};  // what the head was given

  // The logits of the tokens that may be chosen.
  std::span<const float> operator[](int row) const {
    return {row_of(rows, row), static_cast<size_t>(choosable)};
  }

  Logits part(int first, int count) const {
    return {slice(rows, first, count), top.subspan(first, count), choosable,
            slice(hidden, first, count)};
  }
};

// Asks for a copy of every row's residual stream as it leaves a layer, for a drafter. Layer -1 is
// the embedding, and the one after the last is the final norm. Several streams give their mean, but
// the numbers after the final norm's stand for the last layer's streams, one by one.
struct Capture {
  int layer;
  Rows out;
  int column;
};

// What a pass gives back.
struct Wanted {
  int rows = 0;    // logits for the last this many
  int tokens = 0;  // and for only the first this many tokens; 0 for all
  std::span<const Capture> captures = {};
  int unfinished = 0;  // earlier passes that have yet to be waited for, whose top choices are kept
  std::span<const int> only = {};  // if not all of the last `rows`: which, by their row in the pass
  Scratch* logits = nullptr;       // their memory, if they must outlast the next pass

  // The rows of the pass's final state that get logits.
  Rows pick(Rows state, Scratch& memory) const {
    return only.empty() ? slice(state, state.count - rows, rows) : memory.gathered(state, only);
  }
};

// The one forward path. A batch is a list of segments; plain decoding is a tree of one row, and a
// piece of a prompt is a chain. It owns the activations, which grow to the largest pass and stay.
class Decoder {
 public:
  Decoder(std::shared_ptr<const Model> model, std::shared_ptr<Backend> backend);

  // Issues a pass, which the caller must finish before it starts another, or else count in
  // `wanted`. `tokens` has one for each row of the segments, all within the vocabulary. Every row's
  // keys and values are stored.
  Logits start(std::span<const Segment> segments, std::span<const Token> tokens, Wanted wanted);

  // The same from rows that stand in for the embeddings. They are overwritten. Not for a model with
  // per-layer embeddings or an n-gram table.
  Logits start(std::span<const Segment> segments, Rows state, Wanted wanted);

  // A whole pass.
  Logits forward(std::span<const Segment> segments, std::span<const Token> tokens, int wanted);

  Logits forward(const Segment& segment, std::span<const Token> tokens, int wanted) {
    return forward({&segment, 1}, tokens, wanted);
  }

  // The same for a tree's new rows.
  Logits forward(const Segment& segment, int wanted) {
    return forward(segment, segment.tree_tokens(), wanted);
  }

  // Applies the pending path, as the next pass would. Needed before a cache is read or copied.
  void flush(SequenceCache& cache);

  const Model& model() const { return *model_; }
  Backend& backend() const { return *backend_; }

 private:
  // What the host writes or reads, and a later pass therefore cannot reuse until it has waited.
  struct HostMemory {
    Scratch turns, top;
  };

  template <typename Sublayer>
  void add_branch(Rows state, const float* post_gain, float scale, Sublayer sublayer);
  void run_feed_forward(const Layer& layer, Rows state);
  Rows embed_per_layer(std::span<const Token> tokens, Rows state);
  void add_layer_embedding(int index, Rows state);
  void copy_captures(std::span<const Capture> captures, int layer, Rows state);
  Logits read_out(Rows state, const Wanted& wanted, Scratch& top_memory);
  Rows before_norm(Rows state, const float* gain, const StreamGates& gates);
  Rows normed(Rows state, const float* gain, const StreamGates& gates);  // by one or the other

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Backend> backend_;
  Sublayers sublayers_;
  Scratch state_, normed_, branch_, logits_, per_layer_, pieces_;
  std::vector<HostMemory> host_memory_;
  Rows layer_embeddings_ = {};     // of the pass: a row for each token and layer
  std::span<const Token> tokens_;  // of the pass
  std::vector<int> picked_;
  int last_cached_ = 0;  // the last layer that keeps anything of a row
};

}  // namespace kapitsa
