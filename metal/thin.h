// The work of chunks.h as scalars, with the same sums, for a tile that has few rows.
//
// The four lanes that share their outputs each take one group of all four parts, or a run of two
// groups of two parts. They then trade chains, so that each adds up those of its own part.
#pragma once

#include "metal/chunks.h"

constexpr int thin_parts(int run) { return run > kGroupColumns ? kParts / 2 : int(kParts); }
constexpr int thin_sides(int run) { return run < kGroupColumns ? 2 : 1; }

// The part that a lane has first in its Outputs.
template <int Run>
INLINE int first_thin_part(int lane) {
  return own_part(lane) / thin_parts(Run) * thin_parts(Run);
}

struct ThinShare {
  device const float* inputs[kMostThinRows];
  float sums[kMostThinRows];
  int rows;
};

template <bool Whole>
INLINE void load_group(device const float* row, int first, int further, int columns,
                       thread Quad* inputs) {
  UNROLL for (int quad = 0; quad < 4; ++quad) {
    const int at = further + 4 * quad;
    inputs[quad].low = load_floats<Whole>(row + first, at, columns - first);
    inputs[quad].high = load_floats<Whole>(row + first, at + kSideColumns, columns - first);
  }
}

// What a group's matrix products do for one output and one row. Each run has a chain in `chains`.
template <int Run>
INLINE void chain_group(const thread Quad* weights, const thread Quad* inputs,
                        thread float* chains) {
  UNROLL for (int step = 0; step < kGroupSteps; ++step) {
    thread float& chain = chains[step * kTile / Run];
    UNROLL for (int quad = 0; quad < 4; ++quad) {
      const float2 left = step_columns<Run>(weights[quad], step);
      const float2 right = step_columns<Run>(inputs[quad], step);
      chain = fma(left.y, right.y, fma(left.x, right.x, chain));
    }
  }
}

// Of each pair of lanes, the lower gives its `b` for the upper one's `a`.
INLINE void trade(thread float& a, thread float& b, int lane, ushort mask) {
  const bool upper = (lane & mask) != 0;
  const float given = simd_shuffle_xor(upper ? a : b, mask);
  a = upper ? given : a;
  b = upper ? b : given;
}

// From the chains of a lane's own runs in each part, to those of each run in its own part.
template <int Run>
INLINE void transpose_chains(thread float* chains, int lane) {
  const int sides = thin_sides(Run);
  UNROLL for (int at = 0; at < kChunk / Run; ++at) {
    if (at / sides % 2 == 0) trade(chains[at], chains[at + sides], lane, 1);
  }
  UNROLL for (int at = 0; at < kChunk / Run / 2; ++at) {
    if (Run <= kGroupColumns) trade(chains[at], chains[at + 2 * sides], lane, 8);
  }
}

// The sums of the inputs of a lane's own runs, which start at column `first`.
template <int Run, bool Whole>
INLINE void sum_inputs(device const float* row, int first, int columns, int lane,
                       thread float* totals) {
  UNROLL for (int start = 0; start < Run; start += kGroupColumns) {
    const float4 inputs = load_steps<Run, Whole>(row, first, start, columns, lane);
    UNROLL for (int step = 0; step < kGroupSteps; ++step) {
      const int at = start + step * kTile;
      totals[at / Run] = at % Run == 0 ? inputs[step] : totals[at / Run] + inputs[step];
    }
  }
  UNROLL for (int side = 0; side < thin_sides(Run); ++side) {
    totals[side] = tile_column_sum(totals[side]);
  }
}

template <int Run, bool Whole>
INLINE void add_chunk(const thread Outputs& outputs, int kind, int chunk, int lane,
                      thread ThinShare& share) {
  const int parts = thin_parts(Run);
  const int sides = thin_sides(Run);
  const int first = kChunkGroups * chunk + own_part(lane) % parts * (kChunkGroups / parts);
  const int column = first * kGroupColumns;
  float chains[kMostThinRows][kChunk / Run] = {};
  UNROLL for (int group = 0; group < kChunkGroups / parts; ++group) {
    // Only the first row's inputs have room to stay in registers for all the parts.
    Quad inputs[kMostThinRows][4];
    UNROLL for (int part = 0; part < parts; ++part) {
      Quad weights[4];
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        load_quad<Whole>(outputs.parts[part], kind, first, group, quad, weights[quad]);
      }
      UNROLL for (int row = 0; row < kMostThinRows; ++row) {
        if (row > 0 && row >= share.rows) break;
        if (row > 0 || part == 0) {
          load_group<Whole>(share.inputs[row], column, group * kGroupColumns, outputs.columns,
                            inputs[row]);
        }
        chain_group<Run>(weights, inputs[row], chains[row] + part * sides);
      }
    }
  }

  float2 scales[kChunk / Run];
  read_scales<Run, Whole>(outputs, kind, chunk, scales);
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    if (row > 0 && row >= share.rows) break;
    transpose_chains<Run>(chains[row], lane);
    float totals[2];
    if (has_bias(kind)) {
      sum_inputs<Run, Whole>(share.inputs[row], column, outputs.columns, lane, totals);
    }
    thread float& sum = share.sums[row];
    UNROLL for (int run = 0; run < kChunk / Run; ++run) {
      if (is_skipped<Run, Whole>(outputs, kind, chunk, run * Run)) break;
      sum = fma(scales[run].x, chains[row][run], sum);
      if (!has_bias(kind) || run % 2 == 0) continue;
      UNROLL for (int back = 1; back >= 0; --back) {
        const int at = run - back;
        sum = fma(scales[at].y, from_part(totals[at % sides], at / sides, lane), sum);
      }
    }
  }
}
