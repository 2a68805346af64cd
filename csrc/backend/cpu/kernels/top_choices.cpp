#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr float kLowest = -3e38F;
constexpr int kLast = kTopChoices - 1;

void insert(TopChoices& top, Token token, float logit) {
  int place = kLast;
  for (; place > 0 && top.logit[place - 1] < logit; --place) {
    top.token[place] = top.token[place - 1];
    top.logit[place] = top.logit[place - 1];
  }
  top.token[place] = token;
  top.logit[place] = logit;
}

}  // namespace

void top_choices(const float* logits, int width, int choices, TopChoices& out) {
  for (int place = 0; place < kTopChoices; ++place) {
    out.token[place] = kNoToken;
    out.logit[place] = kLowest;
  }
  for (int at = 0; at < choices; at += kLanes) {
    if (max_of_lanes(load(logits + at, choices - at, kLowest)) <= out.logit[kLast]) continue;
    for (Token token = at; token < lesser(at + kLanes, choices); ++token) {
      if (logits[token] > out.logit[kLast]) insert(out, token, logits[token]);
    }
  }

  float highest = out.logit[0];
  for (int at = choices; at < width; ++at) highest = logits[at] > highest ? logits[at] : highest;
  Floats total = splat(0);
  Floats poison = splat(0);  // zero times a value that is not finite is not a number
  for (int at = 0; at < width; at += kLanes) {
    const Floats x = load(logits + at, width - at, kLowest);
    total = total + exp(x - splat(highest));
    poison = poison + x * splat(0);
  }
  out.log_total = highest + __builtin_logf(sum_of_lanes(total + poison));
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
