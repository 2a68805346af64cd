// DFlash: the children of every node are the best tokens of the row for its depth.
#include "draft/block/read_out.h"

namespace kapitsa {
namespace {

constexpr int kChildren = 16;

class DFlash final : public ReadOut {
 public:
  explicit DFlash(Backend& backend) : shortlist_(backend, kChildren) {}

  void begin(const Block& block) override { shortlist_.rank(block.logits); }

  void expand(const Block& block, const Expansion& expansion) override {
    for (const int node : expansion.nodes) {
      offer_scores(block, expansion, node, shortlist_[expansion.candidates[node].depth]);
    }
  }

 private:
  Shortlist shortlist_;
};

struct NoWeights final : ReadOutWeights {
  std::unique_ptr<ReadOut> open(Backend& backend) const override {
    return std::make_unique<DFlash>(backend);
  }
};

}  // namespace

std::unique_ptr<ReadOutWeights> load_dflash(TensorSource& /*source*/, NamedIntegers& /*settings*/,
                                            const BlockShape& /*shape*/) {
  return std::make_unique<NoWeights>();
}

}  // namespace kapitsa
