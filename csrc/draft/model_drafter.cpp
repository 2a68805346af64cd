#include "draft/model_drafter.h"

#include <algorithm>
#include <iomanip>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "cache/sequence_cache.h"
#include "model/decoder.h"

namespace kapitsa {
namespace {

constexpr int kRidingRows = 6;  // unread tokens that cost less inside the first step than before it
constexpr int kChunkRows = 128;

class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::shared_ptr<const Model> draft, const std::shared_ptr<Backend>& backend,
               int target_vocabulary)
      : pool_(backend, draft->kv_shape()),
        decoder_(std::move(draft), backend),
        target_vocabulary_(target_vocabulary) {}

  std::unique_ptr<DraftSession> open() override;

 private:
  friend class ModelSession;

  KvPool pool_;
  Decoder decoder_;
  int target_vocabulary_;
};

class ModelSession final : public DraftSession {
 public:
  explicit ModelSession(ModelDrafter& drafter)
      : drafter_(drafter), cache_(drafter.pool_, drafter.decoder_.model().delta_shape()) {}

  void catch_up(std::span<const Token> tokens) override {
    tree_.rows = 0;
    while (count_of(tokens) - cache_.length() > kRidingRows) {
      const int count = std::min(kChunkRows, count_of(tokens) - cache_.length() - 1);
      chunk_.clear();
      for (const Token token : tokens.subspan(cache_.length(), count)) chunk_.push_back(own(token));
      drafter_.decoder_.forward(cache_.chain(count), chunk_, 0);
      cache_.commit_chain(count);
    }
  }

  void expand(const Expansion& expansion) override {
    const int first_new = tree_.rows;
    if (first_new == 0) {  // the unread tokens are the trunk from which the anchor grows
      for (int at = cache_.length(); at + 1 < count_of(expansion.tokens); ++at) {
        add(expansion.tokens[at], tree_.rows - 1, -1);
      }
    }
    const int first_node = tree_.rows;
    for (const int node : expansion.nodes) {
      const Candidate& candidate = expansion.candidates[node];
      const int parent = node == 0 ? first_node - 1 : row_of(candidate.parent);
      if (tree_.rows < kMaxTreeRows && (node == 0 || parent >= 0))
        add(candidate.token, parent, node);
    }
    if (tree_.rows == first_node) return;

    const Logits logits =
        drafter_.decoder_.forward(cache_.tree(tree_, first_new), tree_.rows - first_node);
    for (int row = first_node; row < tree_.rows; ++row) {
      offer_choices(expansion, nodes_[row], logits.top[row - first_node]);
    }
  }

  // Keeps the rows that the target's tokens lead through, short of the new anchor.
  void commit(const Commit& commit) override {
    if (tree_.rows == 0) return;
    cache_.commit_path(kf_accept(tree_, [&](int row) {
      const int next = cache_.length() + tree_.depth[row] + 1;
      return next + 1 < count_of(commit.tokens) ? own(commit.tokens[next]) : kNoToken;
    }));
    tree_.rows = 0;
  }

 private:
  // An id from the target's padding may be beyond this model's tables. Any token can stand in.
  Token own(Token token) const {
    return token < drafter_.decoder_.model().spec.vocabulary ? token : 0;
  }

  void add(Token token, int parent_row, int node) {
    nodes_[add_row(tree_, own(token), parent_row)] = node;
  }

  int row_of(int node) const {
    for (int row = 0; row < tree_.rows; ++row) {
      if (nodes_[row] == node) return row;
    }
    return -1;
  }

  void offer_choices(const Expansion& expansion, int node, const TopChoices& top) const {
    const auto probabilities =
        expansion.steering.probabilities(top, expansion.child_position(node));
    for (int place = 0; place < kTopChoices; ++place) {
      if (top.token[place] != kNoToken && top.token[place] < drafter_.target_vocabulary_) {
        expansion.offer(node, top.token[place], probabilities[place]);
      }
    }
  }

  ModelDrafter& drafter_;
  SequenceCache cache_;
  KfTree tree_ = {};              // this round's rows, after the committed history
  int nodes_[kMaxTreeRows] = {};  // the candidate of each, or -1 on the trunk
  std::vector<Token> chunk_;
};

std::unique_ptr<DraftSession> ModelDrafter::open() { return std::make_unique<ModelSession>(*this); }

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
                                            const std::shared_ptr<Backend>& backend) {
  check_same_vocabulary(target, *draft);
  return std::make_shared<ModelDrafter>(std::move(draft), backend, target.spec.vocabulary);
}

}  // namespace kapitsa
