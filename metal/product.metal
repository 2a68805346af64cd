// Matrix products for every row count and weight type, dense or by expert.
//
// A threadgroup makes a panel of 32 outputs, for up to 4 tiles of 8 rows. Each weight is read and
// unpacked once, straight into a simdgroup matrix, and the loop over columns has no barrier. A tile
// costs the same however few rows it has, so a thin one goes through scalar code with the same
// sums.
//
// The order of a sum: columns come in chunks of 128, and simdgroup s takes chunks s, s + 4 and so
// on, as chunks.h says. Then the four simdgroups' sums are added in order. No row count enters into
// that. The host checks that a matrix product is a chain of FMAs.
#include "metal/chunks.h"
#include "metal/glu.h"
#include "metal/norm.h"
#include "metal/thin.h"

template <int Run, typename AnyShare>
INLINE void add_chunks(const thread Outputs& outputs, int kind, int simd, int lane,
                       thread AnyShare& share) {
  const int columns = outputs.columns;
  int chunk = simd;
  for (; chunk < columns / kChunk; chunk += kSimdgroups) {
    add_chunk<Run, true>(outputs, kind, chunk, lane, share);
  }
  if (chunk * kChunk < columns) add_chunk<Run, false>(outputs, kind, chunk, lane, share);
}

// What a threadgroup makes. Half of a gated one's panel is a gate's, and half its partner's.
struct Task {
  int product;
  int first_output;
  int expert;
  int first;  // row, or place among the sorted uses
  int rows;
  int first_input;  // where its own copy of the input starts, if it has one
  threadgroup const float2* levels;
};

inline int output_row(constant ProductArguments& args, int place) {
  return args.order != nullptr ? args.order[place] : place;
}

// Places past the end repeat the last row or output, so that no load needs a branch.
inline device const float* input_row(constant ProductArguments& args, const thread Task& task,
                                     int row) {
  const int place = task.first + min(row, task.rows - 1);
  return row_of(args.in, task.first_input + output_row(args, place) / args.uses_per_input);
}

INLINE void find_part(constant ProductArguments& args, const thread Task& task, int part, int lane,
                      thread WeightRow& row) {
  const int parts = args.gated != 0 ? kParts / 2 : int(kParts);
  constant Product& product = args.products[task.product + part / parts];
  const int output =
      min(task.first_output + part % parts * kTile + tile_row(lane), product.out.width - 1);
  find_row(product.weights, task.expert * product.weights.part_rows + output, task.levels, row);
}

INLINE void find_outputs(constant ProductArguments& args, const thread Task& task, int first_part,
                         int lane, thread Outputs& outputs) {
  UNROLL for (int at = 0; at < kParts; ++at) {
    find_part(args, task, (first_part + at) % kParts, lane, outputs.parts[at]);
  }
  find_part(args, task, own_part(lane), lane, outputs.own);
  outputs.columns = args.in.width;
}

inline float whole_sum(constant Product& product, int expert, int output,
                       threadgroup const float* sums, int stride) {
  float sum = sums[0];
  for (int other = 1; other < kSimdgroups; ++other) sum += sums[other * stride];
  if (product.bias != nullptr) sum += product.bias[expert * product.weights.part_rows + output];
  return sum;
}

// Called by the whole threadgroup, with one tile's sums in `sums` as [simdgroup][row][output].
inline void write_tile(constant ProductArguments& args, const thread Task& task, int tile,
                       int first, threadgroup const float* sums) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the sums are complete
  constant Product& product = args.products[task.product];
  const int width = args.gated != 0 ? kPanel / 2 : int(kPanel);
  const int stride = kTile * kPanel;
  for (int at = first; at < min(task.rows - tile * kTile, int(kTile)) * kPanel; at += kThreads) {
    const int output = task.first_output + at % kPanel;
    if (output >= product.out.width || at % kPanel >= width) continue;
    float sum = whole_sum(product, task.expert, output, sums + at, stride);
    if (args.gated != 0) {
      sum = activated(args.activation, sum,
                      whole_sum(args.products[1], task.expert, output, sums + at + width, stride));
    }
    const int row = output_row(args, task.first + tile * kTile + at / kPanel);
    device float* out = row_of(product.out, row) + output;
    *out = product.accumulate != 0 ? *out + sum : sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // another tile's may replace them
}

template <int Run, int Tiles>
INLINE void multiply_wide(constant ProductArguments& args, const thread Task& task, int kind,
                          int simd, int lane, threadgroup float* sums) {
  Outputs outputs = {};
  find_outputs(args, task, 0, lane, outputs);
  Share<Tiles> share;
  UNROLL for (int at = 0; at < 2; ++at) {
    share.inputs[at] = input_row(args, task, tile_column(lane) + at);
    share.rows_after[at] = max(task.rows - 1 - tile_column(lane) - at, 0);
  }
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int part = 0; part < kParts; ++part) share.sums[tile][part] = float2(0.0f);
  }
  add_chunks<Run>(outputs, kind, simd, lane, share);
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      const int at = (simd * kTile + tile_column(lane)) * kPanel + part * kTile + tile_row(lane);
      sums[at] = share.sums[tile][part].x;
      sums[at + kPanel] = share.sums[tile][part].y;
    }
    write_tile(args, task, tile, simd * kLanes + lane, sums);
  }
}

template <int Run>
INLINE void multiply_thin(constant ProductArguments& args, const thread Task& task, int kind,
                          int simd, int lane, threadgroup float* sums) {
  Outputs outputs = {};
  find_outputs(args, task, first_thin_part<Run>(lane), lane, outputs);
  ThinShare share;
  share.rows = task.rows;
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    share.inputs[row] = input_row(args, task, row);
    share.sums[row] = 0.0f;
  }
  add_chunks<Run>(outputs, kind, simd, lane, share);
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    sums[(simd * kTile + row) * kPanel + own_part(lane) * kTile + tile_row(lane)] = share.sums[row];
  }
  write_tile(args, task, 0, simd * kLanes + lane, sums);
}

constant constexpr int kSumPairs = kSimdgroups * kTile * kPanel / 2;

// The grid is tiles of rows (x) and panels (y). Only the GPU knows how many tiles the experts have,
// so there a threadgroup may take several. `memory` holds the sums, and then any levels.
template <int Run, int Tiles>
INLINE void multiply(constant ProductArguments& args, int kind, uint3 group, int simd, int lane,
                     threadgroup float2* memory) {
  threadgroup float* sums = reinterpret_cast<threadgroup float*>(memory);
  const int most_rows = Tiles * kTile;
  const bool by_expert = Tiles == 1 && args.order != nullptr;
  const bool norms = Tiles == 1 && args.gain != nullptr;
  Task task;
  task.product = args.gated != 0 ? 0 : args.count - 1;
  while (args.products[task.product].first_panel > int(group.y)) --task.product;
  constant Product& product = args.products[task.product];
  task.first_output =
      (int(group.y) - product.first_panel) * (args.gated != 0 ? kPanel / 2 : int(kPanel));
  task.first_input = norms ? int(group.y) * args.in.count : 0;
  task.levels = memory + kSumPairs;
  if (storage_of(kind) == kLevels) {
    list_levels(product.weights, simd * kLanes + lane, memory + kSumPairs);
  }
  if (norms) {
    norm_rows(args.unnormed.data, args.gain, args.epsilon, args.in.count, args.in.width,
              row_of(args.in, task.first_input), simd, lane, sums);
    threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
  }

  const int tiles = by_expert ? *args.tile_count : args.grid_width;
  for (int tile = group.x; tile < tiles; tile += args.grid_width) {
    task.expert = by_expert ? args.tiles[tile].expert : 0;
    task.first = by_expert ? args.tiles[tile].first : tile * most_rows;
    task.rows = by_expert ? args.tiles[tile].rows : min(most_rows, args.in.count - task.first);
    if (Tiles == 1 && task.rows <= product.weights.thin_rows) {
      multiply_thin<Run>(args, task, kind, simd, lane, sums);
    } else {
      multiply_wide<Run, Tiles>(args, task, kind, simd, lane, sums);
    }
  }
}

#define PRODUCT(type, kind, run, rows)                                                          \
  KERNEL(product_##type##_##rows, ProductArguments) {                                           \
    threadgroup float2 memory[kSumPairs + (storage_of(kind) == kLevels ? 1 : 0) * kLevelPairs]; \
    multiply<run, rows / kTile>(args, kind, group, simd, lane, memory);                         \
  }
#define PRODUCTS(type, storage, scales, floats, run)       \
  PRODUCT(type, kind_of(storage, scales, floats), run, 8)  \
  PRODUCT(type, kind_of(storage, scales, floats), run, 16) \
  PRODUCT(type, kind_of(storage, scales, floats), run, 32)

// The host compiles one of these lines at a time, which it defines as ONLY.
#ifdef ONLY
ONLY
#else
PRODUCTS(f32, kFloats, kUnscaled, kHalves, 32)
PRODUCTS(f16, kHalves, kUnscaled, kHalves, 32)
PRODUCTS(bf16, kBfloats, kUnscaled, kHalves, 32)
PRODUCTS(q4, kFourBits, kSymmetric, kHalves, 32)
PRODUCTS(q6, kSixBits, kSymmetric, kHalves, 32)
PRODUCTS(q8, kEightBits, kSymmetric, kHalves, 32)
PRODUCTS(q2g64, kTwoBits, kSymmetric, kHalves, 64)  // and q2g128
PRODUCTS(q4g64, kFourBits, kSymmetric, kHalves, 64)
PRODUCTS(q6g64, kSixBits, kSymmetric, kHalves, 64)
PRODUCTS(k2, kTwoBits, kHalfFloors, kHalves, 16)
PRODUCTS(k4, kFourBits, kTwoLevel, kHalves, 32)
PRODUCTS(k6, kSixBits, kTwoLevel, kHalves, 32)
PRODUCTS(k4h, kFourBits, kTwoLevelHalves, kHalves, 16)
PRODUCTS(k6h, kSixBits, kTwoLevelHalves, kHalves, 16)
PRODUCTS(k4hf, kFourBits, kHalfFloors, kHalves, 16)
PRODUCTS(iq4, kLevels, kTable, kHalves, 32)
PRODUCTS(iq4xs, kLevels, kTableSteps, kHalves, 32)  // and iq3s and iq3xxs
PRODUCTS(iq2, kLevels, kTableHalves, kHalves, 16)
PRODUCTS(mxfp4, kLevels, kTableExponent, kHalves, 32)
PRODUCTS(a2g32f32, kTwoBits, kAffine, kFloats, 32)
PRODUCTS(a2g32f16, kTwoBits, kAffine, kHalves, 32)
PRODUCTS(a2g32bf16, kTwoBits, kAffine, kBfloats, 32)
PRODUCTS(a4g32f32, kFourBits, kAffine, kFloats, 32)
PRODUCTS(a4g32f16, kFourBits, kAffine, kHalves, 32)
PRODUCTS(a4g32bf16, kFourBits, kAffine, kBfloats, 32)
PRODUCTS(a6g32f32, kSixBits, kAffine, kFloats, 32)
PRODUCTS(a6g32f16, kSixBits, kAffine, kHalves, 32)
PRODUCTS(a6g32bf16, kSixBits, kAffine, kBfloats, 32)
PRODUCTS(a8g32f32, kEightBits, kAffine, kFloats, 32)
PRODUCTS(a8g32f16, kEightBits, kAffine, kHalves, 32)
PRODUCTS(a8g32bf16, kEightBits, kAffine, kBfloats, 32)
// These also take spans of 128.
PRODUCTS(a2g64f32, kTwoBits, kAffine, kFloats, 64)
PRODUCTS(a2g64f16, kTwoBits, kAffine, kHalves, 64)
PRODUCTS(a2g64bf16, kTwoBits, kAffine, kBfloats, 64)
PRODUCTS(a4g64f32, kFourBits, kAffine, kFloats, 64)
PRODUCTS(a4g64f16, kFourBits, kAffine, kHalves, 64)
PRODUCTS(a4g64bf16, kFourBits, kAffine, kBfloats, 64)
PRODUCTS(a6g64f32, kSixBits, kAffine, kFloats, 64)
PRODUCTS(a6g64f16, kSixBits, kAffine, kHalves, 64)
PRODUCTS(a6g64bf16, kSixBits, kAffine, kBfloats, 64)
PRODUCTS(a8g64f32, kEightBits, kAffine, kFloats, 64)
PRODUCTS(a8g64f16, kEightBits, kAffine, kHalves, 64)
PRODUCTS(a8g64bf16, kEightBits, kAffine, kBfloats, 64)
#endif
