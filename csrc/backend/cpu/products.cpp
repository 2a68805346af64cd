#include "backend/cpu/products.h"

#include <algorithm>

namespace kapitsa::cpu {

void Products::run(Rows in, std::span<const Product> products) {
  int panels = 0;
  bool quantized = false;
  panel_ends_.clear();
  for (const Product& product : products) {
    const PackedMatrix& matrix = packed(*product.projection.matrix);
    panels += static_cast<int>(ceil_div(product.projection.out.width, kPanel));
    panel_ends_.push_back(panels);
    quantized = quantized || is_quantized(matrix.shape().type);
  }
  if (quantized) quantize(in, products);
  pool_.run(panels, [&](int panel, int /*thread*/) {
    const auto index = std::ranges::upper_bound(panel_ends_, panel) - panel_ends_.begin();
    multiply_panel(in, products[index], panel - (index == 0 ? 0 : panel_ends_[index - 1]));
  });
}

void Products::quantize(Rows in, std::span<const Product> products) {
  bands_.resize(std::max<size_t>(bands_.size(), in.count));
  for (const Product& product : products) {
    for (int row = 0; row < product.rows; ++row) {
      const int first = row - row % kBandRows;
      bands_[product.first_row + row] = {product.first_row + first,
                                         std::min(kBandRows, product.rows - first)};
    }
  }
  const int64_t groups = ceil_div(in.width, kGroup);
  activations_.resize(std::max<size_t>(activations_.size(), in.count * groups));
  for_each_row(pool_, in, [&](int row) {
    const auto [first, rows] = bands_[row];
    kernels_.quantize_row(row_of(in, row), in.width, &activations_[first * groups + row - first],
                          rows);
  });
}

void Products::multiply_panel(Rows in, const Product& product, int panel) const {
  const Projection& projection = product.projection;
  const PackedMatrix& matrix = packed(*projection.matrix);
  const DType type = matrix.shape().type;
  const int first = panel * kPanel;
  const int64_t first_group = product.first_row * ceil_div(in.width, kGroup);
  const auto kernel = is_quantized(type) ? kernels_.quantized_product : kernels_.float_product;
  kernel({.panel = matrix.panel(product.part, panel),
          .type = type,
          .format = format_of(type),
          .in = slice(in, product.first_row, product.rows),
          .quantized = is_quantized(type) ? &activations_[first_group] : nullptr,
          .outputs = std::min(kPanel, projection.out.width - first),
          .bias = projection.bias != nullptr ? projection.bias + first : nullptr,
          .out = row_of(projection.out, product.first_row) + first,
          .out_stride = projection.out.width,
          .accumulate = projection.accumulate});
}

}  // namespace kapitsa::cpu
