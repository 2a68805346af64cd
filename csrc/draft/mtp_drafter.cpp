#include "draft/mtp_drafter.h"

#include <string>
#include <utility>

#include "base/check.h"
#include "draft/draft_tree.h"
#include "draft/feature_queue.h"
#include "draft/frequent_tokens.h"
#include "model/builder.h"
#include "model/decoder.h"

namespace kapitsa {
namespace {

constexpr int kRidingRows = 8;  // unread rows that cost less inside the first step than before it

std::string named(const char* name) { return std::string(kMtpPrefix) + name; }

class MtpDrafter final : public Drafter {
 public:
  MtpDrafter(const std::shared_ptr<const MtpHead>& head, const std::shared_ptr<Backend>& backend,
             bool frequent_only)
      : head_(head),
        backend_(*backend),
        frequent_only_(frequent_only),
        target_layer_(count_of(head->target->layers)),
        pool_(backend, head->model.kv_groups),
        decoder_({head, &head->model}, backend) {}

  std::unique_ptr<DraftSession> open() override;
  Memory memory() const override { return Memory::kFixed; }
  std::span<const int> target_layers() const override { return {&target_layer_, 1}; }

 private:
  friend class MtpSession;

  // Starts a pass over the pairs of a state and the token that followed it.
  Logits start(const Segment& segment, Rows states, std::span<const Token> tokens, Wanted wanted) {
    const float epsilon = head_->model.norm_epsilon;
    const Rows embedded = embedded_.embedded(*head_->model.embedding, tokens);
    const Rows pairs = pairs_.rows(states.count, 2 * states.width);
    backend_.combine(Combine::kCopy, normed_.normed(embedded, head_->embedding_gain, epsilon), {},
                     pairs, 0);
    backend_.combine(Combine::kCopy, normed_.normed(states, head_->hidden_gain, epsilon), {}, pairs,
                     states.width);
    return decoder_.start({&segment, 1}, embedded_.project(head_->join, pairs), wanted);
  }

  int hidden() const { return head_->model.spec.hidden; }

  std::shared_ptr<const MtpHead> head_;
  Backend& backend_;
  bool frequent_only_;
  int target_layer_;
  KvPool pool_;
  Decoder decoder_;
  Scratch embedded_{backend_}, normed_{backend_}, pairs_{backend_}, inputs_{backend_};
  Scratch outputs_{backend_};  // the head's own state after each row of the round's tree
};

// Its cache has an entry for each position whose next token is certain. So the newest state always
// waits in the queue, to be paired with the anchor.
class MtpSession final : public DraftSession {
 public:
  MtpSession(MtpDrafter& drafter, SequenceCache cache)
      : drafter_(drafter),
        cache_(std::move(cache)),
        queue_(drafter.backend_, drafter.hidden()),
        rows_(drafter.head_->model.spec.vocabulary) {}

  void catch_up(std::span<const Token> /*tokens*/) override {
    rows_.clear();
    if (queue_.size() > kRidingRows) read_queue();
  }

  void expand(const Expansion& expansion) override {
    const int first_new = rows_.rows();
    const int first_node = rows_.grow(queue_.tokens().subspan(1), expansion);
    const int nodes = rows_.rows() - first_node;
    if (nodes == 0) return;

    Backend& backend = drafter_.backend_;
    const KfTree& tree = rows_.tree();
    const int count = tree.rows - first_new;
    const Rows outputs = drafter_.outputs_.rows(kMaxTreeRows, drafter_.hidden());
    const Rows states = drafter_.inputs_.rows(count, outputs.width);
    const int queued = first_new == 0 ? queue_.size() : 0;
    if (queued > 0) backend.combine(Combine::kCopy, queue_.rows(), {}, slice(states, 0, queued), 0);
    if (count > queued) {
      backend.combine(Combine::kCopy, outputs,
                      std::span(tree.parent).subspan(first_new + queued, count - queued),
                      slice(states, queued, count - queued), 0);
    }

    const Model& target = *drafter_.head_->target;
    const int scored =
        drafter_.frequent_only_ ? frequent_tokens(expansion.tokens, target.vocabulary) : 0;
    const Segment segment = cache_.tree(tree, first_new);
    const Logits logits = drafter_.start(segment, states, segment.tree_tokens(), {nodes, scored});
    backend.combine(Combine::kCopy, logits.hidden, {}, slice(outputs, first_node, nodes), 0);
    backend.finish();
    for (int at = 0; at < nodes; ++at) {
      expansion.offer(rows_.node(first_node + at), scores_of(logits.top[at]),
                      target.choosable_tokens());
    }
  }

  // The trunk and the anchor were made from the target's states, and stay. The accepted guesses
  // were made from the head's own, and are replaced.
  void observe(const Features& features) override {
    if (rows_.rows() > 0) {
      cache_.commit_chain(queue_.size());
      queue_.clear();
      rows_.clear();
    }
    queue_.push(features, [this] { read_queue(); });
  }

  void commit(const Commit& /*commit*/) override {}

  std::unique_ptr<DraftSession> fork(int /*length*/) override {
    rows_.clear();
    read_queue();
    auto copy = std::make_unique<MtpSession>(drafter_, cache_.fork(cache_.length()));
    const int first = 0;
    if (queue_.size() > 0) copy->observe({queue_.tokens(), queue_.rows(), {&first, 1}});
    drafter_.backend_.finish();
    return copy;
  }

  void list(Holdings& holdings) const override {
    cache_.list(holdings);
    holdings.push_back({this, sizeof(float) * FeatureQueue::kCapacity * drafter_.hidden()});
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
    drafter_.start(cache_.chain(count), slice(queue_.rows(), 0, count), queue_.tokens().subspan(1),
                   {});
    cache_.commit_chain(count);
    queue_.keep_last();
    drafter_.backend_.finish();
  }

  MtpDrafter& drafter_;
  SequenceCache cache_;
  FeatureQueue queue_;
  DraftTree rows_;
};

std::unique_ptr<DraftSession> MtpDrafter::open() {
  return std::make_unique<MtpSession>(*this, SequenceCache(pool_, head_->model.delta_shape()));
}

}  // namespace

bool has_mtp_head(const NativeFile& file) { return file.has(named("join")); }

std::shared_ptr<MtpHead> load_mtp_head(const NativeFile& file, std::shared_ptr<const Model> target,
                                       Backend& backend, const std::function<void()>& poll) {
  auto head = std::make_shared<MtpHead>();
  Model& model = head->model;
  model.spec = target->spec;
  model.spec.layers = {model.spec.default_layer};
  model.norm_epsilon = target->norm_epsilon;
  model.rope_tables = {target->rope_tables[0]};
  model.embedding = target->embedding;
  model.head = target->head;
  head->target = std::move(target);

  TensorSource source(file, backend, model, poll);
  const int hidden = model.spec.hidden;
  head->embedding_gain = source.vector(named("embedding_norm"), hidden);
  head->hidden_gain = source.vector(named("hidden_norm"), hidden);
  head->join = source.linear(named("join"), hidden, 2 * hidden);
  load_layer(source, model, named("layer."));
  require(model.delta_layers == 0, file.path(), ": the MTP head must be an attention layer");
  model.final_gain = source.vector(named("final_norm"), hidden);
  source.check_all_used([](const std::string& name) { return !name.starts_with(kMtpPrefix); });
  return head;
}

std::shared_ptr<Drafter> make_mtp_drafter(const std::shared_ptr<const MtpHead>& head,
                                          const std::shared_ptr<Backend>& backend,
                                          bool frequent_only) {
  return std::make_shared<MtpDrafter>(head, backend, frequent_only);
}

}  // namespace kapitsa
