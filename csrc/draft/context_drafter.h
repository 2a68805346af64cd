#pragma once

#include <memory>

#include "draft/drafter.h"

namespace kapitsa {

// Guesses from text it has seen, with no model. It has three sources: what followed the same ending
// earlier in this sequence, the same in past replies, and what the target last ranked highest after
// the same few tokens, on any verified row. The last two hold for one scope, have a fixed size, and
// are never stored.
std::shared_ptr<Drafter> make_context_drafter();

}  // namespace kapitsa
