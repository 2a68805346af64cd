// A thread for each four columns of each token.
#include "metal/weights.h"

template <int Kind>
float4 weights_at(constant Weights& table, int row, int column) {
  Group group;
  load_group<Kind>(table, row, column / kGroupColumns, group);
  return weights_of<Kind, false>(table, group, column / 16 % 2, column / 4 % 4);
}

inline float4 any_weights_at(constant Weights& table, int row, int column) {
  if (table.storage == kFloats) return weights_at<kFloats>(table, row, column);
  if (table.storage == kHalves) return weights_at<kHalves>(table, row, column);
  if (table.storage == kBfloats) return weights_at<kBfloats>(table, row, column);
  if (table.storage == kFourBits) return weights_at<kFourBits>(table, row, column);
  if (table.storage == kSixBits) return weights_at<kSixBits>(table, row, column);
  if (table.storage == kLevels) return weights_at<kLevels>(table, row, column);
  return weights_at<kEightBits>(table, row, column);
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
