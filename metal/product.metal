// Matrix products for every row count and weight type, dense or by expert.
//
// A threadgroup makes 16 outputs for 1, 2 or 4 tiles of 8 rows. Each weight is read and unpacked
// once, straight into a simdgroup matrix, and the loop over columns has no barrier.
//
// The order of a sum: columns come in chunks of 128, and simdgroup s takes chunks s, s + 4 and so
// on. Step j of a chunk adds its columns j, j + 16, ..., j + 112, which lets a lane read a whole
// group with one load. The four parts are then added in order. No row count enters into that.
#include "metal/tile.h"
#include "metal/weights.h"

constant constexpr int kChunk = 4 * kGroupColumns;
constant constexpr int kPanelTiles = kPanel / kTile;

// One lane's fragment. Its tiles have a row for each output and a column for each input row.
template <int Tiles>
struct Fragment {
  int weight_rows[kPanelTiles];
  device const float* inputs[Tiles][2];
  float2 sums[Tiles][kPanelTiles];
};

template <int Kind, int Tiles, bool Whole>
INLINE void add_chunk(constant Weights& weights, int chunk, int lane,
                      thread Fragment<Tiles>& fragment) {
  Group groups[kPanelTiles];
  UNROLL for (int part = 0; part < kPanelTiles; ++part) {
    load_group<Kind>(weights, fragment.weight_rows[part], 4 * chunk + tile_column(lane) / 2,
                     groups[part]);
  }
  UNROLL for (int quad = 0; quad < 4; ++quad) {
    float4 low[kPanelTiles];
    float4 high[kPanelTiles];
    UNROLL for (int part = 0; part < kPanelTiles; ++part) {
      low[part] = weights_of<Kind, Whole>(weights, groups[part], 0, quad);
      high[part] = weights_of<Kind, Whole>(weights, groups[part], 1, quad);
    }
    const int column = chunk * kChunk + 16 * tile_row(lane) + 4 * quad;
    UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const float4 first = load_floats<Whole>(fragment.inputs[tile][0], column, weights.columns);
      const float4 second = load_floats<Whole>(fragment.inputs[tile][1], column, weights.columns);
      UNROLL for (int step = 0; step < 4; ++step) {
        UNROLL for (int part = 0; part < kPanelTiles; ++part) {
          fragment.sums[tile][part] =
              multiply_tiles(float2(low[part][step], high[part][step]),
                             float2(first[step], second[step]), fragment.sums[tile][part]);
        }
      }
    }
  }
}

inline int output_row(constant ProductArguments& args, int place) {
  return args.uses != nullptr ? args.uses[place].use : place;
}

template <int Kind, int Tiles>
INLINE void multiply(constant ProductArguments& args, uint3 group, int simd, int lane,
                     threadgroup float* parts) {
  const int most_rows = Tiles * kTile;
  const bool by_expert = args.uses != nullptr;
  const int first = by_expert ? int(group.x) : int(group.x) * most_rows;
  const int rows = by_expert ? args.uses[first].tile_rows : min(most_rows, args.in.count - first);
  if (rows == 0) return;

  int index = args.count - 1;
  while (args.products[index].first_panel > int(group.y)) --index;
  constant Product& product = args.products[index];
  constant Weights& weights = product.weights;
  const int first_output = (int(group.y) - product.first_panel) * kPanel;
  const int part_start = by_expert ? args.uses[first].expert * weights.part_rows : 0;

  // Places past the end repeat the last row or output, so that no load needs a branch.
  Fragment<Tiles> fragment;
  UNROLL for (int part = 0; part < kPanelTiles; ++part) {
    const int output = first_output + part * kTile + tile_row(lane);
    fragment.weight_rows[part] = part_start + min(output, product.out.width - 1);
  }
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int at = 0; at < 2; ++at) {
      const int place = first + min(tile * kTile + tile_column(lane) + at, rows - 1);
      fragment.inputs[tile][at] = row_of(args.in, output_row(args, place) / args.uses_per_input);
    }
    UNROLL for (int part = 0; part < kPanelTiles; ++part) fragment.sums[tile][part] = float2(0.0f);
  }

  int chunk = simd;
  for (; (chunk + 1) * kChunk <= weights.columns; chunk += kSimdgroups) {
    add_chunk<Kind, Tiles, true>(weights, chunk, lane, fragment);
  }
  if (chunk * kChunk < weights.columns)
    add_chunk<Kind, Tiles, false>(weights, chunk, lane, fragment);

  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    UNROLL for (int part = 0; part < kPanelTiles; ++part) {
      const int row = simd * most_rows + tile * kTile + tile_column(lane);
      parts[row * kPanel + part * kTile + tile_row(lane)] = fragment.sums[tile][part].x;
      parts[(row + 1) * kPanel + part * kTile + tile_row(lane)] = fragment.sums[tile][part].y;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int at = simd * kLanes + lane; at < rows * kPanel; at += kThreads) {
    const int output = first_output + at % kPanel;
    if (output >= product.out.width) continue;
    float sum = parts[at];
    for (int other = 1; other < kSimdgroups; ++other) sum += parts[other * most_rows * kPanel + at];
    if (product.bias != nullptr) sum += product.bias[part_start + output];
    device float* out = row_of(product.out, output_row(args, first + at / kPanel)) + output;
    *out = product.accumulate != 0 ? *out + sum : sum;
  }
}

#define PRODUCT(name, kind, rows)                                 \
  KERNEL(product_##name##_##rows, ProductArguments) {             \
    threadgroup float parts[kSimdgroups * rows * kPanel];         \
    multiply<kind, rows / kTile>(args, group, simd, lane, parts); \
  }
#define PRODUCTS(name, kind) PRODUCT(name, kind, 8) PRODUCT(name, kind, 16) PRODUCT(name, kind, 32)

PRODUCTS(f32, kFloats)
PRODUCTS(f16, kHalves)
PRODUCTS(bf16, kBfloats)
PRODUCTS(q4, kFourBits)
PRODUCTS(q6, kSixBits)
PRODUCTS(q8, kEightBits)
PRODUCTS(iq4, kLevels)  // and every other type with a table
