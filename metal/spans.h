// The work of groups.h for MLX's usual weights: 4-bit codes, with a factor and a bias in 16 bits
// for each span of 64 columns.
//
// A span is one chain of FMAs over its raw codes, through both of its groups. A chunk adds its two
// factors times their chains, and then its two biases times their sums of inputs. Those sums cost
// less than an FMA for each weight only if many outputs share them, so the panel is the wide one.
#pragma once

#include "metal/groups.h"

constant constexpr int kSpanGroups = kSpan / kGroupColumns;

// Of a chunk's two spans. One that lies past the row's end has zeros.
template <int Form, bool Whole>
INLINE void read_spans(const thread WeightRow& row, int chunk, int columns, thread Scale& scale) {
  device const uint* records = reinterpret_cast<device const uint*>(row.records) + 2 * chunk;
  UNROLL for (int span = 0; span < 2; ++span) {
    const uint word = Whole || chunk * kChunk + span * kSpan < columns ? records[span] : 0u;
    const float2 pair = short_pair(word, Form == kHalfSpans ? kHalves : kBfloats);
    scale.factor[span] = pair.x;
    scale.bias[span] = pair.y;
  }
}

INLINE float add_biases(const thread Scale& scale, float first, float second, float sum) {
  return fma(scale.bias.y, second, fma(scale.bias.x, first, sum));
}

// A span's inputs are summed by the eight lanes that load them: each adds its own in order, and
// then come the steps of tile_column_sum. Adding to minus zero changes no bit, so it costs nothing.
constant constexpr float kNoInputs = -0.0f;

template <int Form, bool Whole, int Tiles, int Parts>
INLINE void add_spans(const thread Outputs<Parts>& outputs, int chunk, int lane,
                      thread Share<Tiles, Parts>& share) {
  Scale scales[Parts];
  UNROLL for (int part = 0; part < Parts; ++part) {
    read_spans<Form, Whole>(outputs.rows[part], chunk, outputs.columns, scales[part]);
  }
  const int column = chunk * kChunk + input_column(lane);
  const int left = outputs.columns - column;
  float2 inputs[Tiles][2];
  UNROLL for (int span = 0; span < 2; ++span) {
    float2 chains[Tiles][Parts];
    UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      inputs[tile][span] = float2(kNoInputs);
      UNROLL for (int part = 0; part < Parts; ++part) chains[tile][part] = float2(0.0f);
    }
    UNROLL for (int within = 0; within < kSpanGroups; ++within) {
      const int group = kSpanGroups * span + within;
      const int at = group * kGroupColumns;
      if (!Whole && chunk * kChunk + span * kSpan >= outputs.columns) continue;
      Quad quads[Parts];
      UNROLL for (int part = 0; part < Parts; ++part) {
        load_quad<kFourBits, Form, Whole>(outputs.rows[part], kChunkGroups * chunk, group,
                                          own_group(lane), scales[part], quads[part]);
      }
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        const float4 first = load_floats<Whole>(share.inputs[tile][0] + column, at, left);
        const float4 second = load_floats<Whole>(share.inputs[tile][1] + column, at, left);
        UNROLL for (int i = 0; i < 4; ++i) inputs[tile][span] += float2(first[i], second[i]);
        UNROLL for (int part = 0; part < Parts; ++part) {
          chains[tile][part] = chain_tiles(quads[part], first, second, chains[tile][part]);
        }
      }
    }
    UNROLL for (int tile = 0; tile < Tiles; ++tile) {
      UNROLL for (int part = 0; part < Parts; ++part) {
        share.sums[tile][part] =
            add_scaled(scales[part].factor[span], chains[tile][part], share.sums[tile][part]);
      }
    }
  }
  UNROLL for (int tile = 0; tile < Tiles; ++tile) {
    const float4 totals = tile_column_sums(inputs[tile][0], inputs[tile][1], lane);
    UNROLL for (int part = 0; part < Parts; ++part) {
      const float2 sums = share.sums[tile][part];
      share.sums[tile][part] = float2(add_biases(scales[part], totals.x, totals.z, sums.x),
                                      add_biases(scales[part], totals.y, totals.w, sums.y));
    }
  }
}

// The scalar form. Of four lanes that share their outputs, each takes one span of half the parts.
template <int Form, bool Whole, int Parts>
INLINE void add_spans(const thread Outputs<Parts>& outputs, int chunk, int lane,
                      thread ThinShare<Parts>& share) {
  Scale scales[Parts];
  UNROLL for (int part = 0; part < Parts; ++part) {
    read_spans<Form, Whole>(outputs.rows[part], chunk, outputs.columns, scales[part]);
  }
  // Past the row's end, inputs read as zero, and codes repeat the last span.
  const int span = 2 * chunk + own_group(lane) % 2;
  const int stored = Whole ? span : min(span, (outputs.columns - 1) / kSpan);
  const int left = outputs.columns - span * kSpan;
  const int own = input_column(lane);
  float chains[kMostThinRows][Parts / 2] = {};
  float inputs[kMostThinRows];
  UNROLL for (int group = 0; group < kSpanGroups; ++group) {
    const int at = group * kGroupColumns;
    Quad quads[Parts / 2][4];
    UNROLL for (int part = 0; part < Parts / 2; ++part) {
      // A choice between the array's elements themselves would keep it out of registers.
      device const uint8_t* lower = outputs.rows[part].values;
      device const uint8_t* upper = outputs.rows[Parts / 2 + part].values;
      const WeightRow weights = {nullptr, own_group(lane) < 2 ? lower : upper, nullptr};
      UNROLL for (int quad = 0; quad < 4; ++quad) {
        load_quad<kFourBits, Form, Whole>(weights, kSpanGroups * stored, group, quad, scales[part],
                                          quads[part][quad]);
      }
    }
    UNROLL for (int row = 0; row < kMostThinRows; ++row) {
      if (row > 0 && row >= share.rows) break;
      device const float* values = share.inputs[row] + span * kSpan;
      const float4 four = load_floats<Whole>(values + own, at, left - own);
      if (group == 0) inputs[row] = kNoInputs;
      UNROLL for (int i = 0; i < 4; ++i) inputs[row] += four[i];
      Quad loaded[4];
      load_group<Whole>(values + at, left - at, loaded);
      UNROLL for (int part = 0; part < Parts / 2; ++part) {
        chains[row][part] = chain_scalars(quads[part], loaded, chains[row][part]);
      }
    }
  }
  UNROLL for (int row = 0; row < kMostThinRows; ++row) {
    if (row > 0 && row >= share.rows) break;
    const float total = tile_column_sum(inputs[row]);
    const float2 totals = float2(from_group(total, 0, lane), from_group(total, 1, lane));
    UNROLL for (int part = 0; part < Parts; ++part) {
      float sum = share.sums[row][part];
      UNROLL for (int at = 0; at < 2; ++at) {
        const float chain = chains[row][part % (Parts / 2)];
        sum =
            fma(scales[part].factor[at], from_group(chain, part / (Parts / 2) * 2 + at, lane), sum);
      }
      share.sums[row][part] = add_biases(scales[part], totals.x, totals.y, sum);
    }
  }
}
