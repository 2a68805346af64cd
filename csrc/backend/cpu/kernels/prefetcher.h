// When a quantised product asks for the weights that it will need next.
#pragma once

#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

// Weights that lie further on. Asked for in one go, lines fill the processor's queue of misses and
// stall the arithmetic, so the kernels ask for them one at a time as they work.
struct Upcoming {
  const std::byte* far;   // from memory into the second-level cache
  const std::byte* near;  // and from there into the first

  KAPITSA_INLINE void fetch(int at) const {
    asm volatile("");  // or the compiler gathers the requests in one place
    __builtin_prefetch(far + at, 0, 2);
    __builtin_prefetch(near + at);
  }
  KAPITSA_INLINE Upcoming after(int bytes) const { return {far + bytes, near + bytes}; }
};

// A product of many rows sweeps its panel several times. If only the first sweep asked for weights,
// memory would idle during the others, so each asks for its share of the next panel.
class Prefetcher {
 public:
  KAPITSA_INLINE Prefetcher(const PanelProduct& product, int first_row, int rows)
      : share_((ptrdiff_t{rows} << kShareBits) / product.in.count) {
    const int later_rows = product.in.count - lesser(kBandRows, product.in.count);
    const ptrdiff_t lead = product.panel_bytes * (later_rows + first_row) / product.in.count;
    far_ = product.panel + lead + 2 * kPrefetchBytes;
  }

  // What to ask for while the sweep works on these weights.
  KAPITSA_INLINE Upcoming pass(const std::byte* weights, int bytes) {
    const Upcoming upcoming = {far_, weights + kPrefetchBytes / 2};
    far_ += bytes * share_ >> kShareBits;
    return upcoming;
  }

 private:
  static constexpr int kShareBits = 16;
  const std::byte* far_;
  ptrdiff_t share_;  // in fixed point
};

}  // namespace kapitsa::cpu::KAPITSA_ISA
