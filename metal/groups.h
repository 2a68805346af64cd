// A simdgroup's work on one chunk of a product's columns, group by group, as tiles and as scalars.
//
// A group is one chain of FMAs from zero, whose step j adds its columns j, j + 16, j + 4, j + 20,
// ..., j + 28. Groups are scaled and added in order.
#pragma once

#include "metal/tile.h"
#include "metal/weights.h"

constant constexpr int kChunkGroups = 4;
constant constexpr int kChunk = kChunkGroups * kGroupColumns;

// A lane's output in each part of the panel, which has 8.
template <int Parts>
struct Outputs {
  WeightRow rows[Parts];
  int columns;
};

// Four lanes share an output. Each reads the record of one group of a chunk.
inline int own_group(int lane) { return tile_column(lane) / 2; }
inline float from_group(float value, int group, int lane) {
  return simd_shuffle(value, ushort((lane & 22) | (group & 1) | (group & 2) << 2));
}

// Eight lanes read a row's 32 values, so a load uses the whole of each line that it touches.
inline int input_column(int lane) { return 16 * (tile_row(lane) % 2) + 4 * (tile_row(lane) / 2); }

// Past the row's end, floats read as zero, and codes repeat the last group.
template <int Kind, bool Whole>
INLINE int own_index(int chunk, int columns, int lane) {
  const int index = kChunkGroups * chunk + own_group(lane);
  return Whole || Kind < kFourBits ? index : min(index, (columns - 1) / kGroupColumns);
}

template <int Kind, int Form>
INLINE void share_scale(const thread Scale& own, int group, int lane, thread Scale& shared) {
  shared.factor = float2(Kind < kFourBits ? 1.0f : from_group(own.factor.x, group, lane));
  shared.bias = float2(Form == kRaw ? 0.0f : from_group(own.bias.x, group, lane));
  if (Form != kStepped) return;
  shared.factor.y = from_group(own.factor.y, group, lane);
  shared.bias.y = from_group(own.bias.y, group, lane);
}

// Continues the chains of two input rows through one group.
INLINE float2 chain_tiles(const thread Quad& weights, float4 first, float4 second, float2 chain) {
  UNROLL for (int step = 0; step < 4; ++step) {
    chain = multiply_tiles(float2(weights.low[step], weights.high[step]),
                           float2(first[step], second[step]), chain);
  }
  return chain;
}

INLINE float2 add_scaled(float factor, float2 chain, float2 sums) {
  return float2(fma(factor, chain.x, sums.x), fma(factor, chain.y, sums.y));
}

// One lane's share. Its tiles have a row for each output and a column for each input row.
template <int Tiles, int Parts>
struct Share {
  device const float* inputs[Tiles][2];
  float2 sums[Tiles][Parts];
};

template <int Kind, int Form, bool Whole, int Tiles, int Parts>
INLINE void add_groups(const thread Outputs<Parts>& outputs, int chunk, int lane,
                       thread Share<Tiles, Parts>& share) {
  Scale own[Parts];
  UNROLL for (int part = 0; part < Parts; ++part) {
    read_scale<Kind, Form>(outputs.rows[part], own_index<Kind, Whole>(chunk, outputs.columns, lane),
                           own[part]);
  }
  const int column = chunk * kChunk + input_column(lane);
  const int left = outputs.columns - column;
  UNROLL for (int group = 0; group < kChunkGroups; ++group) {
    const int at = group * kGroupColumns;
    if (!Whole && chunk * kChunk + at >= outputs.columns) continue;
    Scale scales[Parts];
    Quad quads[Parts];
    UNROLL for (int part = 0; part < Parts; ++part) {
      share_scale<Kind, Form>(own[part], group, lane, scales[part]);
      load_quad<Kind, Form, Whole>(outputs.rows[part], kChunkGroups * chunk, group, own_group(lane),
                                   scales[part], quads[part]);
    }
    UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      const float4 first = load_floats<Whole>(share.inputs[tile][0] + column, at, left);
      const float4 second = load_floats<Whole>(share.inputs[tile][1] + column, at, left);
      UNROLL for (int part = 0; part < Parts; ++part) {
        const float2 chain = chain_tiles(quads[part], first, second, float2(0.0f));
        const float2 sums = share.sums[tile][part];
        share.sums[tile][part] = Form == kRaw && Kind >= kFourBits
                                     ? add_scaled(scales[part].factor.x, chain, sums)
                                     : sums + chain;
      }
    }
  }
}

template <bool Whole>
INLINE void load_group(device const float* values, int end, thread Quad* inputs) {
  UNROLL for (int quad = 0; quad < 4; ++quad) {
    inputs[quad].low = load_floats<Whole>(values, 4 * quad, end);
    inputs[quad].high = load_floats<Whole>(values, 4 * quad + 16, end);
  }
}

// What chain_tiles does for one output and one row.
INLINE float chain_scalars(const thread Quad* weights, const thread Quad* inputs, float chain) {
  UNROLL for (int step = 0; step < 4; ++step) {
    UNROLL for (int quad = 0; quad < 4; ++quad) {
      chain = fma(weights[quad].low[step], inputs[quad].low[step], chain);
      chain = fma(weights[quad].high[step], inputs[quad].high[step], chain);
    }
  }
  return chain;
}

// The scalar form. A lane makes the chains of its own group, and its output's four lanes then all
// keep the same sums.
template <int Parts>
struct ThinShare {
  device const float* inputs[kMostThinRows];
  float sums[kMostThinRows][Parts];
  int rows;
};

template <int Kind, int Form, bool Whole, int Parts>
INLINE void add_groups(const thread Outputs<Parts>& outputs, int chunk, int lane,
                       thread ThinShare<Parts>& share) {
  const int index = own_index<Kind, Whole>(chunk, outputs.columns, lane);
  const int left = outputs.columns - index * kGroupColumns;
  Scale own[Parts];
  Quad quads[Parts][4];
  float factors[Parts][kChunkGroups];
  UNROLL for (int part = 0; part < Parts; ++part) {
    read_scale<Kind, Form>(outputs.rows[part], index, own[part]);
    UNROLL for (int at = 0; at < 4; ++at) {
      load_quad<Kind, Form, Whole>(outputs.rows[part], index, 0, at, own[part], quads[part][at]);
      factors[part][at] =
          Form == kRaw && Kind >= kFourBits ? from_group(own[part].factor.x, at, lane) : 1.0f;
    }
  }
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    if (row > 0 && row >= share.rows) break;
    Quad inputs[4];
    load_group<Whole>(share.inputs[row] + index * kGroupColumns, left, inputs);
    UNROLL for (int part = 0; part < Parts; ++part) {
      const float chain = chain_scalars(quads[part], inputs, 0.0f);
      UNROLL for (int group = 0; group < kChunkGroups; ++group) {
        if (!Whole && chunk * kChunk + group * kGroupColumns >= outputs.columns) continue;
        share.sums[row][part] =
            fma(factors[part][group], from_group(chain, group, lane), share.sums[row][part]);
      }
    }
  }
}
