#include "draft/text/text_drafter.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "draft/draft_history.h"
#include "draft/frequent_tokens.h"
#include "draft/shared_pass.h"
#include "draft/text/transcript.h"

namespace kapitsa {
namespace {

constexpr int kRevisedLevels = 3;  // a character may take four steps
constexpr int kCountedPromptTokens = 1024;
constexpr size_t kMostScopes = 16;

class TextDrafter final : public Drafter {
 public:
  TextDrafter(std::shared_ptr<const VocabularyPair> vocabularies,
              std::shared_ptr<const Model> draft, const std::shared_ptr<Backend>& backend,
              bool frequent_only)
      : vocabularies_(std::move(vocabularies)),
        pool_(backend, draft->kv_groups),
        decoder_(std::move(draft), backend),
        frequent_only_(frequent_only) {}

  std::unique_ptr<DraftSession> open() override;
  void run_step(std::span<const Expansion> expansions, bool first) override;
  int64_t session_bytes(int64_t tokens) const override {
    return DraftHistory::bytes(decoder_.model(), pool_, tokens);
  }

  // A session compares its own tokens with a new prompt's, so it serves at any length.
  Memory memory() const override { return Memory::kRewinds; }

 private:
  friend class TextSession;

  std::shared_ptr<const VocabularyPair> vocabularies_;
  KvPool pool_;
  Decoder decoder_;
  bool frequent_only_;
  std::vector<Scratch> logits_;  // for each pass of a round
  int passes_ = 0;
  PerScope<Translator> translators_{kMostScopes};  // each learns from the texts that it sees
};

// The transcript's last token is run again in each round, because its logits say how else the last
// word could go on.
class TextSession final : public DraftSession {
 public:
  TextSession(TextDrafter& drafter, DraftHistory history)
      : drafter_(drafter),
        vocabularies_(*drafter.vocabularies_),
        decoder_(drafter.decoder_),
        transcript_(vocabularies_.own),
        history_(std::move(history)) {}

  void begin(const DraftPrompt& prompt) override {
    translator_ = drafter_.translators_.of(prompt.scope, vocabularies_);
    prompt_length_ = followed_ = count_of(prompt.tokens);
    tokens_.assign(prompt.own.begin(), prompt.own.end());
    check_tokens(tokens_, decoder_.model().spec.vocabulary);
    if (tokens_.empty()) vocabularies_.own.encode(text_of(prompt.tokens), tokens_);
    transcript_.restart(tokens_);
    history_.show(transcript_.tokens());
    for (const Token token : prompt.tokens.last(std::min(kCountedPromptTokens, followed_))) {
      translator_->count(token);
    }
  }

  int unread() const override { return count_of(history_.unread()); }

  void catch_up(std::span<const Token> tokens) override {
    rows_.clear();
    follow(tokens);
    history_.show(transcript_.tokens());
    history_.catch_up(count_of(tokens), prompt_length_);
  }

  std::span<const Token> own_tokens() const { return transcript_.tokens(); }

  void join(SharedPass& pass, const Expansion& expansion) {
    share_ = {};
    if (history_.unread().empty()) return;  // the text has only special tokens so far
    const int first_new = rows_.tree().rows;
    if (first_new == 0) {
      rows_.restart(history_.unread());
      ends_.clear();
    }
    ends_.resize(expansion.candidates.size());
    for (const int node : expansion.nodes) {
      expansion.candidates.path_to(node, tokens_);
      ends_[node] = insert(transcript_.last_word() + text_of(tokens_));
    }
    if (rows_.unscored() == 0) return;
    share_ = pass.add(history_.pass(rows_.tree(), first_new), rows_.unscored());
  }

  void keep(const Logits& logits) {
    if (share_.count > 0) rows_.keep(share_.of(logits));
  }

  void expand(const Expansion& expansion) override {
    if (rows_.tree().rows == 0) return;
    for (const int node : with_ancestors(expansion)) offer_children(expansion, node);
  }

  void commit(const Commit& commit) override {
    follow(commit.tokens);
    history_.commit(transcript_.tokens(), rows_.tree());
    rows_.clear();
  }

  std::unique_ptr<DraftSession> fork(int /*length*/) override {
    return std::make_unique<TextSession>(drafter_, history_.fork());
  }

  void list(MemoryRegions& regions) const override { history_.list(regions); }
  void save(ArchiveWriter& archive) override { history_.save(archive); }
  void load(ArchiveReader& archive) override { history_.load(archive); }

 private:
  std::string text_of(std::span<const Token> target_tokens) const {
    std::string text;
    for (const Token token : target_tokens) text += vocabularies_.target.bytes(token);
    return text;
  }

  void follow(std::span<const Token> tokens) {
    if (count_of(tokens) <= followed_) return;
    const auto fresh = tokens.subspan(std::exchange(followed_, count_of(tokens)));
    for (const Token token : fresh) translator_->count(token);
    transcript_.append(text_of(fresh));
  }

  Translator::Ends insert(const std::string& text) {
    const TextEncoder& own = vocabularies_.own;
    tokens_.clear();
    own.encode(text, tokens_);
    const int alone = rows_.insert(tokens_);
    // A trailing space becomes part of the next word's token, which Translator::heal handles.
    if (!text.ends_with('\n') && !text.ends_with('\t')) return {alone, alone};
    tokens_.clear();
    own.encode(text + 'a', tokens_);
    if (tokens_.empty() || own.bytes(tokens_.back()) != "a") return {alone, alone};
    return {rows_.insert(std::span(tokens_).first(tokens_.size() - 1)), alone};
  }

  // What follows a node may show that the node is only the start of a longer token.
  static std::vector<int> with_ancestors(const Expansion& expansion) {
    std::vector<int> nodes;
    for (int node : expansion.nodes) {
      for (int level = 0; level <= kRevisedLevels && node >= 0; ++level) {
        if (std::ranges::count(nodes, node) == 0) nodes.push_back(node);
        node = expansion.candidates[node].parent;
      }
    }
    return nodes;
  }

  void offer_children(const Expansion& expansion, int node) {
    if (ends_[node].before_word < 0) return;
    const Scores scores = translator_->scores(rows_, ends_[node], expansion.candidates[node].token);
    expansion.candidates.withdraw(node, expansion.drafter);
    if (!scores.tokens.empty()) expansion.offer(node, scores, std::numeric_limits<int>::max());
  }

  TextDrafter& drafter_;
  const VocabularyPair& vocabularies_;
  Decoder& decoder_;
  std::shared_ptr<Translator> translator_;
  Transcript transcript_;
  DraftHistory history_;
  int prompt_length_ = 1;  // these two in the target's tokens
  int followed_ = 0;
  ScoredTree rows_;
  SharedPass::Share share_;             // of the latest step
  std::vector<Translator::Ends> ends_;  // by node
  std::vector<Token> tokens_;
};

std::unique_ptr<DraftSession> TextDrafter::open() {
  return std::make_unique<TextSession>(*this, DraftHistory(decoder_, pool_));
}

void TextDrafter::run_step(std::span<const Expansion> expansions, bool first) {
  if (first) passes_ = 0;
  SharedPass pass;
  for (const Expansion& each : expansions) each.own<TextSession>().join(pass, each);
  if (pass.empty()) return;
  const auto text_of = [](const Expansion& each) { return each.own<TextSession>().own_tokens(); };
  const int scored =
      frequent_only_ ? frequent_tokens(expansions, text_of, decoder_.model().vocabulary) : 0;
  if (passes_ == count_of(logits_)) logits_.emplace_back(decoder_.backend());
  Wanted wanted = pass.wanted(scored);
  wanted.logits = &logits_[passes_++];
  const Logits logits = decoder_.start(pass.segments(), pass.tokens(), wanted);
  decoder_.backend().finish();
  for (const Expansion& each : expansions) each.own<TextSession>().keep(logits);
}

}  // namespace

std::shared_ptr<Drafter> make_text_drafter(std::shared_ptr<const VocabularyPair> vocabularies,
                                           std::shared_ptr<const Model> draft,
                                           const std::shared_ptr<Backend>& backend,
                                           bool frequent_only) {
  return std::make_shared<TextDrafter>(std::move(vocabularies), std::move(draft), backend,
                                       frequent_only);
}

}  // namespace kapitsa
