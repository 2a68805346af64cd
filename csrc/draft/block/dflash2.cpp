// DFlash2: a selector rescores each depth's best tokens for the parent that they would follow.
//
//   score(parent, child) = logit(child) + sum(predecessor[parent] * query(row) * successor[child])
//
// Its convolutions are part of the backbone, since LiLiCorr may have them too.
#include <algorithm>
#include <array>

#include "base/check.h"
#include "draft/block/read_out.h"

namespace kapitsa {
namespace {

struct Selector final : ReadOutWeights {
  int children = 0;
  Linear query;
  Linear predecessor, successor;  // tables, on the host

  std::unique_ptr<ReadOut> open(Backend& backend) const override;
};

class DFlash2 final : public ReadOut {
 public:
  DFlash2(const Selector& weights, Backend& backend)
      : weights_(weights),
        shortlist_(backend, weights.children),
        queries_(backend),
        parent_(backend.host()),
        children_(backend.host()) {}

  void begin(const Block& block) override {
    shortlist_.rank(block.logits);
    query_rows_ = queries_.project(weights_.query, block.hidden);
  }

  void expand(const Block& block, const Expansion& expansion) override {
    const Matrix& predecessor = *weights_.predecessor.matrix;
    int unpacked_depth = -1;
    Rows children = {};
    for (const int node : expansion.nodes) {
      const Candidate& parent = expansion.candidates[node];
      if (parent.token >= predecessor.shape().rows) continue;
      const Scores best = shortlist_[parent.depth];
      if (parent.depth != unpacked_depth) {
        children = children_.embedded(*weights_.successor.matrix, best.tokens);
        unpacked_depth = parent.depth;
      }
      const float* before = parent_.embedded(predecessor, {&parent.token, 1}).data;
      const float* query = row_of(query_rows_, parent.depth);

      std::array<float, kMostRanks> scores = {};
      for (int child = 0; child < children.count; ++child) {
        const float* after = row_of(children, child);
        float sum = 0;
        for (int at = 0; at < children.width; ++at) sum += before[at] * query[at] * after[at];
        scores[child] = best.logits[child] + sum;
      }
      offer_among(block, expansion, node, best.tokens, std::span(scores).first(children.count));
    }
  }

 private:
  const Selector& weights_;
  Shortlist shortlist_;
  Scratch queries_, parent_, children_;
  Rows query_rows_ = {};
};

std::unique_ptr<ReadOut> Selector::open(Backend& backend) const {
  return std::make_unique<DFlash2>(*this, backend);
}

}  // namespace

std::unique_ptr<ReadOutWeights> load_dflash2(TensorSource& source, NamedIntegers& settings,
                                             const BlockShape& shape) {
  require(shape.scored == shape.vocabulary, "DFlash2 with a reduced vocabulary is not supported");
  auto selector = std::make_unique<Selector>();
  const int rank = settings.take("rank", 1, 1 << 14);
  selector->children = settings.take("children", 1, std::min(kMostRanks, shape.scored));
  selector->query = source.linear("selector.query", rank, shape.hidden);
  selector->predecessor = source.host_linear("selector.predecessor", shape.vocabulary, rank);
  selector->successor = source.host_linear("selector.successor", shape.vocabulary, rank);
  return selector;
}

}  // namespace kapitsa
