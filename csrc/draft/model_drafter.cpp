#include "draft/model_drafter.h"

#include <algorithm>
#include <iomanip>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "cache/sequence_cache.h"
#include "draft/draft_tree.h"
#include "draft/frequent_tokens.h"
#include "model/decoder.h"

namespace kapitsa {
namespace {

constexpr int kRidingTokens =
    6;  // unread tokens that cost less inside the first step than before it
constexpr int kChunkRows = 128;

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::shared_ptr<const Model> draft, const std::shared_ptr<Backend>& backend,
               int target_tokens, bool frequent_only)
      : pool_(backend, draft->kv_shape),
        decoder_(std::move(draft), backend),
        target_tokens_(target_tokens),
        frequent_only_(frequent_only) {}

  std::unique_ptr<DraftSession> open() override;

  Memory memory() const override {
    return decoder_.model().delta_shape().layers > 0 ? Memory::kFixed : Memory::kRewinds;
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
    while (count_of(tokens) - cache_.length() > kRidingTokens) {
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
    decoder_.backend().finish();
    for (int at = 0; at < nodes; ++at) {
      expansion.offer(rows_.node(first_node + at), scores_of(logits.top[at]),
                      drafter_.target_tokens_);
    }
  }

  // Keeps the rows that the target's tokens lead through, short of the new anchor.
  void commit(const Commit& commit) override {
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

  void list(Holdings& holdings) const override { cache_.list(holdings); }

 private:
  ModelDrafter& drafter_;
  Decoder& decoder_;
  SequenceCache cache_;
  DraftTree rows_;
  std::vector<Token> chunk_;
};

std::unique_ptr<DraftSession> ModelDrafter::open() {
  return std::make_unique<ModelSession>(*this,
                                        SequenceCache(pool_, decoder_.model().delta_shape()));
}

// A token's bytes for a message: part of a character is not valid text, so those are escaped.
std::string printable(std::string_view bytes) {
  std::ostringstream out;
  for (const unsigned char byte : bytes) {
    if (byte >= ' ' && byte <= '~') {
      out << byte;
    } else {
      out << "\\x" << std::hex << std::setw(2) << std::setfill('0') << int{byte};
    }
  }
  return out.str();
}

}  // namespace

void check_same_vocabulary(const Model& target, const Model& draft) {
  // Without both tokenizers nothing tells padding from tokens, so the sizes must agree.
  const bool known = target.vocabulary.size() > 0 && draft.vocabulary.size() > 0;
  const int target_size = known ? target.vocabulary.size() : target.spec.vocabulary;
  const int draft_size = known ? draft.vocabulary.size() : draft.spec.vocabulary;
  require(target_size == draft_size, "the drafter has another vocabulary: ", draft_size,
          " tokens against the target's ", target_size);
  for (Token token = 0; known && token < target_size; ++token) {
    if (target.vocabulary[token] == draft.vocabulary[token]) continue;
    fail("the drafter has another vocabulary: its token ", token, " is '",
         printable(draft.vocabulary[token]), "' and the target's is '",
         printable(target.vocabulary[token]), "'");
  }
}

std::shared_ptr<Drafter> make_model_drafter(const Model& target, std::shared_ptr<const Model> draft,
                                            const std::shared_ptr<Backend>& backend,
                                            bool frequent_only) {
  check_same_vocabulary(target, *draft);
  return std::make_shared<ModelDrafter>(std::move(draft), backend, target.choosable_tokens(),
                                        frequent_only);
}

}  // namespace kapitsa
