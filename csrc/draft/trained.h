// What the trained drafters share. The checks throw Misfit, and name both values.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "model/named_integers.h"
#include "model/tensor_source.h"

namespace kapitsa {

// "mtp", "eagle3" or "assistant". A block drafter's file lacks this entry.
inline constexpr std::string_view kDrafterKindEntry = "drafter_kind";

void check_target_sizes(const Model& target, int hidden, int vocabulary);
void check_target_depth(const Model& target, int layers);  // 0 if the drafter does not say

// The setting "taps" counts the target's layers that a drafter reads, and "taps.N" gives each one's
// number, where -1 is the embedding; see Capture. There may be none.
std::vector<int> take_taps(NamedIntegers& settings, int least);
void check_taps(const Model& target, std::span<const int> layers);

// Gives `model` the file's embedding and head, or else the target's. Returns the target's id for
// each row of a head that scores a reduced vocabulary, and otherwise nothing. The entry
// "target_ids" has those ids as 32-bit integers.
std::vector<Token> load_tables(TensorSource& source, Model& model, const Model& target);

}  // namespace kapitsa
