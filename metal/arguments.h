// What the host tells each kernel. Both sides compile this file, so it is C++14 and plain data.
//
// A kernel takes one of these structs by setBytes, and reaches all memory through the GPU addresses
// in it. That is what lets it follow a table of KV blocks, each of which is a buffer of its own.
#pragma once

#include "kapitsa/tree.h"

namespace kapitsa {
namespace shader {

#ifdef __METAL_VERSION__
template <typename T>
using Pointer = device T*;
using Half = half;
#else
// A type of its own, so that an address on the host cannot be passed by mistake.
template <typename T>
struct Pointer {
  uint64_t address;
};
using Half = uint16_t;
#endif

KF_CONSTANT int kLanes = 32;
KF_CONSTANT int kSimdgroups = 4;  // in a threadgroup, for all kernels but attention
KF_CONSTANT int kThreads = kSimdgroups * kLanes;
KF_CONSTANT int kMostSimdgroups = 8;
KF_CONSTANT int kTile = 8;  // the side of a simdgroup matrix

struct RowsView {
  Pointer<float> data;
  int count;
  int width;
};

// Weights, in the canonical layout of base/dtype.h.

enum Storage : int {
  kFloats,
  kHalves,
  kBfloats,
  kTwoBits,
  kFourBits,
  kSixBits,
  kEightBits,
  kLevels
};
enum Scales : int {
  kUnscaled,
  kSymmetric,
  kAffine,
  kTwoLevel,
  kTwoLevelHalves,
  kHalfFloors,
  kTable,
  kTableSteps,
  kTableExponent,
  kTableHalves
};

struct Weights {
  Pointer<const uint8_t> values;
  Pointer<const uint8_t> records;
  int value_stride;  // bytes in a row
  int record_stride;
  int part_rows;
  int columns;
  int storage;
  int scales;
  int record_storage;
  int record_size;
  int span_shift;    // a record serves 2^span_shift groups
  int thin_rows;     // a tile of up to this many rows takes the scalar form of the product
  float levels[16];  // what the codes of a type with a table stand for
};

struct EmbedArguments {
  Weights table;
  Pointer<const Token> tokens;
  RowsView out;
};

KF_CONSTANT int kPanel = 4 * kTile;  // a threadgroup's outputs
KF_CONSTANT int kMostProducts = 4;
KF_CONSTANT int kMostThinRows = 3;

struct Product {
  Weights weights;
  Pointer<const float> bias;
  RowsView out;
  int accumulate;
  int first_panel;
};

// As Activation in backend/views.h.
struct Glu {
  float slope;
  float cubic;
  float limit;
  float shift;
};

// A use is one row's choice of one expert. The uses are sorted by expert, and cut into tiles.
struct ExpertTile {
  int expert;
  int first;  // place in the sorted order
  int rows;
};

struct ProductArguments {
  Product products[kMostProducts];
  RowsView in;
  Pointer<const int> order;  // of the uses. These three are null for a dense product.
  Pointer<const ExpertTile> tiles;
  Pointer<const int> tile_count;
  int uses_per_input;
  int count;
  int grid_width;
  int gated;  // the two products are a gate and its partner, and only their activation is kept
  Glu activation;
  // With a gain, `in` has room for a copy for each threadgroup, which it norms from these rows.
  RowsView unnormed;
  Pointer<const float> gain;
  float epsilon;
};

// Row by row.

struct Use {
  int expert;
  float weight;
  int place;      // in the sorted order
  int tile_rows;  // 0 unless it is the first of a tile
};

enum RowOperation : int { kNorm, kScale, kAddScaled, kAddGated, kAddExperts, kRotate, kRotateBack };

struct RowStep {
  RowsView in;  // for experts, a row for each use
  RowsView out;
  Pointer<const float> factors;  // a gain or a factor for each column, or a gate for each row
  Pointer<const Use> uses;
  float number;  // an epsilon, a factor or the length of a rotation's block
  int operation;
};

KF_CONSTANT int kMostRowSteps = 8;

struct RowArguments {
  RowStep steps[kMostRowSteps];
  int count;
};

struct GateArguments {
  RowsView values;
  RowsView gate;
};

// The result replaces `gate`.
struct GluArguments {
  RowsView gate;
  RowsView up;
  Glu activation;
};

struct CapArguments {
  RowsView values;
  float cap;
};

enum Combination : int { kCopy, kAdd, kMultiply };

struct CombineArguments {
  RowsView from;
  RowsView to;
  Pointer<const int> rows;
  int column;
  int how;
};

// Attention. A block is [layer][head][slot][key, value], each padded to a multiple of kLanes.

KF_CONSTANT int kBlockSlots = 64;
KF_CONSTANT int kSplitPositions = 256;
KF_CONSTANT int kStep = 2 * kTile;  // positions
KF_CONSTANT int kSplitSteps = kSplitPositions / kStep;
KF_CONSTANT int kSliceValues = 128;   // of a head, whose sums one simdgroup holds
KF_CONSTANT int kWidestStaged = 256;  // a wider head gets a threadgroup for each tile of queries
KF_CONSTANT int kMostPieces = 16;
KF_CONSTANT int kCopyingSplits = 2;  // the most that a short segment's positions lie in
KF_CONSTANT int kPartialExtras = 2;  // the highest score and the total follow a split's sums

struct KvBlock {
  Pointer<Half> halves;
};

// Consecutive rows of one segment.
struct Piece {
  Pointer<const KvBlock> blocks;
  Pointer<const KfTree> tree;  // null for a chain
  Pointer<const int> chosen;   // in sparse attention, where each of its slots really lies
  int history;
  int slots;  // in use once the whole segment is stored
  int first;  // within the segment's tree or chain
  int count;
  int input_row;
  int first_visible;  // to any of the segment's rows
  int first_split;
  int splits;
  int first_partial;
};

struct Rotation {
  Pointer<const float> gain;
  RowsView turns;
  float epsilon;
};

struct AttentionArguments {
  Piece pieces[kMostPieces];
  Rotation key_rotation;
  RowsView keys;  // to store. Attention does that itself for short pieces that are whole segments.
  RowsView values;
  Pointer<Half> copies;  // then, the new slots of each threadgroup that reads them
  int copied_rows;
  int grid_width;
  Rotation rotation;
  RowsView queries;
  RowsView gate;  // may be null
  RowsView out;
  Pointer<float> partials;
  Pointer<const float> sinks;
  int layer;
  int kv_heads;
  int heads;
  int size;
  int padded_size;
  int slot_halves;
  int in_bytes;  // whether keys and values have 8 bits
  int window;
  int bidirectional;
  float score_scale;
  int simdgroups;
  int partials_per_split;  // 1, or kSplitSteps if each step has a simdgroup of its own
};

// Sparse attention's indexer. Its block is [layer][slot][padded_size floats].
struct IndexArguments {
  Piece pieces[kMostPieces];
  Rotation rotation;
  RowsView keys;
  RowsView queries;
  RowsView turned;      // scratch: the groups' mean keys, or each piece's queries
  RowsView scores;      // of each piece's groups
  Pointer<int> chosen;  // each piece has room for the slots of one group more than it may choose
  int layer;
  int padded_size;
  int group_size;
  int groups;
};

// The slot in the block's first layer and head.
struct Move {
  Pointer<const Half> from;
  Pointer<Half> to;
};

struct CompactArguments {
  Move moves[kMaxTreeRows];
  int count;
  int slot_halves;
};

// The delta rule. A layer's state is [head][value][padded key], and then [tap][channel].

KF_CONSTANT int kSavedStates = 6;  // log2(kMaxTreeRows): see plan_tree in the host
KF_CONSTANT int kNone = -1;

struct DeltaStep {
  int segment;
  int row;      // of the inputs, or of the stash
  int stashed;  // such a step has no output
  int parent;   // the step before it in time, or kNone
  int restore;  // the saved state that it starts from, or kNone to go on from the last step
  int save;
};

struct DeltaSegment {
  Pointer<float> state;
  Pointer<float> history;  // the inputs that the convolution still needs
  Pointer<float> stash;
  int first_step;
  int committed_end;  // the steps before this one change the state for good
  int end;
  int input_row;
  int first_stashed;
  int stashed_rows;
};

struct DeltaArguments {
  Pointer<const DeltaStep> steps;
  Pointer<const DeltaSegment> segments;
  Pointer<const float> convolution;
  Pointer<const float> log_decay;
  Pointer<const float> time_bias;
  Pointer<const float> gain;
  RowsView mixed;
  RowsView gate;
  RowsView time;
  RowsView strength;
  RowsView out;
  RowsView prepared;  // for each step: padded queries, padded keys, values, decays, betas
  float epsilon;
  int key_heads;
  int value_heads;
  int key_size;
  int padded_key_size;
  int value_size;
  int channels;
  int taps;
  int tiled_heads;
  int sigmoid_gate;
  int segment_count;
};

// The short convolution, for one segment.

KF_CONSTANT int kMostConvolutionTaps = 8;

struct ShortConvolutionArguments {
  RowsView in;
  RowsView out;
  Pointer<const float> weights;
  Pointer<const float> bias;
  Pointer<float> history;
  Pointer<float> stash;
  Pointer<const int> pending;
  Pointer<const int> parents;  // none for a chain
  int pending_count;
  int first_row;
  int channels;
  int taps;
};

// Residual streams and the n-gram layer.

KF_CONSTANT float kLeastAgreement = 1e-6f;

struct StreamNormArguments {
  RowsView state;
  RowsView out;
  Pointer<const float> gain;
  int hidden;
  float epsilon;
};

struct StreamArguments {
  RowsView wide;   // all streams
  RowsView gates;  // or shares, or queries
  RowsView narrow;
};

struct RowCopy {
  Pointer<const float> from;
  Pointer<float> to;
};

struct CopyArguments {
  Pointer<const RowCopy> copies;
  int width;
};

struct TapInput {
  Pointer<const float> values;
};

struct TapArguments {
  Pointer<const float> weights;
  Pointer<const TapInput> inputs;
  RowsView taken;
  RowsView state;
  int taps;
};

// Experts.

struct ExpertArguments {
  RowsView scores;
  Pointer<Use> uses;
  Pointer<int> order;
  Pointer<ExpertTile> tiles;
  Pointer<int> tile_count;
  Pointer<const float> scales;
  Pointer<const float> choice_bias;
  Pointer<float> ranked;  // with that bias: scratch like the scores
  int used;
  int renormalize;
};

// Ranking and sampling. A simdgroup takes a slice of a row, and a second kernel joins the slices.

KF_CONSTANT int kMostSlices = 256;

struct Candidate {
  float value;
  Token token;
};

struct SliceTotal {
  float highest;
  float total;
};

struct RankingView {
  Pointer<Token> tokens;
  Pointer<float> logits;
  Pointer<float> log_totals;
  int count;
  int stride;  // between rows, in elements
  int total_stride;
};

struct RankArguments {
  RowsView logits;
  RankingView out;
  Pointer<Candidate> candidates;
  Pointer<SliceTotal> totals;
  int choices;
  int summed;  // the columns that count in the softmax
  int slices;
  int slice_size;
};

KF_CONSTANT int kPenaltySlice = 1024;  // tokens

// As Penalties::Used in backend/backend.h.
struct UsedToken {
  Token token;
  int times;
};

struct PenaltiesView {
  Pointer<const UsedToken> used;
  int count;
  float repetition;
  float presence;
  float frequency;
};

struct PenaltyArguments {
  RowsView logits;
  RowsView out;
  Pointer<const KfTree> tree;
  PenaltiesView penalties;
};

struct GuessArguments {
  RankingView top;  // of one row
  PenaltiesView penalties;
  Pointer<Token> out;
  uint64_t seed;
  float temperature;
  int position;
  int top_k;
  float top_p;
  float min_p;
  float filtered_out;  // comes off the logit of a token that a filter refuses
};

struct AcceptArguments {
  RowsView logits;
  RankingView top;
  Pointer<const KfTree> tree;
  Pointer<Candidate> candidates;
  Pointer<KfPath> path;
  uint64_t seed;
  float temperature;
  int position;
  int choices;
  int slices;  // 0 to take the best token
  int slice_size;
  float top_p;  // these two apply among all of `top`
  float min_p;
};

// Trained drafters.

struct ConvolveArguments {
  RowsView in;
  RowsView out;
  RowsView dynamic;
  Pointer<const float> base;
  int first;
  int taps;
  int group;
  int accumulate;
};

struct DenseAttentionArguments {
  RowsView in;
  RowsView out;
  RowsView scores;  // a row for each head and query
  Pointer<const float> bias;
  int heads;
};

KF_CONSTANT int kFeatures = 5;

struct DescribeArguments {
  RankingView ranking;
  RowsView out;
  Pointer<const float> gain;
  Pointer<const float> bias;
  float epsilon;
};

}  // namespace shader
}  // namespace kapitsa
