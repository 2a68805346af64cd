#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "model/model.h"
#include "model/native_file.h"

namespace kapitsa {

// Stands in for NativeFile::load_matrix.
using MatrixLoader =
    std::function<std::shared_ptr<const Matrix>(const std::string& name, int parts)>;

// The tensors of a native file, checked against the shapes that are asked for. Matrices should be
// loaded in the order in which a pass reads them.
class TensorSource {
 public:
  // `owner` is charged for the bytes, and keeps the vectors. `poll` may throw to abandon the load.
  TensorSource(const NativeFile& file, Backend& backend, Model& owner, std::function<void()> poll,
               MatrixLoader loader = {});

  const NativeFile& file() const { return file_; }
  const Backend& backend() const { return backend_; }
  bool has(const std::string& name) const { return file_.has(name); }

  std::shared_ptr<const Matrix> matrix(const std::string& name, int rows, int cols, int parts = 1);
  Linear linear(const std::string& name, int rows, int cols);
  Linear host_linear(const std::string& name, int rows, int cols);  // for Backend::host()

  std::vector<float> floats(const std::string& name, int64_t size);
  float* vector(const std::string& name, int64_t size);
  float* optional(const std::string& name, int64_t size);
  std::optional<float> scale(const std::string& name);  // one positive number, if it is there

  // Throws if a tensor was never asked for, unless `elsewhere` says that it is another's.
  void check_all_used(const std::function<bool(const std::string&)>& elsewhere = {}) const;

 private:
  MatrixShape take(const std::string& name, int rows, int64_t cols);
  void take_matrix(const std::string& name, int rows, int cols);

  const NativeFile& file_;
  Backend& backend_;
  Model& owner_;
  std::function<void()> poll_;
  MatrixLoader loader_;
  std::set<std::string> used_;
};

}  // namespace kapitsa
