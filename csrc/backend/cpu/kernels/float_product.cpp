// Unquantised weights times float activations. Each output is one chain of FMAs in column order.
#include "backend/cpu/kernels/multiply_add.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr int kRowsAtOnce = 48;

template <typename Element>
void multiply_panel(const PanelProduct& product) {
  // A stretch of columns stays in the first-level cache for all rows, while the next one arrives.
  constexpr int kColumns = kPrefetchBytes / (kPanel * static_cast<int>(sizeof(Element)));
  const auto* panel = reinterpret_cast<const Element*>(product.panel);
  const Rows in = product.in;
  for (int first = 0; first < in.count; first += kRowsAtOnce) {
    const int rows = lesser(kRowsAtOnce, in.count - first);
    alignas(kCacheLine) float sums[kRowsAtOnce][kPanel];
    for (int column = 0; column < in.width; column += kColumns) {
      const int steps = lesser(kColumns, in.width - column);
      const Element* weights = panel + static_cast<ptrdiff_t>(column) * kPanel;
      multiply_add(MultiplyAdd<Element>{
          .rows = rows,
          .vectors = kPanel / kLanes,
          .steps = steps,
          .left = in.data + static_cast<ptrdiff_t>(first) * in.width + column,
          .left_stride = in.width,
          .right = weights,
          .right_step = kPanel,
          .right_vector = kLanes,
          .sums = &sums[0][0],
          .sums_stride = kPanel,
          .from_zero = column == 0,
          .upcoming = weights + kColumns * kPanel,
      });
    }
    write_sums(product, first, rows, sums);
  }
}

}  // namespace

void float_product(const PanelProduct& product) {
  if (product.type == DType::kBF16) {
    multiply_panel<BFloat>(product);
  } else if (product.type == DType::kF16) {
    multiply_panel<Half>(product);
  } else {
    multiply_panel<float>(product);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
