#include "engine/request.h"

#include "base/check.h"
#include "model/vocabulary.h"

namespace kapitsa {
namespace {

constexpr double kMostPenalty = 100;
constexpr size_t kLongestSalt = 4096;

// Written so that a value that is not a number fails too.
template <typename T>
void check_range(const char* name, T value, T least, T most) {
  require(value >= least && value <= most, name, " must be from ", least, " to ", most, ", not ",
          value);
}

}  // namespace

void Request::check(int vocabulary, int context, bool has_drafters) const {
  require(!prompt.empty(), "the prompt is empty");
  require(std::ssize(prompt) < context, "the prompt is too long: its ", prompt.size(),
          " tokens leave no room for a reply in a context of ", context);
  check_tokens(prompt, vocabulary);
  require(std::ssize(prediction) <= context, "the prediction is too long: ", prediction.size(),
          " tokens in a context of ", context);
  check_tokens(prediction, vocabulary);

  check_range("temperature", sampling.temperature, 0.0, 1e6);
  require(sampling.top_k >= 0, "top_k must be 0 (off) or more, not ", sampling.top_k);
  require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p must be above 0 and at most 1, not ",
          sampling.top_p);
  check_range("min_p", sampling.min_p, 0.0, 1.0);
  check_range("repetition_penalty", sampling.repetition_penalty, 1 / kMostPenalty, kMostPenalty);
  check_range("presence_penalty", sampling.presence_penalty, -kMostPenalty, kMostPenalty);
  check_range("frequency_penalty", sampling.frequency_penalty, -kMostPenalty, kMostPenalty);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_range("each token id in logit_bias", token, 0, vocabulary - 1);
    check_range("each value in logit_bias", bias, -kMostBias, kMostBias);
  }
  for (const Token token : stop_token_ids) {
    check_range("each item of stop_token_ids", token, 0, vocabulary - 1);
  }

  if (max_tokens) require(*max_tokens >= 1, "max_tokens must be at least 1, not ", *max_tokens);
  require(min_tokens >= 0, "min_tokens must be 0 or more, not ", min_tokens);
  if (max_tokens) {
    require(min_tokens <= *max_tokens, "min_tokens must be at most max_tokens, which is ",
            *max_tokens, ", not ", min_tokens);
  }
  if (logprobs) check_range("logprobs", *logprobs, 0, kMostLogprobs);
  if (rows) check_range("rows", *rows, 1, kMaxTreeRows);
  if (rows && *rows > 1) {
    require(speculate && (has_drafters || !prediction.empty()), "rows=", *rows,
            " needs speculation, but ", speculate ? "there is no drafter" : "it is turned off");
  }
  require(cache_salt.size() <= kLongestSalt, "cache_salt may have at most ", kLongestSalt,
          " bytes, not ", cache_salt.size());
  for (const std::string& text : stop) require(!text.empty(), "a stop string must not be empty");
}

}  // namespace kapitsa
