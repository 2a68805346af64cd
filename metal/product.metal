// Matrix products for every row count and weight type, dense or by expert.
//
// A threadgroup makes a panel of 16 or 32 outputs, for up to 4 tiles of 8 rows. Each weight is read
// and unpacked once, straight into a simdgroup matrix, and the loop over columns has no barrier. A
// tile costs the same however few rows it has, so a thin one goes through scalar code with the same
// sums.
//
// The order of a sum: columns come in chunks of 128, and simdgroup s takes chunks s, s + 4 and so
// on, as groups.h or spans.h says. Then the four simdgroups' sums are added in order. No row count
// enters into that. The host checks that a matrix product is a chain of FMAs.
#include "metal/glu.h"
#include "metal/groups.h"
#include "metal/norm.h"
#include "metal/spans.h"

template <int Kind, int Form, bool Whole, int Parts, typename AnyShare>
INLINE void add_chunk(const thread Outputs<Parts>& outputs, int chunk, int lane,
                      thread AnyShare& share) {
  if (Form >= kHalfSpans) {
    add_spans<Form, Whole>(outputs, chunk, lane, share);
  } else {
    add_groups<Kind, Form, Whole>(outputs, chunk, lane, share);
  }
}

template <int Kind, int Form, int Parts, typename AnyShare>
INLINE void add_chunks(const thread Outputs<Parts>& outputs, int simd, int lane,
                       thread AnyShare& share) {
  const int columns = outputs.columns;
  int chunk = simd;
  for (; chunk < columns / kChunk; chunk += kSimdgroups) {
    add_chunk<Kind, Form, true>(outputs, chunk, lane, share);
  }
  if (chunk * kChunk < columns) add_chunk<Kind, Form, false>(outputs, chunk, lane, share);
}

// What a threadgroup makes. Half of a gated one's panel is a gate's, and half its partner's.
struct Task {
  int product;
  int first_output;
  int expert;
  int first;  // row, or place among the sorted uses
  int rows;
  int first_input;  // where its own copy of the input starts, if it has one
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

template <int Parts>
INLINE void find_outputs(constant ProductArguments& args, const thread Task& task, int lane,
                         thread Outputs<Parts>& outputs) {
  const int own_parts = args.gated != 0 ? Parts / 2 : Parts;
  UNROLL for (int part = 0; part < Parts; ++part) {
    constant Product& product = args.products[task.product + part / own_parts];
    const int output = task.first_output + part % own_parts * kTile + tile_row(lane);
    find_row(product.weights,
             task.expert * product.weights.part_rows + min(output, product.out.width - 1),
             outputs.rows[part]);
  }
  outputs.columns = outputs.rows[0].weights->columns;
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
                       int panel, int first, threadgroup const float* sums) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the sums are complete
  constant Product& product = args.products[task.product];
  const int width = args.gated != 0 ? panel / 2 : panel;
  const int stride = kTile * panel;
  for (int at = first; at < min(task.rows - tile * kTile, int(kTile)) * panel; at += kThreads) {
    const int output = task.first_output + at % panel;
    if (output >= product.out.width || at % panel >= width) continue;
    float sum = whole_sum(product, task.expert, output, sums + at, stride);
    if (args.gated != 0) {
      sum = activated(args.activation, sum,
                      whole_sum(args.products[1], task.expert, output, sums + at + width, stride));
    }
    const int row = output_row(args, task.first + tile * kTile + at / panel);
    device float* out = row_of(product.out, row) + output;
    *out = product.accumulate != 0 ? *out + sum : sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // another tile's may replace them
}

template <int Kind, int Form, int Tiles, int Parts>
INLINE void multiply_wide(constant ProductArguments& args, const thread Task& task,
                          const thread Outputs<Parts>& outputs, int simd, int lane,
                          threadgroup float* sums) {
  Share<Tiles, Parts> share;
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int at = 0; at < 2; ++at) {
      share.inputs[tile][at] = input_row(args, task, tile * kTile + tile_column(lane) + at);
    }
    UNROLL for (int part = 0; part < Parts; ++part) share.sums[tile][part] = float2(0.0f);
  }
  add_chunks<Kind, Form>(outputs, simd, lane, share);
  const int panel = Parts * kTile;
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int part = 0; part < Parts; ++part) {
      const int at = (simd * kTile + tile_column(lane)) * panel + part * kTile + tile_row(lane);
      sums[at] = share.sums[tile][part].x;
      sums[at + panel] = share.sums[tile][part].y;
    }
    write_tile(args, task, tile, panel, simd * kLanes + lane, sums);
  }
}

template <int Kind, int Form, int Parts>
INLINE void multiply_thin(constant ProductArguments& args, const thread Task& task,
                          const thread Outputs<Parts>& outputs, int simd, int lane,
                          threadgroup float* sums) {
  ThinShare<Parts> share;
  share.rows = task.rows;
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    share.inputs[row] = input_row(args, task, row);
    UNROLL for (int part = 0; part < Parts; ++part) share.sums[row][part] = 0.0f;
  }
  add_chunks<Kind, Form>(outputs, simd, lane, share);
  const int panel = Parts * kTile;
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    UNROLL for (int part = 0; part < Parts; ++part) {
      const int at = (simd * kTile + row) * panel + part * kTile + tile_row(lane);
      if (own_group(lane) == 0) sums[at] = share.sums[row][part];
    }
  }
  write_tile(args, task, 0, panel, simd * kLanes + lane, sums);
}

// The grid is tiles of rows (x) and panels (y). Only the GPU knows how many tiles the experts have,
// so there a threadgroup may take several.
template <int Kind, int Form, int Tiles, int Parts>
INLINE void multiply(constant ProductArguments& args, uint3 group, int simd, int lane,
                     threadgroup float* sums) {
  const int most_rows = Tiles * kTile;
  const bool by_expert = Tiles == 1 && args.order != nullptr;
  const bool norms = Tiles == 1 && args.gain != nullptr;
  Task task;
  task.product = args.gated != 0 ? 0 : args.count - 1;
  while (args.products[task.product].first_panel > int(group.y)) --task.product;
  task.first_output = (int(group.y) - args.products[task.product].first_panel) * kTile *
                      (args.gated != 0 ? Parts / 2 : Parts);
  task.first_input = norms ? int(group.y) * args.in.count : 0;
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
    Outputs<Parts> outputs = {};
    find_outputs(args, task, lane, outputs);
    if (Tiles == 1 && task.rows <= outputs.rows[0].weights->thin_rows) {
      multiply_thin<Kind, Form>(args, task, outputs, simd, lane, sums);
    } else {
      multiply_wide<Kind, Form, Tiles>(args, task, outputs, simd, lane, sums);
    }
  }
}

#define PRODUCT(name, kind, form, rows, panel)                                        \
  KERNEL(product_##name##_##rows, ProductArguments) {                                 \
    threadgroup float sums[kSimdgroups * kTile * panel];                              \
    multiply<kind, form, rows / kTile, panel / kTile>(args, group, simd, lane, sums); \
  }
#define PRODUCTS(name, kind, form, panel) \
  PRODUCT(name, kind, form, 8, panel)     \
  PRODUCT(name, kind, form, 16, panel)    \
  PRODUCT(name, kind, form, 32, kWidePanel)

PRODUCTS(f32, kFloats, kRaw, kPanel)
PRODUCTS(f16, kHalves, kRaw, kPanel)
PRODUCTS(bf16, kBfloats, kRaw, kPanel)
PRODUCTS(q4, kFourBits, kRaw, kPanel)
PRODUCTS(q6, kSixBits, kRaw, kPanel)
PRODUCTS(q8, kEightBits, kRaw, kPanel)
PRODUCTS(iq4, kLevels, kRaw, kPanel)  // and every other type with a table
PRODUCTS(a4, kFourBits, kBiased, kPanel)
PRODUCTS(a6, kSixBits, kBiased, kPanel)
PRODUCTS(a8, kEightBits, kBiased, kPanel)
PRODUCTS(k4, kFourBits, kStepped, kPanel)
PRODUCTS(k6, kSixBits, kStepped, kPanel)
PRODUCTS(a4f16, kFourBits, kHalfSpans, kWidePanel)
PRODUCTS(a4bf16, kFourBits, kBfloatSpans, kWidePanel)
