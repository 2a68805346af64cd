// A simdgroup's work on one chunk of a product's columns, as tiles.
//
// A run is 16, 32 or 64 columns that have one scale. It is one chain of FMAs from zero over its raw
// codes, in steps of 8 columns. Each run adds its factor times its chain to the sum. After every
// second run, both add their bias times the sum of their inputs. The eight lanes that load those
// each add their own in order, and then come the steps of tile_column_sum.
#pragma once

#include "metal/tile.h"
#include "metal/weights.h"

constant constexpr int kChunkGroups = 4;
constant constexpr int kChunk = kChunkGroups * kGroupColumns;
constant constexpr int kGroupSteps = kGroupColumns / kTile;
constant constexpr int kParts = kPanel / kTile;

// Four lanes share an output in each part of the panel, and each reads the scales of one part.
struct Outputs {
  WeightRow parts[kParts];
  WeightRow own;
  int columns;
};

inline int own_part(int lane) { return tile_column(lane) / 2; }
inline float from_part(float value, int part, int lane) {
  return simd_shuffle(value, ushort((lane & 22) | (part & 1) | (part & 2) << 2));
}

template <int Run, bool Whole>
INLINE void read_scales(const thread Outputs& outputs, int kind, int chunk, thread float2* scales) {
  UNROLL for (int run = 0; run < kChunk / Run; ++run) {
    scales[run] = read_scale<Whole>(outputs.own, kind, kChunkGroups * chunk,
                                    run * Run / kGroupColumns, run * Run / kSideColumns % 2);
  }
}

// Whether the chunk's column `at` is so far past the row's end that nothing is added for it. Runs
// are added whole, and those with a bias in pairs.
template <int Run, bool Whole>
INLINE bool is_skipped(const thread Outputs& outputs, int kind, int chunk, int at) {
  const int together = has_bias(kind) ? 2 * Run : max(Run, int(kGroupColumns));
  return !Whole && chunk * kChunk + at / together * together >= outputs.columns;
}

// The two columns that a step takes from each of a group's four quads in turn.
template <int Run>
INLINE float2 step_columns(const thread Quad& quad, int step) {
  if (Run > kSideColumns) return float2(quad.low[step], quad.high[step]);
  const float4 side = step < 2 ? quad.low : quad.high;
  return float2(side[step % 2], side[step % 2 + 2]);
}

// A lane's input for each step of the group that starts at `first + further`. Eight lanes read a
// row's 32 values, so a load uses the whole of each line that it touches.
template <int Run, bool Whole>
INLINE float4 load_steps(device const float* row, int first, int further, int columns, int lane) {
  const int place = tile_row(lane);
  if (Run > kSideColumns) {
    first += kSideColumns * (place % 2) + 4 * (place / 2);
    return load_floats<Whole>(row + first, further, columns - first);
  }
  first += 2 * place;
  const float2 low = load_two_floats<Whole>(row + first, further, columns - first);
  const float2 high = load_two_floats<Whole>(row + first, further + kSideColumns, columns - first);
  return float4(low.x, low.y, high.x, high.y);
}

// One lane's share. Its tiles have a row for each output and a column for each input row.
template <int Tiles>
struct Share {
  device const float* inputs[2];  // of the first tile
  int rows_after[2];              // each of those
  float2 sums[Tiles][kParts];
};

// Rows that fill several tiles are consecutive, so their addresses need not be kept in registers.
template <int Tiles>
INLINE device const float* input_of(const thread Share<Tiles>& share, int tile, int at,
                                    int columns) {
  return share.inputs[at] + (tile == 0 ? 0 : min(tile * kTile, share.rows_after[at]) * columns);
}

// What a tile keeps from one step to the next.
struct Running {
  float2 chains[kParts];
  float2 inputs[2];  // summed, of an even run and of an odd one
};

// Of each part, for each run.
template <int Run>
struct PanelScales {
  float factors[kChunk / Run][kParts];
  float biases[kChunk / Run][kParts];
};

// Only those that are due in this group, so that the others take no registers.
template <int Run>
INLINE void share_scales(const thread float2* own, int kind, int group, int lane,
                         thread PanelScales<Run>& scales) {
  UNROLL for (int run = 0; run < kChunk / Run; ++run) {
    const bool ends = ((run + 1) * Run - 1) / kGroupColumns == group;
    const bool pair_ends = (((run | 1) + 1) * Run - 1) / kGroupColumns == group;
    UNROLL for (int part = 0; part < kParts; ++part) {
      if (ends) {
        scales.factors[run][part] =
            scales_of(kind) == kUnscaled ? 1.0f : from_part(own[run].x, part, lane);
      }
      if (pair_ends && has_bias(kind)) scales.biases[run][part] = from_part(own[run].y, part, lane);
    }
  }
}

INLINE float2 add_scaled(float factor, float2 values, float2 sums) {
  return float2(fma(factor, values.x, sums.x), fma(factor, values.y, sums.y));
}

template <int Run>
INLINE void end_run(const thread Running& running, const thread PanelScales<Run>& scales, int kind,
                    int run, int lane, thread float2* sums) {
  UNROLL for (int part = 0; part < kParts; ++part) {
    sums[part] = add_scaled(scales.factors[run][part], running.chains[part], sums[part]);
  }
  if (!has_bias(kind) || run % 2 == 0) return;
  const float4 totals = tile_column_sums(running.inputs[0], running.inputs[1], lane);
  UNROLL for (int part = 0; part < kParts; ++part) {
    sums[part] = add_scaled(scales.biases[run - 1][part], float2(totals.x, totals.y), sums[part]);
    sums[part] = add_scaled(scales.biases[run][part], float2(totals.z, totals.w), sums[part]);
  }
}

template <int Run, bool Whole, int Tiles>
INLINE void add_chunk(const thread Outputs& outputs, int kind, int chunk, int lane,
                      thread Share<Tiles>& share) {
  float2 own[kChunk / Run];
  read_scales<Run, Whole>(outputs, kind, chunk, own);
  Running running[Tiles];
  UNROLL for (int group = 0; group < kChunkGroups; ++group) {
    const int start = group * kGroupColumns;
    if (is_skipped<Run, Whole>(outputs, kind, chunk, start)) break;
    Quad quads[kParts];
    UNROLL for (int part = 0; part < kParts; ++part) {
      load_quad<Whole>(outputs.parts[part], kind, kChunkGroups * chunk, group, own_part(lane),
                       quads[part]);
    }
    PanelScales<Run> scales;
    share_scales(own, kind, group, lane, scales);
    UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      float4 rows[2];
      UNROLL for (int at = 0; at < 2; ++at) {
        rows[at] = load_steps<Run, Whole>(input_of(share, tile, at, outputs.columns),
                                          chunk * kChunk, start, outputs.columns, lane);
      }
      UNROLL for (int step = 0; step < kGroupSteps; ++step) {
        const int at = start + step * kTile;
        const float2 inputs = float2(rows[0][step], rows[1][step]);
        thread float2& summed = running[tile].inputs[at / Run % 2];
        summed = at % Run == 0 ? inputs : summed + inputs;
        UNROLL for (int part = 0; part < kParts; ++part) {
          thread float2& chain = running[tile].chains[part];
          chain = multiply_tiles(step_columns<Run>(quads[part], step), inputs,
                                 at % Run == 0 ? float2(0.0f) : chain);
        }
        if ((at + kTile) % Run != 0) continue;
        end_run(running[tile], scales, kind, at / Run, lane, share.sums[tile]);
      }
    }
  }
}
