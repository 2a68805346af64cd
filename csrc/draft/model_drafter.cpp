#include "draft/model_drafter.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/check.h"
#include "cache/sequence_cache.h"
#include "draft/draft_tree.h"
#include "draft/frequent_tokens.h"
#include "draft/run_ahead.h"
#include "model/decoder.h"

namespace kapitsa {
namespace {

// Unread tokens that cost less inside the first step than before it.
constexpr int kMostDeferredTokens = 6;
constexpr int kChunkRows = 128;

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::shared_ptr<const Model> draft, const std::shared_ptr<Backend>& backend,
               int target_tokens, bool frequent_only)
      : pool_(backend, draft->kv_groups),
        decoder_(std::move(draft), backend),
        target_tokens_(target_tokens),
        frequent_only_(frequent_only) {}

  std::unique_ptr<DraftSession> open() override;
  int64_t session_bytes(int64_t tokens) const override {
    return sequence_bytes(pool_, decoder_.model().recurrent_bytes, tokens);
  }

  Memory memory() const override {
    return decoder_.model().rewinds() ? Memory::kRewinds : Memory::kFixed;
  }

 private:
  friend class ModelSession;

  KvPool pool_;
  Decoder decoder_;
  int target_tokens_;
  bool frequent_only_;
};

class ModelSession final : public DraftSession {
 public:
  ModelSession(ModelDrafter& drafter, SequenceCache cache)
      : drafter_(drafter),
        decoder_(drafter.decoder_),
        cache_(std::move(cache)),
        rows_(decoder_.model().spec.vocabulary) {}

  void catch_up(std::span<const Token> tokens) override {
    rows_.clear();
    while (count_of(tokens) - cache_.length() > kMostDeferredTokens) {
      const int count = std::min(kChunkRows, count_of(tokens) - cache_.length() - 1);
      chunk_.clear();
      for (const Token token : tokens.subspan(cache_.length(), count)) {
        chunk_.push_back(rows_.own(token));
      }
      decoder_.forward(cache_.chain(count), chunk_, 0);
      cache_.commit_chain(count);
    }
  }

  void expand(const Expansion& expansion) override {
    const std::span<const Token> tokens = expansion.tokens;
    const int first_new = rows_.rows();
    const int first_node =
        rows_.grow(tokens.first(tokens.size() - 1).subspan(cache_.length()), expansion);
    const int nodes = rows_.rows() - first_node;
    if (nodes == 0) return;

    const Segment segment = cache_.tree(rows_.tree(), first_new);
    const Vocabulary& vocabulary = decoder_.model().vocabulary;
    const int scored = drafter_.frequent_only_ ? frequent_tokens(tokens, vocabulary) : 0;
    const Logits logits = decoder_.start({&segment, 1}, segment.tree_tokens(), {nodes, scored});
    if (first_new == 0) {
      ahead_.issue(rows_, first_node, logits.part(0, 1), expansion,
                   [&](int row, std::span<const Token> token, int unfinished) {
                     const Segment next = cache_.tree(rows_.tree(), row);
                     return decoder_.start({&next, 1}, token,
                                           {.rows = 1, .tokens = scored, .unfinished = unfinished});
                   });
    }
    decoder_.backend().finish();
    for (int at = 0; at < nodes; ++at) {
      expansion.offer(rows_.node(first_node + at), scores_of(logits.top[at]),
                      drafter_.target_tokens_);
    }
    if (first_new == 0) ahead_.offer(rows_, expansion, drafter_.target_tokens_);
  }

  // Keeps the rows that the target's tokens lead through, short of the new anchor.
  void commit(const Commit& commit) override {
    ahead_.learn(commit.tokens);
    if (rows_.rows() == 0) return;
    cache_.commit_path(kf_accept(rows_.tree(), [&](int row) {
      const int next = cache_.length() + rows_.tree().depth[row] + 1;
      return next + 1 < count_of(commit.tokens) ? rows_.own(commit.tokens[next]) : kNoToken;
    }));
    rows_.clear();
  }

  std::unique_ptr<DraftSession> fork(int length) override {
    if (length < cache_.length() && !cache_.rewinds()) return nullptr;
    decoder_.flush(cache_);
    return std::make_unique<ModelSession>(drafter_, cache_.fork(std::min(length, cache_.length())));
  }

  void list(MemoryRegions& regions) const override { cache_.list(regions); }
  void save(ArchiveWriter& archive) override { cache_.save(archive); }
  void load(ArchiveReader& archive) override { cache_.load(archive); }

 private:
  ModelDrafter& drafter_;
  Decoder& decoder_;
  SequenceCache cache_;
  DraftTree rows_;
  RunAhead ahead_{decoder_.backend()};
  std::vector<Token> chunk_;
};

std::unique_ptr<DraftSession> ModelDrafter::open() {
  return std::make_unique<ModelSession>(*this,
                                        SequenceCache(pool_, decoder_.model().recurrent_bytes));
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
