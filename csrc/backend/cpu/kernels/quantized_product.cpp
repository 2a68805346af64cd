// Quantised weights times 8-bit activations.
//
// Each output is built group by group in column order: the exact integer dot product of the
// codes, times the product of the two scales, is added by one FMA, and a bias by another.
// Two groups that share the weights' scale count as one. There the activations' scale is left out
// until a long input span is summed, which leaves a third of the work outside the dot products.
// The row count only decides how much of that is in registers at once.
//
// The tables whose steps span whole groups share one kernel, under Scaling::kTable. It turns each
// code into its level as it unpacks it, and goes on as with 8-bit codes. The table's unit
// multiplies the finished sum.
#include "backend/cpu/kernels/declarations.h"
#include "backend/cpu/kernels/prefetcher.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr int kVectors = kPanel / kLanes;

template <int Bits>
constexpr int kCodeBytes = kLanes * kGroup * Bits / 8;

template <Scaling Kind>
constexpr bool kInHalves = Kind == Scaling::kTwoLevelHalves || Kind == Scaling::kHalfFloors ||
                           Kind == Scaling::kTableHalves;

template <Scaling Kind>
constexpr bool kHasTable = Kind == Scaling::kTable || Kind == Scaling::kTableHalves;

// Where there is a bias anyway, centring is needless work. Only 8-bit codes are stored centred.
template <int Bits, Scaling Kind>
constexpr bool kCentred = Bits == 8 || (Kind != Scaling::kAffine && Kind != Scaling::kTwoLevel &&
                                        Kind != Scaling::kHalfFloors);

// One group of a panel.
struct Group {
  const std::byte* records;  // of its span
  int index;                 // within the span
  const std::byte* codes;
  DType float_type;
  Scaling scaling;
  const int8_t* levels;
};

struct Factors {
  Floats scale;
  Floats bias;  // the weight that a code of zero stands for
};

template <typename Element>
KAPITSA_INLINE Floats field(const Group& group, int offset, int vector) {
  return load(reinterpret_cast<const Element*>(group.records + offset * kPanel) + vector * kLanes);
}

template <typename Element>
KAPITSA_INLINE Factors affine_factors(const Group& group, int vector) {
  return {field<Element>(group, 0, vector), field<Element>(group, sizeof(Element), vector)};
}

KAPITSA_INLINE Floats table_scale(const Group& group, int vector) {
  if (group.scaling == Scaling::kTableExponent) {
    // Adding this leaves a signed byte's own eight bits lowest, and a ninth that makes the sign.
    const Floats power = low_bits_as_exponent(field<int8_t>(group, 0, vector) + splat(0x1.8p23F));
    return max(power, splat(0) - power);
  }
  const Floats scale = field<Half>(group, 0, vector);
  if (group.scaling == Scaling::kTable) return scale;
  return scale * field<int8_t>(group, 2 + group.index, vector);
}

template <int Bits, Scaling Kind>
KAPITSA_INLINE Factors factors_of(const Group& group, int half, int vector) {
  if constexpr (Kind == Scaling::kTable) return {table_scale(group, vector), splat(0)};
  Factors factors = {field<Half>(group, 0, vector), splat(0)};
  if constexpr (Kind == Scaling::kTwoLevelHalves || Kind == Scaling::kTableHalves) {
    factors.scale = factors.scale * field<int8_t>(group, 2 + 2 * group.index + half, vector);
  } else if constexpr (Kind == Scaling::kTwoLevel || Kind == Scaling::kHalfFloors) {
    const int step = 4 + (kInHalves<Kind> ? 2 * group.index + half : group.index);
    const int depth = step + (kInHalves<Kind> ? 16 : 8);
    factors.scale = factors.scale * field<int8_t>(group, step, vector);
    factors.bias = splat(0) - field<Half>(group, 2, vector) * field<int8_t>(group, depth, vector);
  } else if constexpr (Kind == Scaling::kAffine) {
    if (group.float_type == DType::kBF16) {
      factors = affine_factors<BFloat>(group, vector);
    } else if (group.float_type == DType::kF16) {
      factors = affine_factors<Half>(group, vector);
    } else {
      factors = affine_factors<float>(group, vector);
    }
  }
  if (kCentred<Bits, Kind>) factors.bias = fma(factors.scale, splat(1 << (Bits - 1)), factors.bias);
  return factors;
}

// The codes of one vector of outputs.
template <int Bits, Scaling Kind>
struct Unpacker {
  const std::byte* codes;
  const int8_t* levels;

  KAPITSA_INLINE auto operator()(int part) const {
    if constexpr (kHasTable<Kind>) {
      return look_up(levels, Dot<Bits>::unpack(codes, part));
    } else {
      return Dot<Bits>::unpack(codes, part);
    }
  }
};

template <typename Ops, bool Narrow>
KAPITSA_INLINE typename Ops::Sums start_sums(const ActivationGroup& in, int32_t negated_sum) {
  if constexpr (Narrow) return Ops::start_in_pairs(in.pair_offsets);
  return Ops::start(negated_sum);
}

template <Scaling Kind>
KAPITSA_INLINE void add_term(Floats dot, const Factors& factors, const ActivationGroup& in,
                             int half, Floats& total) {
  total = fma(dot, factors.scale * splat(in.scale), total);
  if constexpr (Kind == Scaling::kAffine || Kind == Scaling::kTwoLevel) {
    total = fma(factors.bias, splat(in.total), total);
  } else if constexpr (Kind == Scaling::kHalfFloors) {
    total = fma(factors.bias, splat(in.scale * static_cast<float>(-in.negated_sums[half])), total);
  }
}

// One group, one half of it or two groups, for `Rows` rows and kDotVectors vectors of outputs.
// Codes are unpacked once for all of the rows. Meanwhile it asks for `lines` upcoming cache lines.
template <int Bits, Scaling Kind, int Groups, int Rows>
KAPITSA_TILE void add_tile(const Group& group, int half, int first_vector,
                           const ActivationGroup* in, int band_rows, Floats (*totals)[kVectors],
                           Upcoming upcoming, int lines) {
  using Ops = Dot<kHasTable<Kind> ? 8 : Bits>;
  constexpr bool kHalves = kInHalves<Kind>;
  constexpr bool kNarrow = Groups == 2 && requires { Ops::start_in_pairs(nullptr); };
  asm volatile("" : "+r"(in));  // so that tiles do not share activations through the stack
  const auto unpacker = [&](int index, int v) {
    const int vector = index * kVectors + first_vector + v;
    return Unpacker<Bits, Kind>{group.codes + vector * kCodeBytes<Bits>, group.levels};
  };
  const auto negated_sum = [&](int row) {
    return kNarrow || !kCentred<Bits, Kind> ? 0 : in[row].negated_sums[kHalves ? half : 2];
  };
  constexpr int kSteps = kHalves ? kParts / 2 : Groups * kParts;
  const auto prefetch = [&](int turn) __attribute__((always_inline)) {
    constexpr int kTurns = kSteps + kDotVectors;
    for (int line = turn * lines / kTurns; line < (turn + 1) * lines / kTurns; ++line) {
      upcoming.fetch(line * kCacheLine);
    }
  };

  typename Ops::Sums sums[Rows][kDotVectors];
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < kDotVectors; ++v)
      sums[row][v] = start_sums<Ops, kNarrow>(in[row], negated_sum(row));
  }
#ifdef KAPITSA_PAIRS_ROWS
  constexpr int kPaired = Rows / 2 * 2;
  if constexpr (kPaired > 0) {
    KAPITSA_UNROLL
    for (int index = 0; index < Groups; ++index) {
      add_row_pairs<Rows / 2>(unpacker(index, 0), kHalves ? 2 * half : 0,
                              kHalves ? 2 * half + 1 : 3, in + index * band_rows, sums);
    }
  }
#else
  constexpr int kPaired = 0;
#endif
  KAPITSA_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    prefetch(step);
    const int index = step / kParts;
    const int part = kHalves ? 2 * step + half : step % kParts;
    typename Ops::Codes codes[kDotVectors];
    KAPITSA_UNROLL
    for (int v = 0; v < kDotVectors; ++v) codes[v] = unpacker(index, v)(part);
    KAPITSA_UNROLL
    for (int row = kPaired; row < Rows; ++row) {
      const int8_t* four = in[index * band_rows + row].codes + 4 * (part / 2) + 16 * (part % 2);
      KAPITSA_UNROLL
      for (int v = 0; v < kDotVectors; ++v) sums[row][v] = Ops::add(sums[row][v], codes[v], four);
    }
  }
  KAPITSA_UNROLL
  for (int v = 0; v < kDotVectors; ++v) {
    prefetch(kSteps + v);
    const Factors factors = factors_of<Bits, Kind>(group, half, first_vector + v);
    KAPITSA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats dot = Ops::finish(sums[row][v], negated_sum(row));
      Floats& total = totals[row][first_vector + v];
      if constexpr (Groups > 1) {
        total = fma(dot, factors.scale, total);
      } else {
        add_term<Kind>(dot, factors, in[row], half, total);
      }
    }
  }
}

template <int Bits, Scaling Kind, int Groups, int Rows>
KAPITSA_INLINE void add_group(const Group& group, int half, const ActivationGroup* in,
                              Floats (*totals)[kVectors], Upcoming upcoming) {
  // As few tiles as hold the rows, and all about as high.
  constexpr int kTiles = (Rows + kDotRows - 1) / kDotRows;
  constexpr int kHeight = (Rows + kTiles - 1) / kTiles;
  constexpr int kWhole = Rows / kHeight * kHeight;
  // They share out the asking.
  constexpr int kCalls = kTiles * kVectors / kDotVectors * (kInHalves<Kind> ? 2 : 1);
  constexpr int kLines = (Groups * kVectors * kCodeBytes<Bits> / kCacheLine + kCalls - 1) / kCalls;
  for (int vector = 0; vector < kVectors; vector += kDotVectors) {
    for (int row = 0; row < kWhole; row += kHeight) {
      add_tile<Bits, Kind, Groups, kHeight>(group, half, vector, in + row, Rows, totals + row,
                                            upcoming, kLines);
      upcoming = upcoming.after(kLines * kCacheLine);
    }
    if constexpr (Rows > kWhole) {
      add_tile<Bits, Kind, Groups, Rows - kWhole>(group, half, vector, in + kWhole, Rows,
                                                  totals + kWhole, upcoming, kLines);
      upcoming = upcoming.after(kLines * kCacheLine);
    }
  }
}

template <int Rows>
KAPITSA_INLINE void add_scaled_rows(const Floats (*sums)[kVectors], const ActivationGroup* scales,
                                    Floats (*totals)[kVectors]) {
  asm volatile("" : "+r"(totals));  // or the compiler moves them in and out of registers
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < kVectors; ++v)
      totals[row][v] = fma(sums[row][v], splat(scales[row].scale), totals[row][v]);
  }
}

// Takes all rows through a group before the next, so that reading memory and multiplying overlap.
template <int Bits, Scaling Kind, int Groups, int Rows>
void multiply_band(const PanelProduct& product, int first_row) {
  const int groups = (product.in.width + Groups * kGroup - 1) / (Groups * kGroup) * Groups;
  const int span_mask =
      Kind == Scaling::kSymmetric && Bits > 2 ? 0 : product.format.span / kGroup - 1;
  const int record_bytes = kPanel * (Kind == Scaling::kSymmetric ? 2 : product.format.record_size);
  const std::byte* weights = product.panel;
  const ActivationGroup* in = product.quantized + static_cast<ptrdiff_t>(first_row) * groups;

  // Another core may have read the outputs last.
  for (int row = first_row; row < first_row + Rows; ++row) {
    const float* out = product.out + static_cast<ptrdiff_t>(row) * product.out_stride;
    for (int v = 0; v < kVectors; ++v) __builtin_prefetch(out + v * kLanes, 1);
  }
  Floats totals[Rows][kVectors] = {};
  const LevelTable* table = product.format.table;
  Group group = {nullptr,
                 0,
                 nullptr,
                 product.format.float_type,
                 product.format.scaling,
                 kHasTable<Kind> ? table->levels : nullptr};
  Prefetcher prefetcher(product, first_row, Rows);
  const auto add_groups = [&](int first, int end, auto* sums) __attribute__((always_inline)) {
    for (int index = first; index < end; index += Groups, in += Groups * Rows) {
      group.index = index & span_mask;
      if (group.index == 0) {
        group.records = weights;
        const Upcoming records = prefetcher.pass(weights, record_bytes);
        for (int at = 0; at < record_bytes; at += kCacheLine) records.fetch(at);
        weights += record_bytes;
      }
      group.codes = weights;
      const Upcoming codes = prefetcher.pass(weights, Groups * kVectors * kCodeBytes<Bits>);
      weights += Groups * kVectors * kCodeBytes<Bits>;
      add_group<Bits, Kind, Groups, Rows>(group, 0, in, sums, codes);
      if constexpr (kInHalves<Kind>) {
        add_group<Bits, Kind, Groups, Rows>(group, 1, in, sums, codes.after(kCodeBytes<Bits>));
      }
    }
  };
  if constexpr (Groups == 1) {
    add_groups(0, groups, totals);
  } else {
    for (int first = 0; first < groups; first += kLongInputSpan / kGroup) {
      const ActivationGroup* scales = in;
      Floats sums[Rows][kVectors] = {};
      add_groups(first, lesser(groups, first + kLongInputSpan / kGroup), sums);
      add_scaled_rows<Rows>(sums, scales, totals);
    }
  }
  alignas(kCacheLine) float sums[Rows][kPanel];
  for (int row = 0; row < Rows; ++row) {
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kHasTable<Kind>) totals[row][v] = totals[row][v] * splat(table->unit);
      store(sums[row] + v * kLanes, totals[row][v]);
    }
  }
  write_sums(product, first_row, Rows, sums);
}

template <int Bits, Scaling Kind, int Groups = 1, int Rows = kBandRows>
void multiply(const PanelProduct& product, int row = 0) {
  for (; row + Rows <= product.in.count; row += Rows) {
    multiply_band<Bits, Kind, Groups, Rows>(product, row);
  }
  if constexpr (Rows > 1) {
    if (row < product.in.count) multiply<Bits, Kind, Groups, Rows - 1>(product, row);
  }
}

template <Scaling Kind, int... Bits>
void multiply_any_of(const PanelProduct& product) {
  ((product.format.bits == Bits ? multiply<Bits, Kind>(product) : void()), ...);
}

}  // namespace

void quantized_product(const PanelProduct& product) {
  if (product.type == DType::kQ4G64) return multiply<4, Scaling::kSymmetric, 2>(product);
  if (product.type == DType::kQ6G64) return multiply<6, Scaling::kSymmetric, 2>(product);
  if (product.input_span > kGroup) return multiply<2, Scaling::kSymmetric, 2>(product);
  const Scaling scaling = product.format.scaling;
  if (scaling == Scaling::kSymmetric) multiply_any_of<Scaling::kSymmetric, 2, 4, 6, 8>(product);
  if (scaling == Scaling::kAffine) multiply_any_of<Scaling::kAffine, 2, 4, 6, 8>(product);
  if (scaling == Scaling::kTwoLevel) multiply_any_of<Scaling::kTwoLevel, 4, 6>(product);
  if (scaling == Scaling::kTwoLevelHalves) multiply_any_of<Scaling::kTwoLevelHalves, 4, 6>(product);
  if (scaling == Scaling::kHalfFloors) multiply_any_of<Scaling::kHalfFloors, 2, 4>(product);
  if (scaling == Scaling::kTableHalves) return multiply<4, Scaling::kTableHalves>(product);
  if (product.format.table != nullptr) multiply<4, Scaling::kTable>(product);
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
