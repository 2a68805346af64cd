#include "engine/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.h"
#include "draft/prediction.h"

namespace kapitsa {
namespace {

constexpr int kTokensWorthACheckpoint = 32;
// A prompt that is sent again should recompute at most one in this many of its tokens, and at most
// a block of them. If its last snapshot lies further back, it gets one more just before its end.
constexpr int kTokensPerRepeat = 20;

}  // namespace

Sequence::Sequence(Request request, const Model& model, int context, SequenceCache empty)
    : cache(std::move(empty)),
      request_(std::move(request)),
      scope_(request_.cache_prompt ? CacheScope::salted(request_.cache_salt) : CacheScope::alone()),
      vocabulary_(model.vocabulary),
      tokens_(request_.prompt),
      limit_(std::min(
          context, count_of(tokens_) + std::min(context, request_.max_tokens.value_or(context)))),
      short_context_(model.short_context()),
      sampler_(request_),
      stops_(request_.stop),
      trim_space_(request_.trim_first_space) {
  choose_rope();
}

void Sequence::open_sessions(std::span<const std::shared_ptr<Drafter>> drafters) {
  if (!request_.speculate || request_.rows == 1) return;
  for (const auto& drafter : drafters) sessions.push_back(drafter->open());
  if (request_.prediction.empty()) return;
  require(drafters.size() < kMaxDrafters, "a prediction counts as a drafter, and at most ",
          kMaxDrafters, " can feed one tree");
  sessions.push_back(std::make_unique<PredictionSession>(request_.prediction));
}

void Sequence::begin_sessions(bool may_keep_text) {
  for (int drafter = 0; drafter < count_of(sessions); ++drafter) {
    sessions[drafter]->begin(
        {request_.prompt, request_.draft_prompts[drafter], &cache, scope_, may_keep_text});
  }
}

void Sequence::count_predicted() {
  if (request_.prediction.empty() || !drafting()) return;
  auto& session = dynamic_cast<PredictionSession&>(*sessions.back());
  session.catch_up(tokens_);
  output.progress.prediction_accepted = session.matched();
  output.progress.prediction_rejected = count_of(request_.prediction) - session.matched();
}

void Sequence::plan_checkpoints(std::vector<int> branch_points) {
  checkpoints_.clear();
  branch_points.insert(branch_points.end(), request_.boundaries.begin(), request_.boundaries.end());
  std::ranges::sort(branch_points);
  const int length = count_of(prefill_tokens());
  int last = cache.length();
  for (const int position : branch_points) {
    if (position >= last + kTokensWorthACheckpoint && position < length)
      checkpoints_.push_back(last = position);
  }
  if (length - last > std::clamp(length / kTokensPerRepeat, 1, kBlockTokens))
    checkpoints_.push_back(length - 1);
}

int Sequence::next_checkpoint() const {
  const auto next = std::ranges::upper_bound(checkpoints_, cache.length());
  return next != checkpoints_.end() ? *next : count_of(prefill_tokens());
}

KfPath Sequence::accept(const KfTree& tree, const Logits& logits, const KfPath* walked) {
  sampler_.announce(tree, logits, count_of(tokens_));
  const KfPath path = kf_accept(tree, [&](int row) {
    const TopChoices& top = logits.top[row];
    const int position = count_of(tokens_);
    require(std::isfinite(top.log_total), "the model's logits for position ", position,
            " are not finite");
    Token token = kNoToken;
    if (walked != nullptr) {
      const int next = tree.depth[row] + 1;
      token = next < walked->length ? tree.token[walked->row[next]] : walked->next;
      sampler_.count(token);
    } else {
      token = sampler_.sample(logits[row], top, position,
                              row < count_of(proposals()) ? &proposals()[row] : nullptr);
    }
    emit(token, logits[row], top);
    return reached_end() || outgrown() ? kNoToken : token;
  });
  count_predicted();
  return path;
}

void Sequence::emit(Token token, std::span<const float> logits, const TopChoices& top) {
  tokens_.push_back(token);
  output.tokens.push_back(token);
  if (request_.logprobs) {
    output.logprobs.push_back(sampler_.report(logits, top, token, *request_.logprobs));
  }
  output.finish = add_text(token);
  if (reached_end()) stops_.flush(output.text);
}

Finish Sequence::add_text(Token token) {
  if (std::ranges::count(request_.end_tokens, token) > 0 ||
      request_.stop_token_ids.contains(token)) {
    return Finish::kStop;
  }
  if (const auto stop = request_.special_stops.find(token); stop != request_.special_stops.end()) {
    output.stop = stop->second;
    return Finish::kStop;
  }
  std::string_view bytes = vocabulary_[token];
  if (!bytes.empty() && std::exchange(trim_space_, false) && bytes[0] == ' ')
    bytes.remove_prefix(1);
  if (count_of(tokens_) - count_of(request_.prompt) <= request_.min_tokens) {
    output.text += bytes;
  } else if (stops_.feed(bytes, output.text)) {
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
