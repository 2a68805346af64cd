#pragma once

#include <memory>

#include "draft/text/translator.h"

namespace kapitsa {

// Guesses with a model that has another vocabulary. The model follows the text in its own tokens,
// and the two meet in bytes. `vocabularies` is of the target and `draft`. With `frequent_only` it
// scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_text_drafter(std::shared_ptr<const VocabularyPair> vocabularies,
                                           std::shared_ptr<const Model> draft,
                                           const std::shared_ptr<Backend>& backend,
                                           bool frequent_only);

}  // namespace kapitsa
