#pragma once

#include <span>
#include <vector>

#include "cache/kv_cache.h"
#include "draft/block/block_model.h"
#include "model/sublayers.h"

namespace kapitsa {

// The transformer that all block drafters share. Its cache holds no tokens of its own: each layer's
// keys and values for a position come from the target's features there. It issues operations and
// leaves finishing them to the caller, which may make one call of each kind before it does.
class Backbone {
 public:
  Backbone(const BlockModel& model, Backend& backend);

  // Stores the keys and values of the segments' positions, and gives their context features.
  Rows read(Rows states, std::span<const Segment> segments);

  // For each anchor, the block that starts with it, with logits for the first `scored` rows of the
  // head, or for all if that is 0. Each segment is a chain of a block's length, which the caller
  // does not commit.
  std::vector<Block> guess(std::span<const Token> anchors, std::span<const Segment> segments,
                           int scored);

 private:
  Rows embed(std::span<const Token> anchors);
  void convolve(RowConvolution convolution, Rows in, Rows out);
  template <typename Sublayer>
  void add(const float* gain, const Convolution& convolution, Rows state, Sublayer sublayer);

  const BlockModel& model_;
  Backend& backend_;
  Sublayers sublayers_;
  Scratch context_{backend_}, context_turns_{backend_}, turns_{backend_}, state_{backend_};
  Scratch normed_{backend_}, dynamic_{backend_}, before_{backend_}, after_{backend_};
  Scratch logits_{backend_};
};

}  // namespace kapitsa
