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

// What happens to an input before a product: each value is multiplied by its factor, and then each
// block goes through a Hadamard transform that is not normalised. The block is a power of two from
// kShortestRotation to kLongestRotation, and divides the width.
struct Rotation {
  const float* factors;  // null for no rotation
  int block;
};

inline constexpr int kShortestRotation = 64;
inline constexpr int kLongestRotation = 1024;

// The cache grows in blocks of this many positions, each holding all layers of one shape.
inline constexpr int kBlockTokens = 64;

// How keys and values are kept: as halves, or as bytes with a scale for each head and position.
// An indexer's cache has no values, and keeps its keys as floats.
enum class KvType : uint8_t { kF16, kQ8, kFloatKeys };

struct KvShape {
  int layers = 0;
  int heads = 0;
  int head_size = 0;
  KvType type = KvType::kF16;
};

// A gated activation: (u + shift) * g * sigmoid(g * (slope + cubic * g * g)). With a limit, the
// gate g is at most that, and u is within it. The defaults are SwiGLU, and a cubic term gives the
// tanh form of GELU.
struct Activation {
  float slope = 1;
  float cubic = 0;
  float limit = 0;
  float shift = 0;
};

// What happens to each query or key head before attention: an RMS norm if there is a gain, and
// then RoPE, which turns values i and i + turns.width / 2 as a pair and leaves any others alone.
struct Rotary {
  const float* gain;
  float epsilon;
  Rows turns;  // for each row of the pass, the cosines and then the sines
};

inline constexpr float kSigmoidEpsilon = 1e-6F;  // see Experts::choice_bias

inline constexpr int kMostTaps = 8;

// A gated delta net layer. Each value head has a state of [key_size, value_size]. GGUF files have
// tiled heads, and that order is kept because undoing it would split the quantised blocks of the
// output projection.
struct DeltaShape {
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  int taps;          // of the convolution over time
  bool tiled_heads;  // value head j uses key head j % key_heads, and not j / (their ratio)
};

struct DeltaWeights {
  const float* convolution = nullptr;  // [taps][channels], oldest first
  const float* log_decay = nullptr;    // for each value head, per unit of time; negative
  const float* time_bias = nullptr;
  const float* gain = nullptr;  // of the RMS norm of each head's output
  float epsilon = 0;
  bool sigmoid_gate = false;  // of the output, in place of SiLU
};

inline constexpr int kTopChoices = 8;

// The highest logits of a row, best first, with ties going to the lowest token. Places beyond the
// vocabulary hold kNoToken.
struct TopChoices {
  Token token[kTopChoices];
  float logit[kTopChoices];
  float log_total;  // the log of the softmax's denominator; not a number if any logit is not finite
};

inline constexpr int kMostRanks = 64;
inline constexpr int kRankFeatures = 5;
inline constexpr float kRankEpsilon = 1e-5F;

// The `count` highest logits of each row, as in TopChoices, one row after another.
struct Ranking {
  Token* tokens;
  float* logits;
  float* log_totals;  // one for each row
  int count;
};

}  // namespace kapitsa
