#pragma once

#include <memory>

#include "draft/drafter.h"
#include "model/model.h"

namespace kapitsa {

// Whether both models mean the same by each id. Their tables may be padded differently. Throws if
// they differ and one of them has no tokenizer, since it then cannot draft in any way.
bool same_vocabulary(const Model& target, const Model& draft);

// Guesses with a smaller model that has the same vocabulary. Each step is one pass over a growing
// tree of its own, so it expands several nodes at once, and scores the other drafters' guesses
// along the way. With `frequent_only` it scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_model_drafter(const Model& target, std::shared_ptr<const Model> draft,
                                            const std::shared_ptr<Backend>& backend,
                                            bool frequent_only = false);

}  // namespace kapitsa
