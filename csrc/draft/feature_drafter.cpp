#include "draft/feature_drafter.h"

#include <utility>

#include "draft/draft_tree.h"
#include "draft/feature_queue.h"
#include "draft/frequent_tokens.h"
#include "draft/run_ahead.h"

namespace kapitsa {
namespace {

class FeatureDrafter final : public Drafter {
 public:
  FeatureDrafter(std::shared_ptr<const FeatureModel> model, std::unique_ptr<FeatureNetwork> network,
                 const std::shared_ptr<Backend>& backend, bool frequent_only)
      : model_(std::move(model)),
        backend_(*backend),
        frequent_only_(frequent_only && model_->target_ids.empty()),
        pool_(backend, model_->model.kv_groups),
        network_(std::move(network)) {}

  std::unique_ptr<DraftSession> open() override;
  int64_t session_bytes(int64_t tokens) const override {
    return kv_bytes(pool_.backend(), pool_.groups(), tokens);
  }
  Memory memory() const override { return Memory::kFixed; }
  std::span<const int> target_layers() const override { return model_->target_layers; }

 private:
  friend class FeatureSession;

  int feature_width() const { return count_of(target_layers()) * model_->target->spec.hidden; }

  TopChoices in_target_ids(TopChoices top) const {
    if (model_->target_ids.empty()) return top;
    for (Token& token : top.token) token = token != kNoToken ? model_->target_ids[token] : token;
    return top;
  }

  std::shared_ptr<const FeatureModel> model_;
  Backend& backend_;
  bool frequent_only_;
  KvPool pool_;
  std::unique_ptr<FeatureNetwork> network_;
  Scratch inputs_{backend_};
  Scratch outputs_{backend_};  // its own state after each row of the round's tree
};

// Its cache has an entry for each position whose next token is certain. So the newest state always
// waits in the queue, to be paired with the anchor.
class FeatureSession final : public DraftSession {
 public:
  FeatureSession(FeatureDrafter& drafter, SequenceCache cache)
      : drafter_(drafter),
        network_(*drafter.network_),
        cache_(std::move(cache)),
        queue_(drafter.backend_, drafter.feature_width()),
        rows_(drafter.model_->model.embedding->shape().rows) {}

  void catch_up(std::span<const Token> /*tokens*/) override {
    rows_.clear();
    if (queue_.size() > kLongestTrunk) read_queue();
  }

  void expand(const Expansion& expansion) override {
    const int first_new = rows_.rows();
    const int first_node = rows_.grow(queue_.tokens().subspan(1), expansion);
    const int nodes = rows_.rows() - first_node;
    if (nodes == 0) return;

    Backend& backend = drafter_.backend_;
    const KfTree& tree = rows_.tree();
    const int count = tree.rows - first_new;
    const Rows outputs = drafter_.outputs_.rows(kMaxTreeRows, drafter_.model_->state_width());
    const Rows states = drafter_.inputs_.rows(count, outputs.width);
    const int queued = first_new == 0 ? queue_.size() : 0;
    if (queued > 0) {
      backend.combine(Combine::kCopy, network_.states_of(queue_.rows()), {},
                      slice(states, 0, queued), 0);
    }
    if (count > queued) {
      backend.combine(Combine::kCopy, outputs,
                      std::span(tree.parent).subspan(first_new + queued, count - queued),
                      slice(states, queued, count - queued), 0);
    }

    const Model& target = *drafter_.model_->target;
    const int scored =
        drafter_.frequent_only_ ? frequent_tokens(expansion.tokens, target.vocabulary) : 0;
    const auto start = [&](int first, Rows in, std::span<const Token> tokens, Wanted wanted) {
      const Logits logits = network_.start(cache_.tree(tree, first), in, tokens, wanted);
      backend.combine(Combine::kCopy, logits.hidden, {},
                      slice(outputs, tree.rows - wanted.rows, wanted.rows), 0);
      return logits;
    };
    const Logits logits =
        start(first_new, states, std::span(tree.token).subspan(first_new, count), {nodes, scored});
    const bool ahead = first_new == 0 && network_.can_run_ahead();
    if (ahead) {
      ahead_.issue(rows_, first_node, logits.part(0, 1), expansion,
                   [&](int row, std::span<const Token> token, int unfinished) {
                     return start(row, slice(outputs, tree.parent[row], 1), token,
                                  {.rows = 1, .tokens = scored, .unfinished = unfinished});
                   });
    }
    backend.finish();
    for (int at = 0; at < nodes; ++at) {
      const TopChoices top = drafter_.in_target_ids(logits.top[at]);
      expansion.offer(rows_.node(first_node + at), scores_of(top), target.choosable_tokens());
    }
    if (ahead) ahead_.offer(rows_, expansion, target.choosable_tokens());
  }

  // The trunk and the anchor were made from the target's states, and stay. The accepted guesses
  // were made from the drafter's own, and are replaced.
  void observe(const Features& features) override {
    if (rows_.rows() > 0) {
      cache_.commit_chain(queue_.size());
      queue_.clear();
      rows_.clear();
    }
    queue_.push(features, [this] { read_queue(); });
  }

  void commit(const Commit& commit) override { ahead_.learn(commit.tokens); }

  std::unique_ptr<DraftSession> fork(int /*length*/) override {
    rows_.clear();
    read_queue();
    auto copy = std::make_unique<FeatureSession>(drafter_, cache_.fork(cache_.length()));
    const int first = 0;
    if (queue_.size() > 0) copy->observe({queue_.tokens(), queue_.rows(), {&first, 1}});
    drafter_.backend_.finish();
    return copy;
  }

  void list(MemoryRegions& regions) const override {
    cache_.list(regions);
    regions.push_back({this, sizeof(float) * FeatureQueue::kCapacity * drafter_.feature_width()});
  }

  void save(ArchiveWriter& archive) override {
    cache_.save(archive);
    queue_.save(archive);
  }

  void load(ArchiveReader& archive) override {
    cache_.load(archive);
    queue_.load(archive);
  }

 private:
  void read_queue() {
    const int count = queue_.size() - 1;
    if (count <= 0) return;
    std::array<Token, FeatureQueue::kCapacity> tokens = {};
    for (int at = 0; at < count; ++at) tokens[at] = rows_.own(queue_.tokens()[at + 1]);
    network_.start(cache_.chain(count), network_.states_of(slice(queue_.rows(), 0, count)),
                   std::span(tokens).first(count), {});
    cache_.commit_chain(count);
    queue_.keep_last();
    drafter_.backend_.finish();
  }

  FeatureDrafter& drafter_;
  FeatureNetwork& network_;
  SequenceCache cache_;
  FeatureQueue queue_;
  DraftTree rows_;
  RunAhead ahead_{drafter_.backend_};
};

std::unique_ptr<DraftSession> FeatureDrafter::open() {
  return std::make_unique<FeatureSession>(*this,
                                          SequenceCache(pool_, model_->model.recurrent_bytes));
}

}  // namespace

std::shared_ptr<Drafter> make_feature_drafter(std::shared_ptr<const FeatureModel> model,
                                              std::unique_ptr<FeatureNetwork> network,
                                              const std::shared_ptr<Backend>& backend,
                                              bool frequent_only) {
  return std::make_shared<FeatureDrafter>(std::move(model), std::move(network), backend,
                                          frequent_only);
}

}  // namespace kapitsa
