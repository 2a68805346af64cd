// What the CPU backend asks of an instruction set.
//
// The files in kernels/ are compiled once for each, over the wrappers in simd/, and each copy has
// its own namespace. They call no inline function from outside it, the standard library's included:
// the linker keeps one copy of such a function, and might keep the one that needs AVX-512.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/views.h"
#include "base/dtype.h"

namespace kapitsa::cpu {

// Every instruction set works on vectors of 16 floats, in as many registers as that takes. Each
// lane of a product is one output, so no sum crosses lanes and none depends on the row count.
inline constexpr int kLanes = 16;

// Weights are packed in panels of 32 outputs, in the order in which they are read.
//
//   floats      for each column, the 32 outputs' weights
//   quantised   for each span: its records, field by field for the 32 outputs; then for each of
//               its groups, the codes of the first 16 outputs and those of the other 16
//
// The codes of 16 outputs come in eight parts. Part p holds four columns of each output, starting
// at column 4 * (p / 2) + 16 * (p % 2). At 8 bits a part is 64 bytes. At 4 bits two parts share 64,
// and at 2 bits four do, the first in the lowest bits. 6 bits are the low four and then the top
// two.
inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kParts = 8;

// Quantised activations lie in bands of up to 8 rows: band by band, group by group, row by row.
inline constexpr int kBandRows = 8;

// Weights whose scales span several groups were rotated in long blocks, so this many values of
// their input lose next to nothing by sharing a scale. It is then applied that much less often.
inline constexpr int kLongInputSpan = kLongestRotation;

// Where groups share the weights' scale, the first holds their whole sum and the pair offsets.
// The first group of a long input span holds its scale.
struct ActivationGroup {
  int8_t codes[kGroup];
  float scale;
  float total;              // the sum of the values that the codes stand for
  int32_t negated_sums[3];  // of the first 16 codes, the last 16, and all: to centre the weights
  // For two groups and 16-bit sums: -8 times the sum of the codes at 0 and 1 modulo 4, and of the
  // rest.
  int16_t pair_offsets[2];
};

// One row of an input, to be rounded to 8 bits.
struct InputRow {
  const float* values;
  int width;
  Rotation rotation;
  int span;  // of the weights' scales: one group or two
  ActivationGroup* out;
  int stride;  // from one group to the next
};

// One panel times all input rows.
struct PanelProduct {
  const std::byte* panel = nullptr;
  ptrdiff_t panel_bytes = 0;
  DType type = {};
  Format format = {};
  Rows in = {};
  const ActivationGroup* quantized = nullptr;  // the same input, if the weights are quantised
  int input_span = 0;                          // that it was rounded for, as in InputRow
  int outputs = 0;                             // at most kPanel
  const float* bias = nullptr;
  float* out = nullptr;
  int out_stride = 0;
  bool accumulate = false;
  // If there is one, the result is the gate of a GLU with `up`, which is [row][kPanel].
  const Activation* activation = nullptr;
  const float* up = nullptr;
};

// A KV block has each layer's heads one after another, padded to whole vectors.
//
// In halves, a head is the keys, as tiles of [head value][16 positions], and then the values, as
// [position][head value].
//
// In bytes, it is the keys, as [head value / 4][position][4]; a float for each key's scale; a float
// for the log2 of each value's scale; and the values, as [position / 4][head value][4].
struct KvHead {
  std::byte* const* blocks;
  size_t offset;  // bytes into each block
  int size;
  int padded_size;
};

inline constexpr int kMaxQueries = 24;

// Queries of one sequence that share a KV head. They read its history together.
struct AttentionTask {
  KvHead head;
  int history;
  const KfTree* tree;  // none for a chain
  int window;          // as in Visibility
  int visible_slots;   // 0 unless it is bidirectional
  float scale;         // of the scores
  int count;
  int row[kMaxQueries];  // each query's row in the tree or chain, ascending
  float* out[kMaxQueries];
  const float* sink[kMaxQueries];  // null without sinks
  const float* queries;            // [count][padded_size]
  float* sums;                     // scratch of the same shape
  float* scores;                   // scratch, [count][score_stride]
  int score_stride;                // at least the slots in use, rounded up to whole blocks
};

// With 8 bits, the history is split at multiples of so many blocks. A query's result for some
// splits is a part: a padded head of sums, and then a vector that starts with the highest score and
// the total weight.
inline constexpr int kSplitBlocks = 8;
inline constexpr int kMaxQ8Queries = 64;

struct Q8Query {
  int row;    // in the tree or chain
  int first;  // the positions that it sees
  int end;
};

struct alignas(64) Q8Scratch {
  float scores[kMaxQ8Queries][2 * kBlockTokens];  // a tree may reach into a second block
  float levels[kMaxQ8Queries][kLanes];            // one for each block of a split
  float totals[kSplitBlocks][kMaxQ8Queries][kLanes];
  int8_t weights[kSplitBlocks + 1][kMaxQ8Queries][kBlockTokens];  // the last is for that block
  float query_scale[kMaxQ8Queries];
  int32_t query_start[kMaxQ8Queries];
  Q8Query queries[kMaxQ8Queries];
};

// As AttentionTask, for 8 bits.
struct Q8Task {
  KvHead head;
  int history;
  const KfTree* tree;
  int slots;  // no query reads a later one
  int first;  // the positions that any query sees
  int end;
  int count;
  const Q8Query* queries;
  int8_t* codes;  // [count][padded_size], from round_query
  Q8Scratch* work;
};

// The slot of a delta step that is the sequence's own state. Others are scratch.
inline constexpr int kCommitted = -1;
inline constexpr int kMostStrips = 2;  // that go through the steps together

// One token's turn in a delta layer. The pointers are to rows of all heads.
struct DeltaStep {
  const float* taps[kMostTaps];  // the convolution's inputs, oldest first
  const float* time;
  const float* strength;
  const float* gate;  // these two are null for a row that is only replayed
  float* out;
  int from;  // the slot of its parent's state
  int to;
};

// One value head, through steps that come after their parents. Sizes are padded to whole vectors.
struct DeltaTask {
  DeltaShape shape = {};
  DeltaWeights weights = {};
  int channels = 0;
  int padded_key_size = 0;
  int padded_value_size = 0;
  int head = 0;
  int key_head = 0;
  const DeltaStep* steps = nullptr;
  int count = 0;
  float* state = nullptr;        // [strip][key value][16 columns]
  float* strips = nullptr;       // scratch, kMostStrips for each slot
  float* step_values = nullptr;  // scratch: for each step, two keys, a value and a vector more
};

// Weights are rounded in strips of this many outputs, and groups of this many columns.
inline constexpr int kStrip = 4 * kLanes;
inline constexpr int kRoundedGroup = 2 * kGroup;

// One strip, over some whole groups of columns. Arrays are [column][output].
struct RoundingTask {
  int bits;
  int columns;
  // [column][earlier column]: how much of the earlier one's error is added to the weight before it
  // is rounded. Null for none.
  const float* feedback;
  const float* costs;  // with feedback: for each column, of the square of its rounding's error
  float* weights;      // replaced by their errors
  uint8_t* codes;
  float* scales;  // [group][output]; each is a half exactly
};

// sums[i][j] += the sum over t of values[t][i] * values[t][j], for j >= i at least.
struct GramTask {
  int count;
  int size;             // whole strips
  const float* values;  // [count][size + kLanes]
  float* transposed;    // scratch, [size][count]
  float* sums;          // [size][size]
};

struct Kernels {
  void (*quantize_row)(const InputRow& row);
  void (*rotate)(const float* in, int width, const Rotation& rotation, float* out);
  void (*rotate_back)(float* weights, int width, const Rotation& rotation);
  void (*quantized_product)(const PanelProduct& product);
  void (*float_product)(const PanelProduct& product);
  void (*rms_norm)(const float* in, const float* gain, float epsilon, int width, float* out);
  void (*glu)(const Activation& activation, float* gate, const float* up, int width);
  void (*soft_cap)(float* values, float cap, int width);
  void (*sigmoid_gate)(float* values, const float* gate, int width);
  void (*add_scaled)(const float* in, float factor, int width, float* out);
  void (*rotate_head)(const float* in, int size, const Rotary& rotary, int row, float* out);
  void (*store_kv)(const KvHead& head, int slot, const float* key, const float* value);
  void (*attend)(const AttentionTask& task);
  // These two overwrite their floats, which must have room for a padded head, as `codes` must.
  void (*store_kv_q8)(const KvHead& head, int slot, float* key, float* value, int8_t* codes);
  void (*round_query)(const Q8Task& task, int query, float* values, float scale);
  void (*attend_split)(const Q8Task& task, int split, float* parts);  // one for each query
  void (*fold_part)(const float* later, int padded_size, float* part);
  void (*finish_part)(const KvHead& head, float* part, const float* sink, float* out);
  void (*delta_head)(const DeltaTask& task);
  void (*rank)(const float* logits, int width, int choices, const Ranking& out);  // of one row
  float (*dot)(const float* a, const float* b, int width);
  void (*add_gram)(const GramTask& task);
  void (*round_strip)(const RoundingTask& task);
};

}  // namespace kapitsa::cpu
