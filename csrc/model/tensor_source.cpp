#include "model/tensor_source.h"

#include <cstring>
#include <utility>

#include "base/check.h"

namespace kapitsa {

TensorSource::TensorSource(const NativeFile& file, Backend& backend, Model& owner,
                           std::function<void()> poll, MatrixLoader loader)
    : file_(file),
      backend_(backend),
      owner_(owner),
      poll_(std::move(poll)),
      loader_(std::move(loader)) {}

MatrixShape TensorSource::take(const std::string& name, int rows, int64_t cols) {
  if (poll_) poll_();
  const MatrixShape shape = file_.entry(name).shape;
  require(shape.rows == rows && shape.cols == cols, file_.path(), ": tensor ", name, " has shape [",
          shape.rows, ", ", shape.cols, "], expected [", rows, ", ", cols, "]");
  require(cols > 0, file_.path(), ": tensor ", name, " is empty");
  used_.insert(name);
  owner_.weight_bytes += shape.bytes();
  return shape;
}

void TensorSource::take_matrix(const std::string& name, int rows, int cols) {
  take(name, rows, cols);
  if (!has(name + kRotationSuffix)) return;
  take(name + kRotationSuffix, 1, cols);
  if (has(name + kRotationBlockSuffix)) take(name + kRotationBlockSuffix, 1, 1);
}

std::shared_ptr<const Matrix> TensorSource::matrix(const std::string& name, int rows, int cols,
                                                   int parts) {
  take_matrix(name, parts * rows, cols);
  return loader_ ? loader_(name, parts) : file_.load_matrix(name, parts, backend_);
}

Linear TensorSource::linear(const std::string& name, int rows, int cols) {
  return {.matrix = matrix(name, rows, cols), .bias = optional(name + ".bias", rows)};
}

Linear TensorSource::host_linear(const std::string& name, int rows, int cols) {
  take_matrix(name, rows, cols);
  return {.matrix = file_.load_matrix(name, 1, backend_.host()),
          .bias = optional(name + ".bias", rows)};
}

std::vector<float> TensorSource::floats(const std::string& name, int64_t size) {
  const DType type = take(name, 1, size).type;
  require(type == DType::kF32, file_.path(), ": ", name, " is ", dtype_name(type), ", not f32");
  std::vector<float> values(size);
  std::memcpy(values.data(), file_.read(name).data(), size * sizeof(float));
  return values;
}

float* TensorSource::vector(const std::string& name, int64_t size) {
  const std::vector<float> values = floats(name, size);
  const Buffer& buffer = owner_.vectors.emplace_back(backend_.allocate(size * sizeof(float)));
  return static_cast<float*>(std::memcpy(buffer.get(), values.data(), size * sizeof(float)));
}

float* TensorSource::optional(const std::string& name, int64_t size) {
  return has(name) ? vector(name, size) : nullptr;
}

std::optional<float> TensorSource::scale(const std::string& name) {
  if (!has(name)) return std::nullopt;
  const float value = floats(name, 1)[0];
  require(value > 0, file_.path(), ": ", name, " must be positive, not ", value);
  return value;
}

void TensorSource::check_all_used(const std::function<bool(const std::string&)>& elsewhere) const {
  for (const auto& [name, entry] : file_.entries()) {
    require(
        entry.shape.type == DType::kBytes || used_.contains(name) || (elsewhere && elsewhere(name)),
        file_.path(), " has the tensor ", name, ", for which the model has no place");
  }
}

}  // namespace kapitsa
