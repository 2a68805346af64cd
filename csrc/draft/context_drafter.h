#pragma once

#include <memory>

#include "draft/drafter.h"

namespace kapitsa {

// Guesses from text it has seen, with no model. It has two sources: what followed the same ending
// earlier in this sequence, and what the target last ranked highest after the same few tokens, on
// any verified row of any sequence in its scope. The second is a table of fixed size, and is never
// stored.
std::shared_ptr<Drafter> make_context_drafter();

}  // namespace kapitsa
