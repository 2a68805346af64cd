#include "engine/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"

namespace kapitsa {
namespace {

constexpr int kTokensWorthAPause = 32;
constexpr int kTokensPerRepeat = 20;  // the same prompt again computes at most one in this many

}  // namespace

Sequence::Sequence(Request request, const Vocabulary& vocabulary, int context, SequenceCache empty)
    : cache(std::move(empty)),
      request_(std::move(request)),
      vocabulary_(vocabulary),
      tokens_(request_.prompt),
      reading_end_(count_of(tokens_)),
      limit_(std::min(
          context, count_of(tokens_) + std::min(context, request_.max_tokens.value_or(context)))),
      sampler_(request_),
      stops_(request_.stop),
      trim_space_(request_.trim_first_space) {}

void Sequence::plan_pauses(int parting) {
  std::vector<int> wanted = request_.boundaries;
  wanted.push_back(parting);
  std::ranges::sort(wanted);
  const int length = reading_end_;
  int last = cache.length();
  for (const int position : wanted) {
    if (position >= last + kTokensWorthAPause && position < length)
      pauses_.push_back(last = position);
  }
  if (length - last > std::max(1, length / kTokensPerRepeat)) pauses_.push_back(length - 1);
}

int Sequence::next_pause() const {
  const auto next = std::ranges::upper_bound(pauses_, cache.length());
  return next != pauses_.end() ? *next : reading_end_;
}

// The anchor is left to a round, so that each later token still comes from one.
void Sequence::plan_rereading() {
  reading_end_ = std::max(count_of(request_.prompt), count_of(tokens_) - 1);
  pauses_.clear();
  resumed_ = true;
  rereads_reply_ = tokens_.size() > request_.prompt.size();
}

KfPath Sequence::accept(const KfTree& tree, const Logits& logits, const KfPath* walked) {
  return kf_accept(tree, [&](int row) {
    const TopChoices& top = logits.top[row];
    const int position = count_of(tokens_);
    require(std::isfinite(top.log_total), "the model's logits for position ", position,
            " are not finite");
    Token token = kNoToken;
    if (walked != nullptr) {
      const int next = tree.depth[row] + 1;
      token = next < walked->length ? tree.token[walked->row[next]] : walked->next;
    } else {
      token = sampler_.sample(logits[row], top, position,
                              sampled_chain ? sampled_chain->after(row) : nullptr);
    }
    emit(token, logits[row], top);
    return finished() ? kNoToken : token;
  });
}

void Sequence::emit(Token token, std::span<const float> logits, const TopChoices& top) {
  tokens_.push_back(token);
  output.tokens.push_back(token);
  if (request_.logprobs) {
    output.logprobs.push_back(sampler_.report(logits, top, token, *request_.logprobs));
  }
  output.finish = add_text(token);
  if (finished()) stops_.flush(output.text);
}

Finish Sequence::add_text(Token token) {
  if (std::ranges::count(request_.end_tokens, token) > 0) return Finish::kStop;
  if (const auto stop = request_.special_stops.find(token); stop != request_.special_stops.end()) {
    output.stop = stop->second;
    return Finish::kStop;
  }
  std::string_view bytes = vocabulary_[token];
  if (!bytes.empty() && std::exchange(trim_space_, false) && bytes[0] == ' ')
    bytes.remove_prefix(1);
  if (stops_.feed(bytes, output.text)) {
    output.stop = stops_.matched();
    return Finish::kStop;
  }
  return tokens_left() == 0 ? Finish::kLength : Finish::kNotYet;
}

Output Sequence::take_output() {
  Output next;
  next.finish = output.finish;
  next.stop = output.stop;
  next.progress = output.progress;
  return std::exchange(output, std::move(next));
}

}  // namespace kapitsa
