#include "model/builder.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/check.h"

namespace kapitsa {
namespace {

// The recurrent state grows with key size times values, and the weights with hidden times values.
constexpr int kMostKeySizePerHidden = 8;

class LayerBuilder {
 public:
  LayerBuilder(TensorSource& source, Model& model, const LayerSpec& sizes)
      : source_(source), model_(model), sizes_(sizes) {}

  Layer layer(const std::string& prefix) {
    Layer layer;
    layer.mixer_gain = source_.vector(prefix + "mixer_norm", spec().hidden);
    if (source_.has(prefix + "delta.mixed")) {
      layer.mixer = delta_net(prefix + "delta.");
    } else {
      layer.mixer = attention(prefix + "attention.");
    }
    layer.feed_forward_gain = source_.vector(prefix + "feed_forward_norm", spec().hidden);
    if (source_.has(prefix + "router")) {
      layer.feed_forward = mixture(prefix);
    } else {
      layer.feed_forward = feed_forward(prefix + "feed_forward.", sizes_.feed_forward);
    }
    layer.residual_scale = source_.scale(prefix + "residual_scale").value_or(1);
    return layer;
  }

 private:
  Attention attention(const std::string& prefix) {
    KvShape& cache = model_.kv_shape;
    require(sizes_.kv_heads == cache.heads && sizes_.head_size == cache.head_size,
            source_.file().path(), ": the keys of ", prefix, " differ in size from the model's");
    const int hidden = spec().hidden;
    const int queries = sizes_.heads * sizes_.head_size;
    const int keys = sizes_.kv_heads * sizes_.head_size;
    return {.query = source_.linear(prefix + "query", queries, hidden),
            .key = source_.linear(prefix + "key", keys, hidden),
            .value = source_.linear(prefix + "value", keys, hidden),
            .gate = source_.has(prefix + "gate") ? source_.linear(prefix + "gate", queries, hidden)
                                                 : Linear{},
            .out = source_.linear(prefix + "out", hidden, queries),
            .query_gain = source_.optional(prefix + "query_norm", sizes_.head_size),
            .key_gain = source_.optional(prefix + "key_norm", sizes_.head_size),
            .cache_layer = cache.layers++,
            .rope_table = rope_table(prefix + "rope_frequencies"),
            .score_scale = source_.scale(prefix + "score_scale")};
  }

  // Layers with equal tables share one, so that a pass works out its angles once.
  int rope_table(const std::string& name) {
    if (sizes_.rotary_size == spec().default_layer.rotary_size && !source_.has(name)) return 0;
    auto& tables = model_.rope_tables;
    std::vector<float> own;
    if (sizes_.rotary_size > 0) own = source_.floats(name, sizes_.rotary_size / 2);
    const auto index = static_cast<int>(std::ranges::find(tables, own) - tables.begin());
    if (index == count_of(tables)) tables.push_back(std::move(own));
    return index;
  }

  DeltaNet delta_net(const std::string& prefix) {
    const DeltaShape shape = model_.delta_shape();
    require(shape.key_heads > 0 && shape.key_size > 0, source_.file().path(), " has no sizes for ",
            prefix);
    const int hidden = spec().hidden;
    require(shape.key_size <= kMostKeySizePerHidden * hidden, source_.file().path(), ": keys of ",
            shape.key_size, " for a hidden size of ", hidden,
            " would make the recurrent state far larger than the weights");
    const int values = shape.value_heads * shape.value_size;
    return {.mixed = source_.linear(prefix + "mixed", channels_of(shape), hidden),
            .gate = source_.linear(prefix + "gate", values, hidden),
            .time = source_.linear(prefix + "time", shape.value_heads, hidden),
            .strength = source_.linear(prefix + "strength", shape.value_heads, hidden),
            .out = source_.linear(prefix + "out", hidden, values),
            .weights = {.convolution =
                            source_.vector(prefix + "convolution", shape.taps * channels_of(shape)),
                        .log_decay = source_.vector(prefix + "log_decay", shape.value_heads),
                        .time_bias = source_.vector(prefix + "time_bias", shape.value_heads),
                        .gain = source_.vector(prefix + "norm", shape.value_size),
                        .epsilon = model_.norm_epsilon},
            .cache_layer = count_of(model_.layers) - model_.kv_shape.layers};
  }

  FeedForward feed_forward(const std::string& prefix, int width) {
    return {.gate = source_.linear(prefix + "gate", width, spec().hidden),
            .up = source_.linear(prefix + "up", width, spec().hidden),
            .down = source_.linear(prefix + "down", spec().hidden, width)};
  }

  Mixture mixture(const std::string& prefix) {
    require(sizes_.experts_used > 0, source_.file().path(), " has no sizes for ", prefix,
            "experts");
    const int hidden = spec().hidden;
    Mixture mixture;
    mixture.used = sizes_.experts_used;
    mixture.renormalize = sizes_.renormalize != 0;
    mixture.router = source_.linear(prefix + "router", sizes_.experts, hidden);
    if (sizes_.shared_expert_size > 0) {
      const std::string gate = prefix + "shared_gate";
      if (source_.has(gate)) mixture.shared_gate = source_.linear(gate, 1, hidden);
      mixture.shared = feed_forward(prefix + "shared.", sizes_.shared_expert_size);
    }
    const auto stack = [&](const char* name, int rows, int cols) {
      return Linear{source_.matrix(prefix + "experts." + name, rows, cols, sizes_.experts)};
    };
    mixture.experts = {.gate = stack("gate", sizes_.expert_size, hidden),
                       .up = stack("up", sizes_.expert_size, hidden),
                       .down = stack("down", hidden, sizes_.expert_size)};
    return mixture;
  }

  const Spec& spec() const { return model_.spec; }

  TensorSource& source_;
  Model& model_;
  const LayerSpec& sizes_;
};

}  // namespace

Layer& load_layer(TensorSource& source, Model& model, const std::string& prefix) {
  const LayerSpec& sizes = model.spec.layers[model.layers.size()];
  return model.layers.emplace_back(LayerBuilder(source, model, sizes).layer(prefix));
}

void load_constants(TensorSource& source, Model& model) {
  model.spec = Spec::parse(source.file().read("spec"));
  model.norm_epsilon = source.floats("norm_epsilon", 1)[0];
  const LayerSpec& layer = model.spec.default_layer;
  model.kv_shape = {0, layer.kv_heads, layer.head_size};
  model.rope_tables.resize(1);
  if (layer.rotary_size > 0) {
    model.rope_tables[0] = source.floats("rope_frequencies", layer.rotary_size / 2);
  }
}

std::shared_ptr<Model> load_model(const NativeFile& file, Backend& backend,
                                  const std::function<void()>& poll) {
  require(!file.has(kDrafterEntry), file.path(),
          " is a drafter, which cannot run without a target");
  auto model = std::make_shared<Model>();
  TensorSource source(file, backend, *model, poll);
  load_constants(source, *model);
  const Spec& spec = model->spec;
  if (file.has("vocabulary")) model->vocabulary = Vocabulary(file.read("vocabulary"));
  for (int index = 0; index < count_of(spec.layers); ++index) {
    load_layer(source, *model, "layers." + std::to_string(index) + ".");
  }
  model->final_gain = source.vector("final_norm", spec.hidden);
  if (file.has("head")) model->head = source.linear("head", spec.vocabulary, spec.hidden);
  model->embedding = source.matrix("embedding", spec.vocabulary, spec.hidden);
  model->embedding_scale = source.scale("embedding_multiplier").value_or(1);
  if (!model->head.matrix) model->head.matrix = model->embedding;
  source.check_all_used([](const std::string& name) { return name.starts_with(kMtpPrefix); });
  // These throw if the backend has no kernel for the sizes, which should not wait for a pass.
  backend.kv_block_bytes(model->kv_shape);
  if (model->delta_shape().layers > 0) backend.recurrent_bytes(model->delta_shape());
  return model;
}

}  // namespace kapitsa
