#include "draft/block/block_drafter.h"

#include <utility>
#include <vector>

#include "draft/block/backbone.h"
#include "draft/feature_queue.h"
#include "draft/frequent_tokens.h"

namespace kapitsa {
namespace {

class BlockDrafter final : public Drafter {
 public:
  BlockDrafter(std::shared_ptr<const BlockModel> model, std::shared_ptr<Backend> backend,
               bool frequent_only)
      : model_(std::move(model)),
        frequent_only_(frequent_only),
        pool_(std::move(backend), model_->backbone.kv_groups),
        backbone_(*model_, pool_.backend()),
        read_out_(model_->read_out->open(pool_.backend())) {}

  std::unique_ptr<DraftSession> open() override;
  int64_t session_bytes(int64_t tokens) const override {
    return kv_bytes(pool_.backend(), pool_.groups(), tokens);
  }
  Memory memory() const override { return Memory::kRewinds; }
  std::span<const int> target_layers() const override { return model_->target_layers; }

 private:
  friend class BlockSession;

  std::shared_ptr<const BlockModel> model_;
  bool frequent_only_;
  KvPool pool_;
  Backbone backbone_;
  std::unique_ptr<ReadOut> read_out_;
  Block block_ = {};  // of the session that is drafting
  std::vector<int> nodes_;
};

class BlockSession final : public DraftSession {
 public:
  BlockSession(BlockDrafter& drafter, KvCache cache)
      : drafter_(drafter),
        backend_(drafter.pool_.backend()),
        cache_(std::move(cache)),
        queue_(backend_, drafter.model_->context.matrix->shape().cols) {}

  void catch_up(std::span<const Token> /*tokens*/) override { guessed_ = false; }

  void expand(const Expansion& expansion) override {
    if (!std::exchange(guessed_, true)) guess(expansion.tokens);
    std::vector<int>& nodes = drafter_.nodes_;
    nodes.clear();
    for (const int node : expansion.nodes) {
      if (expansion.candidates[node].depth < drafter_.model_->shape.slots) nodes.push_back(node);
    }
    if (nodes.empty()) return;
    Expansion within = expansion;
    within.nodes = nodes;
    drafter_.read_out_->expand(drafter_.block_, within);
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
  Rows last_context() { return last_context_.rows(1, drafter_.model_->shape.hidden); }

  void read_queue() {
    if (queue_.size() == 0) return;
    const Rows context = drafter_.backbone_.read(queue_.rows(), cache_);
    backend_.combine(Combine::kCopy, slice(context, context.count - 1, 1), {}, last_context(), 0);
    queue_.clear();
  }

  void flush() {
    read_queue();
    backend_.finish();
  }

  void guess(std::span<const Token> tokens) {
    read_queue();
    const Vocabulary& vocabulary = drafter_.model_->target->vocabulary;
    const int scored = drafter_.frequent_only_ ? frequent_tokens(tokens, vocabulary) : 0;
    Block& block = drafter_.block_ = drafter_.backbone_.guess(tokens.back(), cache_, scored);
    block.context = last_context();
    drafter_.read_out_->begin(block);
    backend_.finish();
  }

  BlockDrafter& drafter_;
  Backend& backend_;
  KvCache cache_;
  FeatureQueue queue_;
  Scratch last_context_{backend_};
  bool guessed_ = false;
};

std::unique_ptr<DraftSession> BlockDrafter::open() {
  return std::make_unique<BlockSession>(*this, KvCache(pool_));
}

}  // namespace

std::shared_ptr<Drafter> make_block_drafter(std::shared_ptr<const BlockModel> model,
                                            std::shared_ptr<Backend> backend, bool frequent_only) {
  return std::make_shared<BlockDrafter>(std::move(model), std::move(backend), frequent_only);
}

}  // namespace kapitsa
