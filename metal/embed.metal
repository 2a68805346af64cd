// A thread for each four columns of each token.
#include "metal/weights.h"

template <int Kind, int Form>
float4 weights_at(constant Weights& table, int index, int column) {
  WeightRow row;
  find_row(table, index, row);
  Scale scale;
  read_scale<Kind, Form>(row, column / kGroupColumns, scale);
  Quad quad;
  load_quad<Kind, Form, false>(row, column / kGroupColumns, 0, column / 4 % 4, scale, quad);
  const float factor = Form == kRaw ? scale.factor.x : 1.0f;
  return (column % kGroupColumns < 16 ? quad.low : quad.high) * factor;
}

template <int Kind>
float4 codes_at(constant Weights& table, int row, int column) {
  if (table.scales == kSymmetric) return weights_at<Kind, kRaw>(table, row, column);
  if (table.scales == kAffine) return weights_at<Kind, kBiased>(table, row, column);
  return weights_at<Kind, kStepped>(table, row, column);
}

inline float4 any_weights_at(constant Weights& table, int row, int column) {
  if (table.storage == kFloats) return weights_at<kFloats, kRaw>(table, row, column);
  if (table.storage == kHalves) return weights_at<kHalves, kRaw>(table, row, column);
  if (table.storage == kBfloats) return weights_at<kBfloats, kRaw>(table, row, column);
  if (table.storage == kFourBits) return codes_at<kFourBits>(table, row, column);
  if (table.storage == kSixBits) return codes_at<kSixBits>(table, row, column);
  if (table.storage == kLevels) return weights_at<kLevels, kRaw>(table, row, column);
  return codes_at<kEightBits>(table, row, column);
}

KERNEL(embed, EmbedArguments) {
  const int column = 4 * thread_number(group.x, simd, lane);
  if (column >= args.out.width) return;
  // The token may come from a kernel, where the host could not check it.
  const int token = min(max(args.tokens[group.y], 0), args.table.part_rows - 1);
  const float4 values = any_weights_at(args.table, token, column);
  device float* out = row_of(args.out, group.y);
  for (int i = 0; i < 4 && column + i < args.out.width; ++i) out[column + i] = values[i];
}
