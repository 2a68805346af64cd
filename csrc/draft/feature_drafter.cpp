#include "draft/feature_drafter.h"

#include <utility>
#include <vector>

#include "draft/draft_tree.h"
#include "draft/feature_queue.h"
#include "draft/frequent_tokens.h"
#include "draft/run_ahead.h"
#include "draft/shared_pass.h"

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
  void run_step(std::span<const Expansion> expansions, bool first) override;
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
  Scratch features_{backend_}, inputs_{backend_};
  Logits logits_;  // of the latest step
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

  FeatureQueue& queue() { return queue_; }

  void join(SharedPass& pass, const Expansion& expansion) {
    first_new_ = rows_.rows();
    first_node_ = rows_.grow(queue_.tokens().subspan(1), expansion);
    const int nodes = rows_.rows() - first_node_;
    in_pass_ = pass.rows();
    share_ =
        nodes > 0 ? pass.add(cache_.tree(rows_.tree(), first_new_), nodes) : SharedPass::Share{};
  }

  // Fills its rows of `inputs`: the trunk's and the anchor's with the `known` states, which come
  // from the target, and each guess's with the drafter's own state after its parent.
  void give_states(Rows known, Rows inputs) {
    Backend& backend = drafter_.backend_;
    const int guesses = rows_.rows() - first_new_ - known.count;
    if (known.count > 0) {
      backend.combine(Combine::kCopy, known, {}, slice(inputs, in_pass_, known.count), 0);
    }
    if (guesses > 0) {
      backend.combine(Combine::kCopy, outputs(),
                      std::span(rows_.tree().parent).subspan(first_new_ + known.count, guesses),
                      slice(inputs, in_pass_ + known.count, guesses), 0);
    }
  }

  void keep_states() {
    if (share_.count > 0) keep_last_states(share_.of(drafter_.logits_).hidden);
  }

  void run_ahead(const Expansion& expansion, int scored) {
    ahead_.issue(rows_, first_node_, drafter_.logits_.part(0, 1), expansion,
                 [&](int row, std::span<const Token> token, int unfinished) {
                   const Segment next = cache_.tree(rows_.tree(), row);
                   const Logits logits = network_.start(
                       {&next, 1}, slice(outputs(), rows_.tree().parent[row], 1), token,
                       {.rows = 1, .tokens = scored, .unfinished = unfinished});
                   keep_last_states(logits.hidden);
                   return logits;
                 });
  }

  void expand(const Expansion& expansion) override {
    const int choosable = drafter_.model_->target->choosable_tokens();
    for (int at = 0; at < share_.count; ++at) {
      const TopChoices top = drafter_.in_target_ids(drafter_.logits_.top[share_.first + at]);
      expansion.offer(rows_.node(first_node_ + at), scores_of(top), choosable);
    }
    ahead_.offer(rows_, expansion, choosable);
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
  Rows outputs() { return outputs_.rows(kMaxTreeRows, drafter_.model_->state_width()); }

  void keep_last_states(Rows states) {
    drafter_.backend_.combine(Combine::kCopy, states, {},
                              slice(outputs(), rows_.rows() - states.count, states.count), 0);
  }

  void read_queue() {
    const int count = queue_.size() - 1;
    if (count <= 0) return;
    std::array<Token, FeatureQueue::kCapacity> tokens = {};
    for (int at = 0; at < count; ++at) tokens[at] = rows_.own(queue_.tokens()[at + 1]);
    const Segment segment = cache_.chain(count);
    network_.start({&segment, 1}, network_.states_of(slice(queue_.rows(), 0, count)),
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
  Scratch outputs_{drafter_.backend_};  // its own state after each of those rows

  // Of the latest step.
  int first_new_ = 0;   // the first row that it added
  int first_node_ = 0;  // the first of those that is not on the trunk
  int in_pass_ = 0;     // where they start in the pass
  SharedPass::Share share_;

  RunAhead ahead_{drafter_.backend_};
};

std::unique_ptr<DraftSession> FeatureDrafter::open() {
  return std::make_unique<FeatureSession>(*this,
                                          SequenceCache(pool_, model_->model.recurrent_bytes));
}

void FeatureDrafter::run_step(std::span<const Expansion> expansions, bool first) {
  SharedPass pass;
  std::vector<FeatureSession*> sessions;
  std::vector<FeatureQueue*> queues;
  for (const Expansion& each : expansions) {
    sessions.push_back(&each.own<FeatureSession>());
    sessions.back()->join(pass, each);
    queues.push_back(&sessions.back()->queue());
  }
  if (pass.empty()) return;

  const Rows inputs = inputs_.rows(pass.rows(), model_->state_width());
  const Rows known =
      first ? network_->states_of(FeatureQueue::all_rows(queues, features_)) : Rows{};
  for (int done = 0; FeatureSession* session : sessions) {
    const int count = first ? session->queue().size() : 0;
    session->give_states(slice(known, done, count), inputs);
    done += count;
  }

  const Vocabulary& vocabulary = model_->target->vocabulary;
  const int scored =
      frequent_only_ ? frequent_tokens(expansions, &Expansion::tokens, vocabulary) : 0;
  logits_ = network_->start(pass.segments(), inputs, pass.tokens(), pass.wanted(scored));
  for (FeatureSession* session : sessions) session->keep_states();
  if (first && sessions.size() == 1 && network_->can_run_ahead()) {
    sessions[0]->run_ahead(expansions[0], scored);
  }
  backend_.finish();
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
