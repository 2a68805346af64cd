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
//   quantised   for each group of 32 columns: 32 half scales, then the codes of the first 16
//               outputs, then those of the other 16
//
// The codes of 16 outputs come in eight parts. Part p holds four columns of each output, starting
// at column 4 * (p / 2) + 16 * (p % 2). A q8 part is 64 bytes; two q4 parts share 64, the even one
// in the low four bits.
inline constexpr int kPanel = 2 * kLanes;
inline constexpr int kParts = 8;
inline constexpr int kScaleBytes = 2 * kPanel;

// Quantised activations lie in bands of up to 16 rows: band by band, group by group, row by row.
inline constexpr int kBandRows = 16;

struct ActivationGroup {
  int8_t codes[kGroup];
  float scale;
  int32_t q4_offset;  // -8 times the sum of the codes: undoes the zero point of q4 weights
  int32_t q8_offset;  // -128 times it, for instructions that need q8 weights unsigned
};

// One panel times all input rows.
struct PanelProduct {
  const std::byte* panel;
  DType type;
  Rows in;
  const ActivationGroup* quantized;  // the same input, if the weights are quantised
  int outputs;                       // at most kPanel
  const float* bias;
  float* out;
  int out_stride;
  bool accumulate;
};

// In a KV block, each layer's head has its keys, as tiles of [head value][16 positions], and then
// its values, as [position][head value]. Heads are padded to whole vectors.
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
  int count;
  int row[kMaxQueries];  // each query's row in the tree or chain, ascending
  float* out[kMaxQueries];
  const float* queries;  // [count][padded_size]
  float* sums;           // scratch of the same shape
  float* scores;         // scratch, [count][score_stride]
  int score_stride;      // at least the slots in use, rounded up to whole blocks
};

struct Kernels {
  void (*quantize_row)(const float* in, int width, ActivationGroup* out, int stride);
  void (*quantized_product)(const PanelProduct& product);
  void (*float_product)(const PanelProduct& product);
  void (*rms_norm)(const float* in, const float* gain, float epsilon, int width, float* out);
  void (*swiglu)(float* gate, const float* up, int width);
  void (*rotate_head)(const float* in, int size, const Rotary& rotary, int row, float* out);
  void (*store_kv)(const KvHead& head, int slot, const float* key, const float* value);
  void (*attend)(const AttentionTask& task);
  void (*top_choices)(const float* logits, int width, TopChoices& out);
};

}  // namespace kapitsa::cpu
