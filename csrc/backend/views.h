// Arguments that backends share with their kernels. They have no member functions, because a
// function compiled for one instruction set must never be linked into code for another.
#pragma once

#include "kapitsa/tree.h"

namespace kapitsa {

// `count` rows of `width` floats, without gaps.
struct Rows {
  float* data;
  int count;
  int width;
};

// The cache grows in blocks of this many positions, each holding all layers.
inline constexpr int kBlockTokens = 64;

struct KvShape {
  int layers;
  int heads;
  int head_size;
};

// What happens to each query or key head before attention: an RMS norm if there is a gain, and
// then RoPE, which turns values i and i + turns.width / 2 as a pair and leaves any others alone.
struct Rotary {
  const float* gain;
  float epsilon;
  Rows turns;  // for each row of the pass, the cosines and then the sines
};

inline constexpr int kTopChoices = 8;

// The highest logits of a row, best first, with ties going to the lowest token. Places beyond the
// vocabulary hold kNoToken.
struct TopChoices {
  Token token[kTopChoices];
  float logit[kTopChoices];
  float log_total;  // the log of the softmax's denominator; not a number if any logit is not finite
};

}  // namespace kapitsa
