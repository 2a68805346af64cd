// A thread for each four columns of each token.
#include "metal/weights.h"

KERNEL(embed, EmbedArguments) {
  threadgroup float2 levels[kLevelPairs];
  constant Weights& table = args.table;
  if (table.storage == kLevels) list_levels(table, simd * kLanes + lane, levels);
  const int column = 4 * thread_number(group.x, simd, lane);
  if (column >= args.out.width) return;

  // The token may come from a kernel, where the host could not check it.
  WeightRow row;
  find_row(table, min(max(args.tokens[group.y], 0), table.part_rows - 1), levels, row);
  const int kind = kind_of(table.storage, table.scales, table.record_storage);
  const int side = column / kSideColumns % 2;
  const float2 scale = read_scale<false>(row, kind, column / kGroupColumns, 0, side);
  Quad quad;
  load_quad<false>(row, kind, column / kGroupColumns, 0, column / 4 % 4, quad);
  const float4 codes = side == 0 ? quad.low : quad.high;
  device float* out = row_of(args.out, group.y);
  for (int i = 0; i < 4 && column + i < args.out.width; ++i) {
    out[column + i] = fma(codes[i], scale.x, scale.y);
  }
}
