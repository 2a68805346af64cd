#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

void insert(const Ranking& top, Token token, float logit) {
  int place = top.count - 1;
  for (; place > 0 && top.logits[place - 1] < logit; --place) {
    top.tokens[place] = top.tokens[place - 1];
    top.logits[place] = top.logits[place - 1];
  }
  top.tokens[place] = token;
  top.logits[place] = logit;
}

}  // namespace

void rank(const float* logits, int width, int choices, const Ranking& out) {
  for (int place = 0; place < out.count; ++place) {
    out.tokens[place] = kNoToken;
    out.logits[place] = kLowest;
  }
  const float& least = out.logits[out.count - 1];
  for (int at = 0; at < choices; at += kLanes) {
    if (max_of_lanes(load(logits + at, choices - at, kLowest)) <= least) continue;
    for (Token token = at; token < lesser(at + kLanes, choices); ++token) {
      if (logits[token] > least) insert(out, token, logits[token]);
    }
  }

  float highest = out.logits[0];
  for (int at = choices; at < width; ++at) highest = logits[at] > highest ? logits[at] : highest;
  Floats total = splat(0);
  Floats poison = splat(0);  // zero times a value that is not finite is not a number
  for (int at = 0; at < width; at += kLanes) {
    const Floats x = load(logits + at, width - at, kLowest);
    total = total + exp(x - splat(highest));
    poison = poison + x * splat(0);
  }
  *out.log_totals = highest + __builtin_logf(sum_of_lanes(total + poison));
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
