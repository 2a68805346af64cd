// Keyed sampling and kf_accept, so that a round's logits need not be read by the host.
#include "metal/best.h"

#include "base/mix.h"

// Noise lies between -3.7 and 36.8, so a token this far below the best one can never win.
constant constexpr float kHopeless = -41.0f;

// GumbelNoise of base/random.h. The winners are the tokens whose uniform number is close to 1,
// where a float has no digits left, so the upper half is computed from its distance to 1.
inline float gumbel_noise(uint64_t hash) {
  const bool upper = (hash >> 63) != 0;
  const uint64_t odd = (upper ? ~hash : hash) >> 11 | 1;
  const float small = fma(float(uint(odd >> 24)), 16777216.0f, float(uint(odd) & 0xFFFFFFu)) *
                      (1.0f / 9007199254740992.0f);  // 2^-53
  return -precise::log(upper ? -log_one_plus(-small) : -precise::log(small));
}

inline uint64_t key_of(constant AcceptArguments& args, int row) {
  return noise_key(args.seed, args.position + args.tree->depth[row]);
}

// A threadgroup copies a slice (x) of a row (y), with the penalties of engine/sampler.cpp.
KERNEL(penalize, PenaltyArguments) {
  threadgroup int times[kPenaltySlice];
  const int own = simd * kLanes + lane;
  const int first = int(group.x) * kPenaltySlice;
  const int size = min(int(kPenaltySlice), args.out.width - first);
  for (int at = own; at < size; at += kThreads) times[at] = kNone;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // no token is used so far
  for (int index = own; index < args.count; index += kThreads) {
    const int at = args.used[index].token - first;
    if (at >= 0 && at < size) times[at] = args.used[index].times;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // those before the tree are counted
  for (int row = group.y; own == 0 && row > 0; row = args.tree->parent[row]) {
    const int at = args.tree->token[row] - first;
    if (at >= 0 && at < size) times[at] = max(times[at], 0) + 1;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // and those on the row's path

  for (int at = own; at < size; at += kThreads) {
    float logit = row_of(args.logits, group.y)[first + at];
    if (times[at] >= 0) logit = logit > 0.0f ? logit / args.repetition : logit * args.repetition;
    if (times[at] > 0) logit -= fma(float(times[at]), args.frequency, args.presence);
    row_of(args.out, group.y)[first + at] = logit;
  }
}

// A simdgroup for each slice (x) of each row (y).
KERNEL(draw_slices, AcceptArguments) {
  const int slice = simd_number(group.x, simd);
  if (slice >= args.slices) return;
  const int row = group.y;
  device const float* logits = row_of(args.logits, row);
  const float highest = args.top.logits[row * args.top.stride];
  const uint64_t key = key_of(args, row);

  Candidate best;
  clear(best);
  const int end = min((slice + 1) * args.slice_size, args.choices);
  for (Token token = slice * args.slice_size + lane; token < end; token += kLanes) {
    const float score = (logits[token] - highest) / args.temperature;
    if (score < kHopeless) continue;
    consider(best, score + gumbel_noise(kapitsa::mix(key, uint64_t(token))), token);
  }
  agree(best);
  if (lane != 0) return;
  args.candidates[row * args.slices + slice].value = best.value;
  args.candidates[row * args.slices + slice].token = best.token;
}

// With filters, a simdgroup for each row draws from its top_k. As in engine/sampler.cpp, a token is
// in the nucleus if the better ones do not fill it.
KERNEL(draw_filtered, AcceptArguments) {
  const int row = simd_number(group.x, simd);
  if (row >= args.tree->rows) return;
  device const Token* tokens = args.top.tokens + row * args.top.stride;
  device const float* logits = args.top.logits + row * args.top.stride;
  const uint64_t key = key_of(args, row);

  Candidate best;
  clear(best);
  for (int place = lane; place < args.top.count && tokens[place] != kNoToken; place += kLanes) {
    float total = 0.0f;
    float above = 0.0f;
    for (int other = 0; other < args.top.count && tokens[other] != kNoToken; ++other) {
      total += softmax_weight((logits[other] - logits[0]) / args.temperature, 0.0f);
      if (logits[other] > logits[place]) above = total;
    }
    const float score = (logits[place] - logits[0]) / args.temperature;
    const bool beyond_nucleus = args.top_p < 1.0f && above > 0.0f && above >= args.top_p * total;
    if (beyond_nucleus || softmax_weight(score, 0.0f) < args.min_p) continue;
    consider(best, score + gumbel_noise(kapitsa::mix(key, uint64_t(tokens[place]))), tokens[place]);
  }
  agree(best);
  if (lane != 0) return;
  args.candidates[row].value = best.value;
  args.candidates[row].token = best.token;
}

struct Choices {
  threadgroup const Token* tokens;
  Token operator()(int32_t row) const { return tokens[row]; }
};

// One threadgroup.
KERNEL(accept_path, AcceptArguments) {
  threadgroup Token chosen[kMaxTreeRows];
  for (int row = simd; row < args.tree->rows; row += kSimdgroups) {
    Candidate best;
    clear(best);
    for (int slice = lane; slice < args.slices; slice += kLanes) {
      device const Candidate& winner = args.candidates[row * args.slices + slice];
      consider(best, winner.value, winner.token);
    }
    agree(best);
    if (lane == 0) {
      chosen[row] = args.slices > 0 ? best.token : args.top.tokens[row * args.top.stride];
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // every row has chosen
  if (simd != 0 || lane != 0) return;

  const Choices choices = {chosen};
  const KfPath path = kf_accept(*args.tree, choices);
  args.path->length = path.length;
  for (int depth = 0; depth < kMaxTreeRows; ++depth) args.path->row[depth] = path.row[depth];
  args.path->next = path.next;
}
