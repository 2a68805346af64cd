// The operations on logits.
#pragma once

#include "backend/metal/stream.h"

namespace kapitsa::metal {

void top_choices(Stream& stream, Rows logits, int choices, TopChoices* out);
void rank(Stream& stream, Rows logits, int choices, const Ranking& out);
void accept(Stream& stream, const KfTree& tree, Rows logits, const TopChoices* top,
            const Draw& draw, KfPath* out);
void guess(Stream& stream, const TopChoices* top, const Draw& draw, Token* out);
void describe_ranks(Stream& stream, const Ranking& ranking, const float* gain, const float* bias,
                    Rows out);

}  // namespace kapitsa::metal
