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
    if (file_.has("vocabulary")) model_.vocabulary = Vocabulary(file_.read("vocabulary"));
    model_.norm_epsilon = floats("norm_epsilon", 1)[0];
    model_.rope_frequencies = floats("rope_frequencies", spec().rotary_size / 2);
    for (int index = 0; index < spec().layers; ++index) {
      model_.layers.push_back(layer("layers." + std::to_string(index) + "."));
    }
    model_.final_gain = vector("final_norm", spec().hidden);
    if (file_.has("head")) model_.head = linear("head", spec().vocabulary, spec().hidden);
    model_.embedding = matrix("embedding", spec().vocabulary, spec().hidden);
    if (!model_.head.matrix) model_.head.matrix = model_.embedding;

    for (const auto& [name, entry] : file_.entries()) {
      require(entry.shape.type == DType::kBytes || used_.contains(name), file_.path(),
              " has the tensor ", name, ", for which the model has no place");
    }
    return std::move(model_);
  }

 private:
  Layer layer(const std::string& prefix) {
    Layer layer;
    layer.mixer_gain = vector(prefix + "mixer_norm", spec().hidden);
    if (file_.has(prefix + "delta.mixed")) {
      layer.mixer = delta_net(prefix + "delta.");
    } else {
      layer.mixer = attention(prefix + "attention.");
    }
    layer.feed_forward_gain = vector(prefix + "feed_forward_norm", spec().hidden);
    if (file_.has(prefix + "router")) {
      layer.feed_forward = mixture(prefix);
    } else {
      layer.feed_forward = feed_forward(prefix + "feed_forward.", spec().feed_forward);
    }
    return layer;
  }

  Attention attention(const std::string& prefix) {
    const int hidden = spec().hidden;
    const int queries = spec().heads * spec().head_size;
    const int keys = spec().kv_heads * spec().head_size;
    return {
        .query = linear(prefix + "query", queries, hidden),
        .key = linear(prefix + "key", keys, hidden),
        .value = linear(prefix + "value", keys, hidden),
        .gate = file_.has(prefix + "gate") ? linear(prefix + "gate", queries, hidden) : Linear{},
        .out = linear(prefix + "out", hidden, queries),
        .query_gain = optional(prefix + "query_norm", spec().head_size),
        .key_gain = optional(prefix + "key_norm", spec().head_size),
        .cache_layer = model_.attention_layers++};
  }

  DeltaNet delta_net(const std::string& prefix) {
    const DeltaShape shape = model_.delta_shape();
    require(shape.key_heads > 0 && shape.key_size > 0, file_.path(), " has no sizes for ", prefix);
    const int hidden = spec().hidden;
    const int values = shape.value_heads * shape.value_size;
    return {
        .mixed = linear(prefix + "mixed", channels_of(shape), hidden),
        .gate = linear(prefix + "gate", values, hidden),
        .time = linear(prefix + "time", shape.value_heads, hidden),
        .strength = linear(prefix + "strength", shape.value_heads, hidden),
        .out = linear(prefix + "out", hidden, values),
        .weights = {.convolution = vector(prefix + "convolution", shape.taps * channels_of(shape)),
                    .log_decay = vector(prefix + "log_decay", shape.value_heads),
                    .time_bias = vector(prefix + "time_bias", shape.value_heads),
                    .gain = vector(prefix + "norm", shape.value_size),
                    .epsilon = model_.norm_epsilon},
        .cache_layer = count_of(model_.layers) - model_.attention_layers};
  }

  FeedForward feed_forward(const std::string& prefix, int width) {
    return {.gate = linear(prefix + "gate", width, spec().hidden),
            .up = linear(prefix + "up", width, spec().hidden),
            .down = linear(prefix + "down", spec().hidden, width)};
  }

  Mixture mixture(const std::string& prefix) {
    require(spec().experts_used > 0, file_.path(), " has no sizes for ", prefix, "experts");
    const int hidden = spec().hidden;
    Mixture mixture;
    mixture.router = linear(prefix + "router", spec().experts, hidden);
    if (spec().shared_expert_size > 0) {
      mixture.shared_gate = linear(prefix + "shared_gate", 1, hidden);
      mixture.shared = feed_forward(prefix + "shared.", spec().shared_expert_size);
    }
    const auto stack = [&](const char* name, int rows, int cols) {
      return Linear{matrix(prefix + "experts." + name, rows, cols, spec().experts)};
    };
    mixture.experts = {.gate = stack("gate", spec().expert_size, hidden),
                       .up = stack("up", spec().expert_size, hidden),
                       .down = stack("down", hidden, spec().expert_size)};
    return mixture;
  }

  const Spec& spec() const { return model_.spec; }

  MatrixShape take(const std::string& name, int rows, int cols) {
    if (poll_) poll_();
    const MatrixShape shape = file_.entry(name).shape;
    require(shape.rows == rows && shape.cols == cols, file_.path(), ": tensor ", name,
            " has shape [", shape.rows, ", ", shape.cols, "], expected [", rows, ", ", cols, "]");
    require(cols > 0, file_.path(), ": tensor ", name, " is empty");
    used_.insert(name);
    model_.weight_bytes += shape.bytes();
    return shape;
  }

  std::shared_ptr<const Matrix> matrix(const std::string& name, int rows, int cols, int parts = 1) {
    take(name, parts * rows, cols);
    return file_.load_matrix(name, parts, backend_);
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
