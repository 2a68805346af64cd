#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "draft/drafter.h"
#include "model/model.h"
#include "model/native_file.h"

namespace kapitsa {

// A drafter whose layers compute only queries, and read the target's own keys and values. A step
// takes a token and a state: the target's final one, or its own last. It has no cache, so every
// step stands at the anchor's position and sees the same history.
struct AssistantModel {
  std::shared_ptr<const Model> target;
  Model model;    // its layers name the target's cache groups
  Linear narrow;  // from the token's embedding and the state, side by side
  Linear widen;   // to the next state

  // With centroids, only the tokens of the best few clusters count.
  Linear centroids;
  int clusters_used = 0;
  std::vector<Token> clustered;  // cluster by cluster, all of one size
};

// Throws, naming both values, if the drafter does not fit the target.
std::shared_ptr<AssistantModel> load_assistant(const NativeFile& file,
                                               std::shared_ptr<const Model> target,
                                               Backend& backend,
                                               const std::function<void()>& poll = {});

// With `frequent_only` it scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_assistant_drafter(const std::shared_ptr<const AssistantModel>& model,
                                                const std::shared_ptr<Backend>& backend,
                                                bool frequent_only);

}  // namespace kapitsa
