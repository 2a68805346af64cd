#include "kflash/division.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {

Division::Division(std::span<const Share> shares, const Company& others,
                   std::span<const int> allowed, const CostModel& cost, double spent_ms,
                   double rate) {
  Company pass = others;
  for (const Share& share : shares) pass = pass.with(1, share.context, 1);
  const auto add_option = [&](int rows) {
    Load billed = pass.load;
    const auto size = std::ranges::lower_bound(allowed, rows);
    billed.rows = size == allowed.end() ? rows : *size;
    options_[count_++] = {rows, pass.expected, spent_ms + cost(billed)};
  };
  add_option(pass.load.rows);
  if (pass.load.rows >= allowed.back()) return;

  std::array<int, kMaxTreeRows> given = {};  // there are fewer shares than that, or no room
  const auto take_row = [&] {
    int best = -1;
    double best_gain = 0;
    for (int at = 0; at < count_of(shares); ++at) {
      const Share& share = shares[at];
      if (given[at] + 1 == count_of(share.weights)) continue;
      const double gain =
          share.weights[given[at] + 1] - rate * cost.per_row_of_context(share.context);
      if (best < 0 || gain > best_gain) {
        best = at;
        best_gain = gain;
      }
    }
    if (best < 0) return false;
    takers_[taken_++] = best;
    pass.expected += shares[best].weights[++given[best]];
    pass.load.rows += 1;
    pass.load.row_context += shares[best].context;
    return true;
  };
  for (const int rows : allowed) {
    if (rows <= pass.load.rows) continue;
    if (!take_row()) break;
    while (pass.load.rows < rows && take_row()) {
    }
    add_option(rows);
  }
}

void Division::assign(const TreeOption& option, std::span<Share> shares) const {
  for (Share& share : shares) share.rows = 1;
  for (int at = 0; at < std::min(taken_, option.rows - options_[0].rows); ++at) {
    ++shares[takers_[at]].rows;
  }
}

}  // namespace kapitsa
