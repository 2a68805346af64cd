#include "model/builder.h"

#include <cstring>
#include <set>
#include <string>

#include "base/check.h"

namespace kapitsa {
namespace {

class ModelBuilder {
 public:
  ModelBuilder(const NativeFile& file, Backend& backend, const std::function<void()>& poll)
      : file_(file), backend_(backend), poll_(poll) {}

  // Matrices are loaded in the order in which a pass reads them.
  Model build() && {
    model_.spec = Spec::parse(file_.read("spec"));
    const Spec& spec = model_.spec;
    if (file_.has("vocabulary")) model_.vocabulary = Vocabulary(file_.read("vocabulary"));
    model_.norm_epsilon = floats("norm_epsilon", 1)[0];
    model_.rope_frequencies = floats("rope_frequencies", spec.rotary_size / 2);
    for (int index = 0; index < spec.layers; ++index) {
      model_.layers.push_back(layer("layers." + std::to_string(index) + "."));
    }
    model_.final_gain = vector("final_norm", spec.hidden);
    if (file_.has("head")) model_.head = linear("head", spec.vocabulary, spec.hidden);
    model_.embedding = matrix("embedding", spec.vocabulary, spec.hidden);
    if (!model_.head.matrix) model_.head.matrix = model_.embedding;

    for (const auto& [name, entry] : file_.entries()) {
      require(entry.shape.type == DType::kBytes || used_.contains(name), file_.path(),
              " has the tensor ", name, ", for which the model has no place");
    }
    return std::move(model_);
  }

 private:
  Layer layer(const std::string& prefix) {
    const Spec& spec = model_.spec;
    const int query_width = spec.heads * spec.head_size;
    const int kv_width = spec.kv_heads * spec.head_size;
    return {
        .mixer_gain = vector(prefix + "mixer_norm", spec.hidden),
        .mixer = {.query = linear(prefix + "attention.query", query_width, spec.hidden),
                  .key = linear(prefix + "attention.key", kv_width, spec.hidden),
                  .value = linear(prefix + "attention.value", kv_width, spec.hidden),
                  .out = linear(prefix + "attention.out", spec.hidden, query_width),
                  .query_gain = optional(prefix + "attention.query_norm", spec.head_size),
                  .key_gain = optional(prefix + "attention.key_norm", spec.head_size)},
        .feed_forward_gain = vector(prefix + "feed_forward_norm", spec.hidden),
        .feed_forward = {.gate =
                             linear(prefix + "feed_forward.gate", spec.feed_forward, spec.hidden),
                         .up = linear(prefix + "feed_forward.up", spec.feed_forward, spec.hidden),
                         .down =
                             linear(prefix + "feed_forward.down", spec.hidden, spec.feed_forward)},
    };
  }

  MatrixShape take(const std::string& name, int rows, int cols) {
    if (poll_) poll_();
    const MatrixShape shape = file_.entry(name).shape;
    require(shape.rows == rows && shape.cols == cols, file_.path(), ": tensor ", name,
            " has shape [", shape.rows, ", ", shape.cols, "], expected [", rows, ", ", cols, "]");
    used_.insert(name);
    model_.weight_bytes += shape.bytes();
    return shape;
  }

  std::shared_ptr<const Matrix> matrix(const std::string& name, int rows, int cols) {
    take(name, rows, cols);
    return file_.load_matrix(name, backend_);
  }

  Linear linear(const std::string& name, int rows, int cols) {
    return {.matrix = matrix(name, rows, cols), .bias = optional(name + ".bias", rows)};
  }

  std::vector<float> floats(const std::string& name, int size) {
    const DType type = take(name, 1, size).type;
    require(type == DType::kF32, file_.path(), ": ", name, " is ", dtype_name(type), ", not f32");
    std::vector<float> values(size);
    std::memcpy(values.data(), file_.read(name).data(), size * sizeof(float));
    return values;
  }

  const float* vector(const std::string& name, int size) {
    const std::vector<float> values = floats(name, size);
    const Buffer& buffer = model_.vectors.emplace_back(backend_.allocate(size * sizeof(float)));
    return static_cast<float*>(std::memcpy(buffer.get(), values.data(), size * sizeof(float)));
  }

  const float* optional(const std::string& name, int size) {
    return file_.has(name) ? vector(name, size) : nullptr;
  }

  const NativeFile& file_;
  Backend& backend_;
  const std::function<void()>& poll_;
  Model model_;
  std::set<std::string> used_;
};

}  // namespace

std::shared_ptr<Model> load_model(const NativeFile& file, Backend& backend,
                                  const std::function<void()>& poll) {
  return std::make_shared<Model>(ModelBuilder(file, backend, poll).build());
}

}  // namespace kapitsa
