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

// As in engine/sampler.cpp. `times` is kNone for a token that not even the prompt has.
inline float penalized(constant PenaltiesView& penalties, float logit, int times) {
  if (times >= 0)
    logit = logit > 0.0f ? logit / penalties.repetition : logit * penalties.repetition;
  return times > 0 ? logit - fma(float(times), penalties.frequency, penalties.presence) : logit;
}

// A threadgroup copies a slice (x) of a row (y), with the penalties.
KERNEL(penalize, PenaltyArguments) {
  threadgroup int times[kPenaltySlice];
  const int own = simd * kLanes + lane;
  const int first = int(group.x) * kPenaltySlice;
  const int size = min(int(kPenaltySlice), args.out.width - first);
  for (int at = own; at < size; at += kThreads) times[at] = kNone;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // no token is used so far
  for (int index = own; index < args.penalties.count; index += kThreads) {
    const int at = args.penalties.used[index].token - first;
    if (at >= 0 && at < size) times[at] = args.penalties.used[index].times;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // those before the tree are counted
  for (int row = group.y; own == 0 && row > 0; row = args.tree->parent[row]) {
    const int at = args.tree->token[row] - first;
    if (at >= 0 && at < size) times[at] = max(times[at], 0) + 1;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // and those on the row's path

  for (int at = own; at < size; at += kThreads) {
    const float logit = row_of(args.logits, group.y)[first + at];
    row_of(args.out, group.y)[first + at] = penalized(args.penalties, logit, times[at]);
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

// As Sampler::cutoff: the lowest of these few logits that the filters let through.
inline float cutoff(constant GuessArguments& args) {
  device const float* logits = args.top.logits;
  float total = 0.0f;
  for (int place = 0; place < args.top.count; ++place) {
    total += softmax_weight((logits[place] - logits[0]) / args.temperature, 0.0f);
  }
  float above = 1.0f;
  for (int place = 1; place < args.top.count; ++place) {
    const float weight = softmax_weight((logits[place] - logits[0]) / args.temperature, 0.0f);
    const bool beyond_nucleus = args.top_p < 1.0f && above >= args.top_p * total;
    if (place == args.top_k || beyond_nucleus || weight < args.min_p) return logits[place - 1];
    above += weight;
  }
  return kLowest;
}

// Called by all lanes of a simdgroup.
inline int times_used(constant PenaltiesView& penalties, Token token, int lane) {
  int found = 0;
  for (int index = lane; index < penalties.count; index += kLanes) {
    if (penalties.used[index].token == token) found = penalties.used[index].times - kNone;
  }
  return simd_sum(found) + kNone;
}

// One simdgroup finds the favourite of Steering::probabilities. Any other guess would start a
// branch that the host does not want, and cost a further wait.
KERNEL(guess, GuessArguments) {
  const uint64_t key = noise_key(args.seed, args.position);
  const float least = cutoff(args);
  Candidate best;
  clear(best);
  for (int place = 0; place < args.top.count && args.top.tokens[place] != kNoToken; ++place) {
    const Token token = args.top.tokens[place];
    const float logit = args.top.logits[place];
    const float score =
        fma(args.temperature, gumbel_noise(kapitsa::mix(key, uint64_t(token))),
            penalized(args.penalties, logit, times_used(args.penalties, token, lane)));
    consider(best, logit < least ? score - args.filtered_out : score, token);
  }
  if (lane == 0) *args.out = best.token;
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
