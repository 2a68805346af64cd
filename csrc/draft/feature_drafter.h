#pragma once

#include <memory>
#include <vector>

#include "draft/drafter.h"
#include "model/decoder.h"

namespace kapitsa {

// A drafter that reads the target's state at one position with the token at the next, and predicts
// the token after that. Deeper guesses feed its own output back in. MTP heads and EAGLE-3 are such.
struct FeatureModel {
  std::shared_ptr<const Model> target;
  Model model;  // its own layers, which have a cache
  std::vector<int> target_layers;
  std::vector<Token> target_ids;  // of the head's rows, if it scores a reduced vocabulary

  int state_width() const { return model.spec.hidden * std::max(model.spec.streams, 1); }
};

// Its operations, with their working memory.
class FeatureNetwork {
 public:
  virtual ~FeatureNetwork() = default;

  // From the target layers' states, side by side, to its own.
  virtual Rows states_of(Rows features) { return features; }

  // Starts a pass over the pairs of a state and the token that followed it. The result's `hidden`
  // is what the rows' children get as their states.
  virtual Logits start(std::span<const Segment> segments, Rows states,
                       std::span<const Token> tokens, Wanted wanted) = 0;

  // Whether it honours Wanted::unfinished, and scores tokens by the ids that it reads.
  virtual bool can_run_ahead() const { return false; }
};

// With `frequent_only` it scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_feature_drafter(std::shared_ptr<const FeatureModel> model,
                                              std::unique_ptr<FeatureNetwork> network,
                                              const std::shared_ptr<Backend>& backend,
                                              bool frequent_only);

}  // namespace kapitsa
