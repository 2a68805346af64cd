#include "backend/cpu/products.h"

#include <algorithm>
#include <array>

#include "backend/cpu/for_each_row.h"
#include "backend/cpu/panel_tasks.h"

namespace kapitsa::cpu {

namespace {

// A long span needs a rotation to spread the input's outliers, and ternary weights may lack one.
int input_span(const Matrix& matrix) {
  const DType type = matrix.shape().type;
  return dtype_bits(type) == 2 && matrix.rotation().factors == nullptr ? kGroup : input_span(type);
}

int64_t groups_of(Rows in, const Matrix& matrix) {
  return round_up(in.width, input_span(matrix)) / kGroup;
}

// In place, since a copy of fields that were just written would wait for the last task's stores.
void move_to_panel(PanelProduct& job, const Product& product, int panel) {
  const int first = panel * kPanel;
  job.panel = packed(*product.projection.matrix).panel(product.part, panel);
  job.outputs = std::min(kPanel, job.out_stride - first);
  job.out += first;
  if (job.bias != nullptr) job.bias += first;
}

}  // namespace

void Products::run(Rows in, std::span<Product> products, Fused fused) {
  inputs_used_ = 0;
  const auto prepare = [&](int row, int /*thread*/) { prepare_row(in, fused.norm, row); };
  if (hook_) {
    if (fused.producer != nullptr) pool_.run({fused.producer, 1});
    if (fused.norm.gain != nullptr) pool_.run(row_job(in), prepare);
    fused = {.activation = fused.activation};
    hook_(in, products);
  }
  find_bands(in, products);
  first_panels_.clear();
  for (const Product& product : products) first_panels_.push_back(first_panel(in, product));

  const bool gated = fused.activation != nullptr;
  if (gated) ups_.reserve(static_cast<size_t>(in.count) * kPanel);
  panel_ends_.clear();
  PanelTasks tasks(pool_);
  const size_t count = products.size() / (gated ? 2 : 1);
  for (size_t at = 0; at < count; ++at) {
    const ptrdiff_t up_bytes = gated ? first_panels_[at + count].panel_bytes : 0;
    tasks.add(static_cast<int>(ceil_div(products[at].projection.out.width, kPanel)),
              first_panels_[at].panel_bytes + up_bytes, products[at].rows);
    panel_ends_.push_back(tasks.panels());
  }
  const auto multiply_panel = [&](int task, int thread) {
    auto [panel, block] = tasks[task];
    const auto index = std::ranges::upper_bound(panel_ends_, panel) - panel_ends_.begin();
    if (index > 0) panel -= panel_ends_[index - 1];
    PanelProduct job = first_panels_[index];
    move_to_panel(job, products[index], panel);
    if (!tasks.keep_rows(block, job)) return;
    if (gated) {
      PanelProduct up = first_panels_[index + count];
      move_to_panel(up, products[index + count], panel);
      tasks.keep_rows(block, up);
      job.up = up.out = ups_[thread];
      up.out_stride = kPanel;
      multiply(up);
      job.activation = fused.activation;
    }
    multiply(job);
  };

  std::array<Stage, 3> stages;
  size_t used = 0;
  if (fused.producer != nullptr) stages[used++] = *fused.producer;
  if (fused.norm.gain != nullptr || inputs_used_ > 0) stages[used++] = {row_job(in), prepare};
  stages[used++] = {tasks.job(in.width), multiply_panel};
  pool_.run(std::span(stages).first(used));
}

void Products::multiply(const PanelProduct& job) const {
  (job.quantized != nullptr ? kernels_.quantized_product : kernels_.float_product)(job);
}

void Products::prepare_row(Rows in, const Norm& norm, int row) {
  float* values = row_of(in, row);
  if (norm.gain != nullptr)
    kernels_.rms_norm(row_of(norm.from, row), norm.gain, norm.epsilon, in.width, values);
  for (Quantized& input : std::span(inputs_).first(inputs_used_)) {
    const Matrix& matrix = *input.matrix;
    const auto [first, rows] = bands_[row];
    kernels_.quantize_row({values, in.width, matrix.rotation(), input_span(matrix),
                           &input.groups[first * groups_of(in, matrix) + row - first], rows});
  }
}

void Products::find_bands(Rows in, std::span<const Product> products) {
  bands_.resize(std::max<size_t>(bands_.size(), in.count));
  for (const Product& product : products) {
    for (int row = 0; row < product.rows; ++row) {
      const int first = row - row % kBandRows;
      bands_[product.first_row + row] = {product.first_row + first,
                                         std::min(kBandRows, product.rows - first)};
    }
  }
}

// Where prepare_row will put it. Matrices that round and rotate their input alike share the work.
const ActivationGroup* Products::quantized(Rows in, const Product& product) {
  const Matrix& matrix = *product.projection.matrix;
  const int span = input_span(matrix);
  const int64_t groups = groups_of(in, matrix);
  for (const Quantized& input : std::span(inputs_).first(inputs_used_)) {
    if (input_span(*input.matrix) == span && input.matrix->rotates_like(matrix))
      return &input.groups[product.first_row * groups];
  }
  if (inputs_used_ == count_of(inputs_)) inputs_.emplace_back();
  Quantized& input = inputs_[inputs_used_++];
  input.matrix = &matrix;
  input.groups.resize(std::max<size_t>(input.groups.size(), in.count * groups));
  return &input.groups[product.first_row * groups];
}

PanelProduct Products::first_panel(Rows in, const Product& product) {
  const Projection& projection = product.projection;
  const PackedMatrix& matrix = packed(*projection.matrix);
  const DType type = matrix.shape().type;
  return {.panel = matrix.panel(product.part, 0),
          .panel_bytes = static_cast<ptrdiff_t>(matrix.panel_bytes()),
          .type = type,
          .format = format_of(type),
          .in = slice(in, product.first_row, product.rows),
          .quantized = is_quantized(type) ? quantized(in, product) : nullptr,
          .input_span = input_span(matrix),
          .outputs = kPanel,
          .bias = projection.bias,
          .out = row_of(projection.out, product.first_row),
          .out_stride = projection.out.width,
          .accumulate = projection.accumulate};
}

}  // namespace kapitsa::cpu
