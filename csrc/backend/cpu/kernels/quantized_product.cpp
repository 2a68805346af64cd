// Quantised weights times 8-bit activations.
//
// Each output is built group by group in column order: the exact integer dot product, times the
// product of the two scales, is added by one FMA. The row count only decides how much of that is in
// registers at once.
#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr int kVectors = kPanel / kLanes;

template <int Bits>
constexpr int kCodeBytes = kLanes * kGroup * Bits / 8;
template <int Bits>
constexpr int kGroupBytes = kScaleBytes + kVectors * kCodeBytes<Bits>;

// One group, for `Rows` rows and kDotVectors vectors of outputs. Codes are unpacked once for all.
template <int Bits, int Rows>
KAPITSA_INLINE void add_tile(const std::byte* weights, int first_vector, const ActivationGroup* in,
                             Floats (*totals)[kVectors]) {
  using Ops = Dot<Bits>;
  typename Ops::Sums sums[Rows][kDotVectors];
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < kDotVectors; ++v) sums[row][v] = Ops::start(in[row]);
  }
  KAPITSA_UNROLL
  for (int part = 0; part < kParts; ++part) {
    typename Ops::Codes codes[kDotVectors];
    KAPITSA_UNROLL
    for (int v = 0; v < kDotVectors; ++v) {
      codes[v] = Ops::unpack(weights + kScaleBytes + (first_vector + v) * kCodeBytes<Bits>, part);
    }
    KAPITSA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const int8_t* four = in[row].codes + 4 * (part / 2) + 16 * (part % 2);
      KAPITSA_UNROLL
      for (int v = 0; v < kDotVectors; ++v) sums[row][v] = Ops::add(sums[row][v], codes[v], four);
    }
  }
  KAPITSA_UNROLL
  for (int v = 0; v < kDotVectors; ++v) {
    const Floats scales =
        load(reinterpret_cast<const Half*>(weights) + (first_vector + v) * kLanes);
    KAPITSA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats& total = totals[row][first_vector + v];
      total = fma(Ops::finish(sums[row][v], in[row]), scales * splat(in[row].scale), total);
    }
  }
}

// Takes all rows through a group before the next, so that reading memory and multiplying overlap.
template <int Bits, int Rows>
void multiply_band(const PanelProduct& product, int first_row, int groups) {
  constexpr int kWholeTiles = Rows / kDotRows * kDotRows;
  Floats totals[Rows][kVectors] = {};
  const std::byte* weights = product.panel;
  const ActivationGroup* in = product.quantized + static_cast<ptrdiff_t>(first_row) * groups;
  for (int group = 0; group < groups; ++group, weights += kGroupBytes<Bits>, in += Rows) {
    KAPITSA_UNROLL
    for (int at = 0; at < kGroupBytes<Bits>; at += kCacheLine) {
      __builtin_prefetch(weights + kPrefetchBytes + at);
    }
    for (int vector = 0; vector < kVectors; vector += kDotVectors) {
      for (int row = 0; row < kWholeTiles; row += kDotRows) {
        add_tile<Bits, kDotRows>(weights, vector, in + row, totals + row);
      }
      if constexpr (Rows > kWholeTiles) {
        add_tile<Bits, Rows - kWholeTiles>(weights, vector, in + kWholeTiles, totals + kWholeTiles);
      }
    }
  }
  for (int row = 0; row < Rows; ++row) {
    float sums[kPanel];
    for (int v = 0; v < kVectors; ++v) store(sums + v * kLanes, totals[row][v]);
    write_sums(product, first_row + row, sums);
  }
}

template <int Bits, int Rows = 1>
void multiply_band_of(int rows, const PanelProduct& product, int first_row, int groups) {
  if constexpr (Rows < kBandRows) {
    if (rows > Rows) return multiply_band_of<Bits, Rows + 1>(rows, product, first_row, groups);
  }
  return multiply_band<Bits, Rows>(product, first_row, groups);
}

}  // namespace

void quantize_row(const float* in, int width, ActivationGroup* out, int stride) {
  for (int at = 0; at < width; at += kGroup, out += stride) {
    const int count = width - at;
    const Floats low = load(in + at, count);
    const Floats high = count > kLanes ? load(in + at + kLanes, count - kLanes) : splat(0);
    const float largest = max_of_lanes(max(max(low, high), splat(0) - min(low, high)));
    const Floats inverse = splat(largest > 1e-30F ? 127 / largest : 0);
    const int32_t sum =
        store_codes(out->codes, low * inverse) + store_codes(out->codes + kLanes, high * inverse);
    out->scale = largest / 127;
    out->q4_offset = -8 * sum;
    out->q8_offset = -128 * sum;
  }
}

void quantized_product(const PanelProduct& product) {
  const int groups = (product.in.width + kGroup - 1) / kGroup;
  for (int row = 0; row < product.in.count; row += kBandRows) {
    if (product.type == DType::kQ4) {
      multiply_band_of<4>(product.in.count - row, product, row, groups);
    } else {
      multiply_band_of<8>(product.in.count - row, product, row, groups);
    }
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
