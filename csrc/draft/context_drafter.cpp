#include "draft/context_drafter.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/numbers.h"
#include "draft/past_replies.h"
#include "draft/suffix_index.h"

namespace kapitsa {
namespace {

constexpr int kRecycledOrders = 3;
constexpr float kMatchPower = 1.3F;  // a match counts as its length to this power
constexpr int kMostChildren = 6;

// What speaks for one token.
struct Guess {
  Token token;
  int match = 0;       // the longest that it followed
  float evidence = 0;  // of all of its matches
  float recycled = 0;  // its probability among the target's earlier choices
  float probability = 0;
};

// What was found for the position as a whole.
struct Findings {
  int longest_match = 0;
  float evidence = 0;
  int order = 0;  // of the recycled choices
};

// A logistic regression, fitted to a 1.7B model's replies to the prompts of `kapitsa bench`. It
// only has to rank guesses: the budget learns what they are worth for the model at hand.
float probability_of(const Guess& guess, const Findings& all) {
  const auto log = [](auto value) { return std::log(static_cast<float>(value)); };
  const auto order = static_cast<float>(all.order);
  const float recycled = log(std::max(guess.recycled, 1e-3F));
  float odds = -1;
  if (guess.recycled > 0) odds += -1.19F + 0.25F * recycled + 0.62F * guess.recycled * (order - 1);
  if (guess.match > 0) {
    odds += 0.82F + 1.18F * log(guess.match) + 1.25F * log(guess.evidence / all.evidence);
    odds -= 0.47F * (guess.recycled > 0 ? recycled : order);
  } else {
    odds -= 0.64F * log(1 + all.longest_match);
  }
  return 1 / (1 + std::exp(-odds));
}

// The target's latest top choices after each ending of one to three tokens, by scope. 5 MB in all.
class RecycledChoices {
 public:
  struct Found {
    const TopChoices* top = nullptr;
    int order = 0;
  };

  void remember(uint64_t scope, std::span<const Token> ending, const TopChoices& top) {
    for (int order = 1; order <= std::min(kRecycledOrders, count_of(ending)); ++order) {
      const uint64_t key = mix(scope, hash_ending(ending, order));
      slots_[key % kSlots] = {key, top};
    }
  }

  Found recall(uint64_t scope, std::span<const Token> ending) const {
    for (int order = std::min(kRecycledOrders, count_of(ending)); order > 0; --order) {
      const uint64_t key = mix(scope, hash_ending(ending, order));
      if (slots_[key % kSlots].key == key) return {&slots_[key % kSlots].top, order};
    }
    return {};
  }

 private:
  static constexpr size_t kSlots = 1 << 16;
  struct Slot {
    uint64_t key;
    TopChoices top;
  };
  std::vector<Slot> slots_ = std::vector<Slot>(kSlots);
};

class ContextSession final : public DraftSession {
 public:
  ContextSession(RecycledChoices& recycled, PastReplies& past) : recycled_(recycled), past_(past) {}
  ContextSession(const ContextSession&) = delete;
  ContextSession& operator=(const ContextSession&) = delete;
  ~ContextSession() override {
    if (count_of(kept_) > kept_prompt_) past_.add(scope_, kept_, kept_prompt_);
  }

  void begin(const DraftPrompt& prompt) override {
    scope_ = prompt.scope.key;
    keeps_ = prompt.may_keep_text;
    kept_prompt_ = std::min(count_of(prompt.tokens), SuffixIndex::kLongestMatch);
    kept_from_ = count_of(prompt.tokens) - kept_prompt_;
  }

  void catch_up(std::span<const Token> tokens) override { index_.extend(tokens); }

  void expand(const Expansion& expansion) override {
    const std::span<const Token> tokens = expansion.tokens;
    for (const int node : expansion.nodes) {
      expansion.candidates.path_to(node, ending_);
      const auto tail = tokens.last(std::min(count_of(tokens), SuffixIndex::kLongestMatch));
      ending_.insert(ending_.begin(), tail.begin(), tail.end());

      guesses_.clear();
      Findings findings = guess_from_matches(tokens);
      findings.order = guess_from_recycled(expansion.steering, expansion.child_position(node));
      for (Guess& guess : guesses_) guess.probability = probability_of(guess, findings);
      const auto kept = guesses_.begin() + std::min(kMostChildren, count_of(guesses_));
      std::ranges::partial_sort(guesses_, kept, std::greater(), &Guess::probability);
      for (auto guess = guesses_.begin(); guess != kept; ++guess) {
        expansion.offer(node, guess->token, guess->probability);
      }
    }
  }

  // The accepted rows go last, so that theirs are the choices that stay.
  void commit(const Commit& commit) override {
    for (int row = commit.tree.rows - 1; row > 0; --row) recycle(commit, row);
    for (int depth = 0; depth < commit.path.length; ++depth)
      recycle(commit, commit.path.row[depth]);
    if (!keeps_) return;
    const auto fresh = commit.tokens.subspan(kept_from_ + kept_.size());
    kept_.insert(kept_.end(), fresh.begin(), fresh.end());
  }

 private:
  Guess& guess_for(Token token) {
    const auto found = std::ranges::find(guesses_, token, &Guess::token);
    return found != guesses_.end() ? *found : guesses_.emplace_back(Guess{token});
  }

  Findings guess_from_matches(std::span<const Token> tokens) {
    index_.find(tokens, ending_, matches_);
    if (keeps_) past_.find(scope_, ending_, matches_);
    Findings findings;
    for (const auto [next, length] : matches_) {
      const float evidence = std::pow(static_cast<float>(length), kMatchPower);
      Guess& guess = guess_for(next);
      guess.match = std::max(guess.match, length);
      guess.evidence += evidence;
      findings.longest_match = std::max(findings.longest_match, length);
      findings.evidence += evidence;
    }
    return findings;
  }

  // Returns how many tokens the recycled choices followed.
  int guess_from_recycled(const Steering& steering, int position) {
    const auto [top, order] = recycled_.recall(scope_, ending_);
    if (top == nullptr) return 0;
    const auto probabilities = steering.probabilities(scores_of(*top), position);
    for (int place = 0; place < kTopChoices && top->token[place] != kNoToken; ++place) {
      guess_for(top->token[place]).recycled = probabilities[place];
    }
    return order;
  }

  void recycle(const Commit& commit, int row) {
    std::array<Token, kRecycledOrders> ending = {};
    int start = kRecycledOrders;
    for (int at = row; at >= 0 && start > 0; at = commit.tree.parent[at]) {
      ending[--start] = commit.tree.token[at];
    }
    int history = count_of(commit.tokens) - commit.path.length - 1;
    while (history > 0 && start > 0) ending[--start] = commit.tokens[--history];
    recycled_.remember(scope_, std::span(ending).subspan(start), commit.top[row]);
  }

  RecycledChoices& recycled_;
  PastReplies& past_;
  uint64_t scope_ = 0;
  bool keeps_ = false;
  std::vector<Token> kept_;  // for past_: the end of the prompt, and the reply
  int kept_from_ = 0;
  int kept_prompt_ = 0;
  SuffixIndex index_;
  std::vector<Token> ending_;
  std::vector<SuffixIndex::Match> matches_;
  std::vector<Guess> guesses_;
};

class ContextDrafter final : public Drafter {
 public:
  std::unique_ptr<DraftSession> open() override {
    return std::make_unique<ContextSession>(recycled_, past_);
  }

 private:
  RecycledChoices recycled_;
  PastReplies past_;
};

}  // namespace

std::shared_ptr<Drafter> make_context_drafter() { return std::make_shared<ContextDrafter>(); }

}  // namespace kapitsa
