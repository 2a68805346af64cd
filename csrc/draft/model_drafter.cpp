#include "draft/model_drafter.h"

#include <utility>

#include "base/check.h"
#include "draft/draft_history.h"
#include "draft/draft_tree.h"
#include "draft/frequent_tokens.h"
#include "draft/run_ahead.h"
#include "draft/shared_pass.h"

namespace kapitsa {
namespace {

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::shared_ptr<const Model> draft, const std::shared_ptr<Backend>& backend,
               int target_tokens, bool frequent_only)
      : pool_(backend, draft->kv_groups),
        decoder_(std::move(draft), backend),
        target_tokens_(target_tokens),
        frequent_only_(frequent_only) {}

  std::unique_ptr<DraftSession> open() override;
  void run_step(std::span<const Expansion> expansions, bool first) override;
  int64_t session_bytes(int64_t tokens) const override {
    return DraftHistory::bytes(decoder_.model(), pool_, tokens);
  }

  // A session compares its own tokens with a new prompt's, so it serves at any length.
  Memory memory() const override { return Memory::kRewinds; }

 private:
  friend class ModelSession;

  KvPool pool_;
  Decoder decoder_;
  int target_tokens_;
  bool frequent_only_;
  Logits logits_;  // of the latest step
};

class ModelSession final : public DraftSession {
 public:
  ModelSession(ModelDrafter& drafter, DraftHistory history)
      : drafter_(drafter),
        decoder_(drafter.decoder_),
        history_(std::move(history)),
        rows_(decoder_.model().spec.vocabulary) {}

  void begin(const DraftPrompt& prompt) override {
    prompt_length_ = count_of(prompt.tokens);
    history_.show(prompt.tokens);
  }

  int unread() const override { return count_of(history_.unread()); }

  void catch_up(std::span<const Token> tokens) override {
    rows_.clear();
    if (count_of(tokens) > prompt_length_) history_.show(tokens);
    history_.catch_up(count_of(tokens), prompt_length_);
  }

  void join(SharedPass& pass, const Expansion& expansion) {
    const std::span<const Token> unread = history_.unread();
    const int first_new = rows_.rows();
    first_node_ = rows_.grow(unread.first(unread.size() - 1), expansion);
    const int nodes = rows_.rows() - first_node_;
    share_ =
        nodes > 0 ? pass.add(history_.pass(rows_.tree(), first_new), nodes) : SharedPass::Share{};
  }

  void run_ahead(const Expansion& expansion, int scored) {
    ahead_.issue(rows_, first_node_, drafter_.logits_.part(0, 1), expansion,
                 [&](int row, std::span<const Token> token, int unfinished) {
                   const Segment next = history_.pass(rows_.tree(), row);
                   return decoder_.start({&next, 1}, token,
                                         {.rows = 1, .tokens = scored, .unfinished = unfinished});
                 });
  }

  void expand(const Expansion& expansion) override {
    for (int at = 0; at < share_.count; ++at) {
      expansion.offer(rows_.node(first_node_ + at),
                      scores_of(drafter_.logits_.top[share_.first + at]), drafter_.target_tokens_);
    }
    ahead_.offer(rows_, expansion, drafter_.target_tokens_);
  }

  void commit(const Commit& commit) override {
    ahead_.learn(commit.tokens);
    history_.commit(commit.tokens, rows_.tree());
    rows_.clear();
  }

  std::unique_ptr<DraftSession> fork(int /*length*/) override {
    return std::make_unique<ModelSession>(drafter_, history_.fork());
  }

  void list(MemoryRegions& regions) const override { history_.list(regions); }
  void save(ArchiveWriter& archive) override { history_.save(archive); }
  void load(ArchiveReader& archive) override { history_.load(archive); }

 private:
  ModelDrafter& drafter_;
  Decoder& decoder_;
  DraftHistory history_;
  int prompt_length_ = 1;
  DraftTree rows_;
  int first_node_ = 0;  // the row of the latest step's first node
  SharedPass::Share share_;
  RunAhead ahead_{decoder_.backend()};
};

std::unique_ptr<DraftSession> ModelDrafter::open() {
  return std::make_unique<ModelSession>(*this, DraftHistory(decoder_, pool_));
}

void ModelDrafter::run_step(std::span<const Expansion> expansions, bool first) {
  SharedPass pass;
  for (const Expansion& each : expansions) each.own<ModelSession>().join(pass, each);
  if (pass.empty()) return;
  const Vocabulary& vocabulary = decoder_.model().vocabulary;
  const int scored =
      frequent_only_ ? frequent_tokens(expansions, &Expansion::tokens, vocabulary) : 0;
  logits_ = decoder_.start(pass.segments(), pass.tokens(), pass.wanted(scored));
  if (first && expansions.size() == 1) {
    expansions[0].own<ModelSession>().run_ahead(expansions[0], scored);
  }
  decoder_.backend().finish();
}

}  // namespace

bool same_vocabulary(const Model& target, const Model& draft) {
  // Without both tokenizers nothing tells padding from tokens, and there is no text to meet in.
  if (target.vocabulary.size() == 0 || draft.vocabulary.size() == 0) {
    require_fit(target.spec.vocabulary == draft.spec.vocabulary,
                "the drafter has another vocabulary: ", draft.spec.vocabulary,
                " tokens against the target's ", target.spec.vocabulary, ", and the ",
                target.vocabulary.size() == 0 ? "target" : "drafter",
                " came without a tokenizer.json");
    return true;
  }
  for (Token token = 0; token < target.vocabulary.size(); ++token) {
    if (target.vocabulary[token] != draft.vocabulary[token]) return false;
  }
  return draft.vocabulary.size() == target.vocabulary.size();
}

std::shared_ptr<Drafter> make_model_drafter(const Model& target, std::shared_ptr<const Model> draft,
                                            const std::shared_ptr<Backend>& backend,
                                            bool frequent_only) {
  return std::make_shared<ModelDrafter>(std::move(draft), backend, target.choosable_tokens(),
                                        frequent_only);
}

}  // namespace kapitsa
