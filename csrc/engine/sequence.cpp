#include "engine/sequence.h"

#include <algorithm>
#include <utility>

namespace kapitsa {

Sequence::Sequence(Request request, const Vocabulary& vocabulary, int context, SequenceCache empty)
    : cache(std::move(empty)),
      request_(std::move(request)),
      vocabulary_(vocabulary),
      tokens_(request_.prompt),
      limit_(std::min(
          context, count_of(tokens_) + std::min(context, request_.max_tokens.value_or(context)))),
      sampler_(request_.sampling, request_.prompt),
      stops_(request_.stop),
      trim_space_(request_.trim_first_space) {}

Token Sequence::emit(std::span<const float> logits, const TopChoices& top) {
  const Token token = sampler_.sample(logits, top, count_of(tokens_));
  tokens_.push_back(token);
  output.tokens.push_back(token);
  if (request_.logprobs) {
    output.logprobs.push_back(sampler_.report(logits, top, token, *request_.logprobs));
  }
  output.finish = add_text(token);
  if (finished()) stops_.flush(output.text);
  return token;
}

Finish Sequence::add_text(Token token) {
  if (std::ranges::count(request_.end_tokens, token) > 0) return Finish::kStop;
  std::string_view bytes = vocabulary_[token];
  if (!bytes.empty() && std::exchange(trim_space_, false) && bytes[0] == ' ')
    bytes.remove_prefix(1);
  if (stops_.feed(bytes, output.text)) return Finish::kStop;
  return tokens_left() == 0 ? Finish::kLength : Finish::kNotYet;
}

Output Sequence::take_output() {
  Output next;
  next.finish = output.finish;
  next.progress = output.progress;
  return std::exchange(output, std::move(next));
}

}  // namespace kapitsa
