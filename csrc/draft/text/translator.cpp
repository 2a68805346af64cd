#include "draft/text/translator.h"

#include <algorithm>
#include <cmath>

namespace kapitsa {
namespace {

constexpr float kLeastBranch = 0.003F;
constexpr float kUnnatural = 0.02F;  // how often a target splits a text against its tokenizer
constexpr int kHealedTokens = 4;
constexpr float kMostLogRatio = 30;
constexpr int kMostCompletions = 4;
constexpr float kCompletionDecay = 0.98F;

}  // namespace

Scores Translator::scores(const ScoredTree& rows, Ends ends, Token last) {
  rows_ = &rows;
  const int row = ends.before_word;
  text_ = vocabularies_.target.bytes(last);
  known_ = text_.size();
  shares_.clear();
  total_ = 1;
  float weight = 1;
  if (ends.alone >= 0 && ends.alone != row) {
    const float odds = rows_->log_probability(ends.alone) - rows_->log_probability(row);
    weight = 1 / (1 + std::exp(std::clamp(odds, -kMostLogRatio, kMostLogRatio)));
    follow_children(ends.alone, 1 - weight);
  }
  follow_children(row, weight);
  heal(row, weight);

  const auto kept = shares_.begin() + std::min(kTopChoices, count_of(shares_));
  std::ranges::partial_sort(shares_, kept, std::greater(), &Share::weight);
  // On the scale of the drafter's logits, which a repetition penalty multiplies.
  const float log_total = rows_->top(row).log_total;
  tokens_.clear();
  logits_.clear();
  for (auto share = shares_.begin(); share != kept; ++share) {
    tokens_.push_back(share->token);
    logits_.push_back(log_total + std::log(share->weight / std::max(total_, share->weight)));
  }
  return {tokens_, logits_, log_total};
}

// A word is likely to follow a newline, and some tokenizers then split the blanks in another way.
Translator::Split Translator::split() {
  const Split alone = split(text_);
  if (!alone.open || !text_.ends_with('\n')) return alone;
  const Split followed = split(text_ + 'a');
  const bool within = known_ + vocabularies_.target.bytes(followed.token).size() <= text_.size();
  return followed.natural && within ? Split{followed.token, true, true} : alone;
}

Translator::Split Translator::split(std::string_view text) {
  const TextEncoder& target = vocabularies_.target;
  size_t start = 0;
  size_t end = target.word(text);
  for (; end <= known_; end += target.word(text.substr(end))) start = end;
  const bool open = end == text.size();

  pieces_.clear();
  target.encode_word(text.substr(start, end - start), pieces_);
  for (const Token piece : pieces_) {
    if (start == known_) return {piece, true, open};
    start += std::max<size_t>(1, target.bytes(piece).size());
  }
  pieces_.clear();
  target.encode_word(text.substr(known_, end - known_), pieces_);
  return {pieces_[0], false, open};
}

// Passes a row's weight on to the drafter's tokens after it, and returns how much they took. The
// drafter's special tokens have no bytes, and take none.
float Translator::follow_children(int row, float weight) {
  const TopChoices& top = rows_->top(row);
  float passed = 0;
  for (int place = 0; place < kTopChoices; ++place) {
    const std::string_view bytes = vocabularies_.own.bytes(top.token[place]);
    const float share = weight * std::exp(top.logit[place] - top.log_total);
    if (bytes.empty() || !(share >= kLeastBranch)) continue;
    text_ += bytes;
    follow(row, top.token[place], share);
    text_.resize(text_.size() - bytes.size());
    passed += share;
  }
  return passed;
}

// text_ ends with the bytes of `token`, which follows `row`.
void Translator::follow(int row, Token token, float weight) {
  const Split found = split();
  const int child = found.open ? rows_->child(row, token) : -1;
  if (child >= 0) weight -= follow_children(child, weight);
  credit(found, weight, found.open && child < 0);
}

// The target may have stopped inside a token of the drafter's. So the tokens that would replace the
// last few, and go on beyond them, are guesses too.
void Translator::heal(int row, float weight) {
  const KfTree& tree = rows_->tree();
  std::string start;
  float replaced = -std::log(weight);
  for (int count = 0; count < kHealedTokens && row != rows_->root(); ++count) {
    const int parent = tree.parent[row];
    start.insert(0, vocabularies_.own.bytes(tree.token[row]));
    replaced += rows_->log_probability(parent, tree.token[row]);
    std::vector<Share> longer;
    for (const Token token : vocabularies_.own_by_prefix.longer_than(start, tree.token[row])) {
      const float ratio = rows_->log_probability(parent, token) - replaced;
      if (ratio > std::log(kLeastBranch)) longer.push_back({token, ratio});
    }
    const auto kept = longer.begin() + std::min(kTopChoices, count_of(longer));
    std::ranges::partial_sort(longer, kept, std::greater(), &Share::weight);
    for (auto share = longer.begin(); share != kept; ++share) {
      text_ += vocabularies_.own.bytes(share->token).substr(start.size());
      if (split().natural) {
        const float added = std::exp(std::min(share->weight, kMostLogRatio));
        total_ += added;
        follow(parent, share->token, added);
      }
      text_.resize(known_);
    }
    row = parent;
  }
}

// Where the drafter has not looked further, the target's past says how the bytes may be completed.
void Translator::credit(const Split& split, float weight, bool complete) {
  if (!split.natural) {
    total_ -= (1 - kUnnatural) * weight;
    return add(split.token, kUnnatural * weight);
  }
  const auto found = complete ? completions_.find(text_.substr(known_)) : completions_.end();
  if (found != completions_.end()) {
    float uses = 1;
    for (const Share& each : found->second) uses += each.weight;
    weight /= uses;
    for (const Share& each : found->second) add(each.token, weight * each.weight);
  }
  add(split.token, weight);
}

void Translator::add(Token token, float weight) {
  if (token == kNoToken || !(weight > 0)) return;
  const auto found = std::ranges::find(shares_, token, &Share::token);
  (found != shares_.end() ? *found : shares_.emplace_back(Share{token, 0})).weight += weight;
}

void Translator::count(Token token) {
  pieces_.clear();
  vocabularies_.own.encode(vocabularies_.target.bytes(token), pieces_);
  std::string start;
  for (const Token piece : pieces_) {
    start += vocabularies_.own.bytes(piece);
    std::vector<Share>& uses = completions_[start];
    for (Share& each : uses) each.weight *= kCompletionDecay;
    if (const auto found = std::ranges::find(uses, token, &Share::token); found != uses.end()) {
      found->weight += 1;
    } else if (count_of(uses) < kMostCompletions) {
      uses.push_back({token, 1});
    } else {
      *std::ranges::min_element(uses, {}, &Share::weight) = {token, 1};
    }
  }
}

}  // namespace kapitsa
