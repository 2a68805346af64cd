// The small operations that only trained drafters use. backend/backend.h defines them.
#include "metal/common.h"

// A thread for each column (x) of each row (y).
KERNEL(convolve_rows, ConvolveArguments) {
  const int at = thread_number(group.x, simd, lane);
  const int width = args.in.width;
  if (at >= width) return;
  const int row = group.y;
  device const float* dynamic = row_of(args.dynamic, row) + args.first + at / args.group;
  device float* out = row_of(args.out, row) + at;
  float sum = args.accumulate != 0 ? *out : 0.0f;
  for (int tap = 0; tap < args.taps && tap <= row; ++tap) {
    const float weight = args.base[tap * width + at] + dynamic[tap * (width / args.group)];
    sum = fma(weight, row_of(args.in, row - tap)[at], sum);
  }
  *out = sum;
}

// A simdgroup for each query (x) of each head (y). Lanes divide the keys, and then the values.
KERNEL(attend_densely, DenseAttentionArguments) {
  const int rows = args.in.count;
  const int row = simd_number(group.x, simd);
  if (row >= rows) return;
  const int width = args.out.width;
  const int size = width / args.heads;
  const int column = int(group.y) * size;
  const int task = int(group.y) * rows + row;
  device const float* query = row_of(args.in, row) + column;
  device float* scores = row_of(args.scores, task);

  float highest = kLowest;
  for (int other = lane; other < rows; other += kLanes) {
    device const float* key = row_of(args.in, other) + width + column;
    float sum = 0.0f;
    for (int at = 0; at < size; ++at) sum = fma(query[at], key[at], sum);
    scores[other] = fma(sum, 1.0f / precise::sqrt(float(size)), args.bias[task * rows + other]);
    highest = max(highest, scores[other]);
  }
  highest = simd_max(highest);
  float total = 0.0f;
  for (int other = lane; other < rows; other += kLanes) {
    scores[other] = softmax_weight(scores[other], highest);
    total += scores[other];
  }
  total = simd_sum(total);
  simdgroup_barrier(mem_flags::mem_device);

  for (int at = column + lane; at < column + size; at += kLanes) {
    float sum = 0.0f;
    for (int other = 0; other < rows; ++other) {
      sum = fma(scores[other], row_of(args.in, other)[2 * width + at], sum);
    }
    row_of(args.out, row)[at] = sum / total;
  }
}

// A thread for each ranked token.
KERNEL(describe_ranks, DescribeArguments) {
  const int row = thread_number(group.x, simd, lane);
  if (row >= args.out.count) return;
  const int count = args.ranking.count;
  const int rank = row % count;
  const float logit = args.ranking.logits[row];
  const float logprob = logit - args.ranking.log_totals[row / count];
  const float features[kFeatures] = {
      logprob, precise::exp(logprob), logit - args.ranking.logits[row - rank],
      float(rank) / float(max(count - 1, 1)), rank == 0 ? 1.0f : 0.0f};
  float mean = 0.0f;
  for (int at = 0; at < kFeatures; ++at) mean += features[at];
  mean /= float(kFeatures);
  float squares = 0.0f;
  for (int at = 0; at < kFeatures; ++at) {
    squares = fma(features[at] - mean, features[at] - mean, squares);
  }
  const float scale = inverse_rms(squares, kFeatures, args.epsilon);
  for (int at = 0; at < kFeatures; ++at) {
    row_of(args.out, row)[at] = fma((features[at] - mean) * scale, args.gain[at], args.bias[at]);
  }
}
