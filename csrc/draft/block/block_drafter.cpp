#include "draft/block/block_drafter.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "draft/block/backbone.h"
#include "draft/feature_queue.h"
#include "draft/frequent_tokens.h"

namespace kapitsa {
namespace {

class BlockSession;

// Only a round's first step has a pass. The later ones read further into its blocks.
class BlockDrafter final : public Drafter {
 public:
  BlockDrafter(std::shared_ptr<const BlockModel> model, std::shared_ptr<Backend> backend,
               bool frequent_only)
      : model_(std::move(model)),
        frequent_only_(frequent_only),
        pool_(std::move(backend), model_->backbone.kv_groups),
        backbone_(*model_, pool_.backend()) {}

  std::unique_ptr<DraftSession> open() override;
  void run_step(std::span<const Expansion> expansions, bool first) override;
  int64_t session_bytes(int64_t tokens) const override {
    return kv_bytes(pool_.backend(), pool_.groups(), tokens);
  }
  Memory memory() const override { return Memory::kRewinds; }
  std::span<const int> target_layers() const override { return model_->target_layers; }

 private:
  friend class BlockSession;

  void read_queues(std::vector<BlockSession*> sessions);

  std::shared_ptr<const BlockModel> model_;
  bool frequent_only_;
  KvPool pool_;
  Backbone backbone_;
  Scratch features_{pool_.backend()};
  std::vector<std::unique_ptr<ReadOut>> read_outs_;  // lent to the sessions that are drafting
  std::vector<int> nodes_;
};

class BlockSession final : public DraftSession {
 public:
  BlockSession(BlockDrafter& drafter, KvCache cache)
      : drafter_(drafter),
        backend_(drafter.pool_.backend()),
        cache_(std::move(cache)),
        queue_(backend_, drafter.model_->context.matrix->shape().cols) {}

  void catch_up(std::span<const Token> /*tokens*/) override {}

  void expand(const Expansion& expansion) override {
    std::vector<int>& nodes = drafter_.nodes_;
    nodes.clear();
    for (const int node : expansion.nodes) {
      if (expansion.candidates[node].depth < drafter_.model_->shape.slots) nodes.push_back(node);
    }
    if (nodes.empty()) return;
    Expansion within = expansion;
    within.nodes = nodes;
    read_out_->expand(block_, within);
  }

  void observe(const Features& features) override {
    queue_.push(features, [this] { flush(); });
  }

  void commit(const Commit& /*commit*/) override {}

  // The target always computes a prompt's last position, so a copy needs no context feature.
  std::unique_ptr<DraftSession> fork(int length) override {
    flush();
    return std::make_unique<BlockSession>(drafter_, cache_.fork(length));
  }

  void list(MemoryRegions& regions) const override { cache_.list(regions); }
  void save(ArchiveWriter& archive) override { cache_.save(archive); }
  void load(ArchiveReader& archive) override { cache_.load(archive); }

 private:
  friend class BlockDrafter;

  Rows last_context() { return last_context_.rows(1, drafter_.model_->shape.hidden); }

  void flush() {
    drafter_.read_queues({this});
    backend_.finish();
  }

  BlockDrafter& drafter_;
  Backend& backend_;
  KvCache cache_;
  FeatureQueue queue_;
  Scratch last_context_{backend_};
  Block block_ = {};  // of this round
  ReadOut* read_out_ = nullptr;
};

std::unique_ptr<DraftSession> BlockDrafter::open() {
  return std::make_unique<BlockSession>(*this, KvCache(pool_));
}

void BlockDrafter::read_queues(std::vector<BlockSession*> sessions) {
  std::erase_if(sessions, [](const BlockSession* session) { return session->queue_.size() == 0; });
  if (sessions.empty()) return;
  std::vector<FeatureQueue*> queues;
  std::vector<Segment> segments;
  for (BlockSession* session : sessions) {
    queues.push_back(&session->queue_);
    segments.push_back(session->cache_.chain(session->queue_.size()));
  }
  const Rows context = backbone_.read(FeatureQueue::all_rows(queues, features_), segments);
  for (int end = 0; BlockSession* session : sessions) {
    end += session->queue_.size();
    pool_.backend().combine(Combine::kCopy, slice(context, end - 1, 1), {}, session->last_context(),
                            0);
    session->cache_.commit_chain(session->queue_.size());
    session->queue_.clear();
  }
}

void BlockDrafter::run_step(std::span<const Expansion> expansions, bool first) {
  if (!first) return;
  std::vector<BlockSession*> sessions;
  std::vector<Token> anchors;
  for (const Expansion& each : expansions) {
    sessions.push_back(&each.own<BlockSession>());
    anchors.push_back(each.tokens.back());
  }
  read_queues(sessions);
  std::vector<Segment> segments(sessions.size());
  std::ranges::transform(sessions, segments.begin(), [this](BlockSession* session) {
    return session->cache_.chain(model_->block);
  });
  const Vocabulary& vocabulary = model_->target->vocabulary;
  const int scored =
      frequent_only_ ? frequent_tokens(expansions, &Expansion::tokens, vocabulary) : 0;
  const std::vector<Block> blocks = backbone_.guess(anchors, segments, scored);

  for (size_t at = 0; at < sessions.size(); ++at) {
    if (at == read_outs_.size()) read_outs_.push_back(model_->read_out->open(pool_.backend()));
    BlockSession& session = *sessions[at];
    session.block_ = blocks[at];
    session.block_.context = session.last_context();
    session.read_out_ = read_outs_[at].get();
    session.read_out_->begin(session.block_);
  }
  pool_.backend().finish();
}

}  // namespace

std::shared_ptr<Drafter> make_block_drafter(std::shared_ptr<const BlockModel> model,
                                            std::shared_ptr<Backend> backend, bool frequent_only) {
  return std::make_shared<BlockDrafter>(std::move(model), std::move(backend), frequent_only);
}

}  // namespace kapitsa
