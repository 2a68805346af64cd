#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "draft/block/read_out.h"

namespace kapitsa {

// Mixes neighbouring rows before a sublayer and after it; see RowConvolution.
struct Convolution {
  const float* base = nullptr;  // [before, after][taps][hidden]
  Linear dynamic;               // of the sublayer's input
};

// A trained drafter that guesses a block of tokens in one pass, from the anchor, a run of mask
// tokens and what the target computed for the text so far. Immutable, like Model.
struct BlockModel {
  std::shared_ptr<const Model> target;
  Model backbone;  // with the target's embedding and head, unless it has its own
  BlockShape shape;
  int block = 0;  // rows in a pass. The last shape.slots of them predict.
  Token mask = 0;

  std::vector<int> target_layers;
  Linear context;  // of their states, side by side
  const float* context_gain = nullptr;
  float* embedding_scale = nullptr;  // these two are optional
  const float* head_gain = nullptr;  // in place of the final norm's, for the head alone

  int convolution_taps = 0;  // 0 without convolutions
  int convolution_group = 0;
  std::vector<std::array<Convolution, 2>> convolutions;  // for each layer's two sublayers

  std::vector<Token> target_ids;
  std::unique_ptr<const ReadOutWeights> read_out;
};

// Throws, naming both values, if the drafter does not fit the target.
std::shared_ptr<BlockModel> load_block_model(const NativeFile& file,
                                             std::shared_ptr<const Model> target, Backend& backend,
                                             const std::function<void()>& poll = {});

}  // namespace kapitsa
