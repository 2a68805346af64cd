#include "api/kv_loss.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <vector>

#include "base/mix.h"
#include "draft/text/text_encoder.h"
#include "engine/scorer.h"

namespace kapitsa::api {
namespace {

constexpr int kMeasuredTokens = 384;
constexpr int kMeasuredChunk = 32;
constexpr float kNudge = 1 + 0x1p-9F;  // far too little to change what a model means to say

// Prose and code, with an end that is hard to predict without looking back.
constexpr std::string_view kMeasuredText =
    R"(The ferry to Skarvoy leaves the north pier at 6:40 and takes ninety minutes in calm weather. In winter the crossing is often cancelled, so the island's only shop keeps three weeks of flour, diesel and tinned fish in a shed behind the school. The shopkeeper used to count the stock by hand every Friday. Last autumn her nephew wrote her a small program:

def days_left(stock, daily_use):
    """How long each item lasts, shortest first."""
    days = {name: stock[name] / use for name, use in daily_use.items() if use > 0}
    return sorted(days.items(), key=lambda item: item[1])

stock = {"flour": 420, "diesel": 1800, "fish": 260}
daily_use = {"flour": 18, "diesel": 95, "fish": 11}

It showed that the diesel would run out first, four days before the flour. Nobody had expected that, because the tank looks enormous beside the sacks. The council met in the school and argued for most of an evening. Some wanted a second tank, which would cost as much as a new roof. Others pointed out that the generator only runs when the wind drops, and that the ferry is only cancelled when it blows.

Question: Which item is likely to run out first during a long storm, and why might the program be wrong?

Answer: The program assumes that the daily use is the same in all weather. During a storm the generator stands still, so less diesel is burned than the 95 litres in the table. The flour would then be the first to go, after about 23 days, unless people stay at home and bake more than usual.)";

// A model without a tokenizer gets arbitrary ids.
std::vector<Token> measured_tokens(const Model& model, std::span<const Token> start) {
  std::vector<Token> tokens(start.begin(), start.end());
  if (model.vocabulary.size() > 0) {
    TextEncoder(model.vocabulary, model.choosable_tokens()).encode(kMeasuredText, tokens);
  }
  const int length = std::min(kMeasuredTokens, model.spec.context);
  const int least = count_of(tokens) > length / 2 ? 0 : length;
  while (count_of(tokens) < least) {
    tokens.push_back(static_cast<Token>(mix(0, tokens.size()) % model.choosable_tokens()));
  }
  tokens.resize(std::min(count_of(tokens), length));
  return tokens;
}

// Of the second row's softmax from the first's.
double divergence(std::span<const float> exact, std::span<const float> rounded) {
  const double highest = std::ranges::max(exact);
  const double rounded_highest = std::ranges::max(rounded);
  double total = 0;
  double rounded_total = 0;
  double sum = 0;
  for (size_t token = 0; token < exact.size(); ++token) {
    const double logit = exact[token] - highest;
    const double rounded_logit = rounded[token] - rounded_highest;
    const double weight = std::exp(logit);
    total += weight;
    rounded_total += std::exp(rounded_logit);
    sum += weight * (logit - rounded_logit);
  }
  return sum / total + std::log(rounded_total / total);
}

std::shared_ptr<const Model> with_kv(const Model& model, KvType type, float nudge = 1) {
  auto copy = std::make_shared<Model>(model);  // which shares the weights
  copy->set_kv_type(type);
  copy->embedding_scale *= nudge;
  return copy;
}

}  // namespace

double measure_kv_loss(const Model& model, const std::shared_ptr<Backend>& backend,
                       std::span<const Token> start, const std::function<void()>& poll) {
  const std::vector<Token> tokens = measured_tokens(model, start);
  const int unscored = count_of(tokens) / 4;
  Scorer exact(with_kv(model, KvType::kF16), backend);
  Scorer rounded(with_kv(model, KvType::kQ8), backend);
  Scorer control(with_kv(model, KvType::kF16, kNudge), backend);
  double sum = 0;
  for (int done = 0; done < count_of(tokens); done += kMeasuredChunk) {
    if (poll) poll();
    const int count = std::min(kMeasuredChunk, count_of(tokens) - done);
    const int wanted = std::clamp(done + count - unscored, 0, count);
    const auto chunk = std::span(tokens).subspan(done, count);
    const Logits first = exact.read(chunk, wanted);
    const Logits second = rounded.read(chunk, wanted);
    const Logits third = control.read(chunk, wanted);
    for (int row = 0; row < wanted; ++row) {
      sum += divergence(first[row], second[row]) - divergence(first[row], third[row]);
    }
  }
  return sum / (count_of(tokens) - unscored);
}

}  // namespace kapitsa::api
