#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/chunk_sizer.h"
#include "engine/output.h"
#include "model/decoder.h"

namespace kapitsa {

// Gives the logits of chains and trees after a growing history, without generating.
class Scorer {
 public:
  // `length` is that of the whole text, which chooses LongRoPE's table.
  Scorer(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
         int length = 0);

  // How many tokens to read at once, to be back within a fraction of a second.
  int chunk_size() const { return std::min(chunk_sizer_.rows(), kMaxTreeRows); }

  // Appends tokens to the history, and gives logits for the last `wanted`.
  Logits read(std::span<const Token> tokens, int wanted);

  // Appends all tokens but the last, and gives the logprob of each after the first, with the bits
  // that a reply would report for it.
  std::vector<TokenLogprob> score(std::span<const Token> tokens, int alternatives);

  // Gives the logits of a tree whose row 0 follows the history, which stays as it is.
  Logits branch(const KfTree& tree);

  // Appends the path down to `row`, in the tree that was just given to branch().
  void commit(int row);

  // All that the model remembers of the history: its keys and values, and its recurrent state.
  std::string snapshot();

 private:
  Segment with_rope(Segment segment) const;

  KvPool pool_;
  Decoder decoder_;
  SequenceCache cache_;
  bool long_rope_;
  ChunkSizer chunk_sizer_;
  KfTree tree_ = {};
};

}  // namespace kapitsa
