#include "model/builder.h"

#include <algorithm>
#include <string>
#include <utility>

#include "base/check.h"
#include "model/streams.h"

namespace kapitsa {
namespace {

RopeTable load_rope(TensorSource& source, const std::string& prefix, int rotary_size) {
  if (rotary_size == 0) return {};
  return {.frequencies = source.floats(prefix + "rope_frequencies", rotary_size / 2),
          .amplitude = source.scale(prefix + "rope_amplitude").value_or(1)};
}

PerLayerEmbeddings load_per_layer(TensorSource& source, const Spec& spec) {
  if (spec.per_layer_size == 0) return {};
  const int width = count_of(spec.layers) * spec.per_layer_size;
  return {.table = source.matrix("per_layer.embedding", spec.vocabulary, width),
          .projection = source.linear("per_layer.projection", width, spec.hidden),
          .gain = source.vector("per_layer.norm", spec.per_layer_size)};
}

class LayerBuilder {
 public:
  LayerBuilder(TensorSource& source, Model& model, const LayerSpec& sizes, LayerKind kind)
      : source_(source), model_(model), sizes_(sizes), kind_(kind) {}

  Layer layer(const std::string& prefix) {
    Layer layer;
    if (spec().streams > 0) {
      layer.ngrams = recurrence(load_ngram_layer(source_, prefix, model_, sizes_));
      layer.mixer_gates = load_stream_gates(source_, prefix + "mixer_gates.", spec(), true);
    } else {
      layer.mixer_gain = source_.vector(prefix + "mixer_norm", spec().hidden);
    }
    layer.mixer = mixer(prefix);
    if (spec().streams > 0) {
      layer.feed_forward_gates =
          load_stream_gates(source_, prefix + "feed_forward_gates.", spec(), true);
    } else {
      layer.feed_forward_gain = source_.vector(prefix + "feed_forward_norm", spec().hidden);
    }
    activation_ = activation(prefix + "activation");
    if (source_.has(prefix + "experts_norm")) {
      layer.feed_forward = dense_and_experts(prefix);
    } else if (source_.has(prefix + "router")) {
      layer.feed_forward = mixture(prefix);
    } else {
      layer.feed_forward = feed_forward(prefix + "feed_forward.", sizes_.feed_forward);
    }
    layer.residual_scale = source_.scale(prefix + "residual_scale").value_or(1);
    layer.mixer_post_gain = source_.optional(prefix + "mixer_post_norm", spec().hidden);
    layer.feed_forward_post_gain =
        source_.optional(prefix + "feed_forward_post_norm", spec().hidden);
    if (model_.per_layer.table) layer.embedding = embedding(prefix + "embedding.");
    if (const std::string name = prefix + "output_scale"; source_.has(name))
      layer.output_scale = source_.floats(name, 1)[0];
    require(spec().streams == 0 ||
                !(layer.embedding || std::holds_alternative<DenseAndExperts>(layer.feed_forward)),
            source_.file().path(), ": ", prefix, " has parts that several streams cannot serve");
    return layer;
  }

 private:
  std::variant<Attention, Recurrence> mixer(const std::string& prefix) {
    for (MixerLoader* load : kMixerLoaders) {
      if (auto mixer = load(source_, prefix, model_, sizes_)) return recurrence(std::move(mixer));
    }
    return attention(prefix + "attention.");
  }

  // Gives it, if there is one, its place in a sequence's memory.
  Recurrence recurrence(std::shared_ptr<const RecurrentMixer> mixer) {
    const RecurrentBytes own = mixer ? mixer->bytes(source_.backend()) : RecurrentBytes{};
    const RecurrentBytes before = model_.recurrent_bytes;
    model_.recurrent_bytes = {before.state + own.state, before.record + own.record};
    return {std::move(mixer), before};
  }

  Attention attention(const std::string& prefix) {
    const int hidden = spec().hidden;
    const int queries = sizes_.heads * sizes_.head_size;
    Attention attention;
    attention.query = source_.linear(prefix + "query", queries, attention_inputs());
    if (kind_ != LayerKind::kQueriesOnly) add_cache(prefix, attention);
    if (source_.has(prefix + "gate"))
      attention.gate = source_.linear(prefix + "gate", queries, attention_inputs());
    else if (source_.has(prefix + "head_gate"))
      attention.gate = source_.linear(prefix + "head_gate", sizes_.heads, attention_inputs());
    attention.out = source_.linear(prefix + "out", hidden, queries);
    attention.query_gain = source_.optional(prefix + "query_norm", sizes_.head_size);
    attention.sinks = source_.optional(prefix + "sinks", sizes_.heads);
    attention.score_scale = source_.scale(prefix + "score_scale");
    attention.visibility.window = sizes_.window;

    RopeTable rope = rope_table(prefix);
    attention.key_rope = index_of(rope);
    rope.growth = source_.scale(prefix + "query_growth").value_or(0);
    require(
        rope.growth == 0 || (spec().original_context > 0 && sizes_.rotary_size == sizes_.head_size),
        source_.file().path(), ": ", prefix,
        "query_growth needs an original context, and RoPE on the whole head");
    attention.query_rope = index_of(rope);
    if (source_.has(prefix + "index.key"))
      attention.indexer = indexer(prefix + "index.", attention);
    return attention;
  }

  Indexer indexer(const std::string& prefix, const Attention& attention) {
    const int size = sizes_.index_size;
    const int group = kv_group({0, 1, size, KvType::kFloatKeys});
    const bool alike = model_.kv_groups[group].shape.layers++ == attention.cache_layer;
    require(alike && attention.key.matrix && sizes_.window == 0 && sizes_.rotary_size <= size &&
                sizes_.index_group_size > 0 && sizes_.index_groups > 0,
            source_.file().path(), ": ", prefix, " does not fit its layer");
    RopeTable rope = model_.rope_tables[attention.key_rope];
    rope.offset = 1 - sizes_.index_group_size;
    return {
        .query = source_.linear(prefix + "query", sizes_.index_heads * size, attention_inputs()),
        .key = source_.linear(prefix + "key", size, attention_inputs()),
        .query_gain = source_.vector(prefix + "query_norm", size),
        .key_gain = source_.vector(prefix + "key_norm", size),
        .cache_group = group,
        .key_rope = index_of(rope),
        .group_size = sizes_.index_group_size,
        .groups = sizes_.index_groups};
  }

  int attention_inputs() const {
    return spec().hidden * (kind_ == LayerKind::kDoubleInput ? 2 : 1);
  }

  void add_cache(const std::string& prefix, Attention& attention) {
    attention.cache_group = kv_group({0, sizes_.kv_heads, sizes_.head_size});
    if (sizes_.kv_source > 0) {
      attention.cache_layer = shared_layer(prefix, attention.cache_group);
    } else {
      attention.cache_layer = model_.kv_groups[attention.cache_group].shape.layers++;
      add_keys_and_values(prefix, attention);
    }
  }

  void add_keys_and_values(const std::string& prefix, Attention& attention) {
    const int keys = sizes_.kv_heads * sizes_.head_size;
    attention.key = source_.linear(prefix + "key", keys, attention_inputs());
    attention.key_gain = source_.optional(prefix + "key_norm", sizes_.head_size);
    attention.value_gain = source_.optional(prefix + "value_norm", sizes_.head_size);
    if (attention.value_gain == nullptr || source_.has(prefix + "value")) {
      attention.value = source_.linear(prefix + "value", keys, attention_inputs());
    }
  }

  int kv_group(KvShape shape) {
    std::vector<KvGroup>& groups = model_.kv_groups;
    const auto found = std::ranges::find_if(groups, [&](const KvGroup& group) {
      return group.shape.heads == shape.heads && group.shape.head_size == shape.head_size &&
             group.shape.type == shape.type && group.window == sizes_.window;
    });
    if (found != groups.end()) return static_cast<int>(found - groups.begin());
    groups.push_back({shape, sizes_.window});
    return count_of(groups) - 1;
  }

  int shared_layer(const std::string& prefix, int group) const {
    const int index = sizes_.kv_source - 1;
    const auto* owner = index < count_of(model_.layers)
                            ? std::get_if<Attention>(&model_.layers[index].mixer)
                            : nullptr;
    require(owner != nullptr && owner->cache_group == group, source_.file().path(), ": ", prefix,
            " reads the keys of layer ", index,
            ", which is not an earlier layer of the same sizes");
    return owner->cache_layer;
  }

  RopeTable rope_table(const std::string& prefix) {
    const bool usual = sizes_.rotary_size == spec().default_layer.rotary_size &&
                       !source_.has(prefix + "rope_frequencies");
    return usual ? model_.rope_tables[0] : load_rope(source_, prefix, sizes_.rotary_size);
  }

  // Layers with equal tables share one, so that a pass works out its angles once.
  int index_of(const RopeTable& table) {
    std::vector<RopeTable>& tables = model_.rope_tables;
    const auto index = static_cast<int>(std::ranges::find(tables, table) - tables.begin());
    if (index == count_of(tables)) tables.push_back(table);
    return index;
  }

  Activation activation(const std::string& name) {
    if (!source_.has(name)) return {};
    const std::vector<float> values = source_.floats(name, 4);
    return {.slope = values[0], .cubic = values[1], .limit = values[2], .shift = values[3]};
  }

  LayerEmbedding embedding(const std::string& prefix) {
    return {.gate = source_.linear(prefix + "gate", spec().per_layer_size, spec().hidden),
            .out = source_.linear(prefix + "out", spec().hidden, spec().per_layer_size),
            .activation = activation_,
            .post_gain = source_.vector(prefix + "post_norm", spec().hidden)};
  }

  FeedForward feed_forward(const std::string& prefix, int width) {
    return {.gate = source_.linear(prefix + "gate", width, spec().hidden),
            .up = source_.linear(prefix + "up", width, spec().hidden),
            .down = source_.linear(prefix + "down", spec().hidden, width),
            .activation = activation_};
  }

  DenseAndExperts dense_and_experts(const std::string& prefix) {
    const auto gain = [&](const char* name) {
      return source_.vector(prefix + name, spec().hidden);
    };
    return {.dense = feed_forward(prefix + "feed_forward.", sizes_.feed_forward),
            .mixture = mixture(prefix),
            .router_gain = gain("router_norm"),
            .experts_gain = gain("experts_norm"),
            .dense_post_gain = gain("dense_post_norm"),
            .experts_post_gain = gain("experts_post_norm")};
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
      const std::string whole = prefix + "experts." + name;
      return Linear{source_.matrix(whole, rows, cols, sizes_.experts),
                    source_.optional(whole + ".bias", int64_t{sizes_.experts} * rows)};
    };
    mixture.experts = {.gate = stack("gate", sizes_.expert_size, hidden),
                       .up = stack("up", sizes_.expert_size, hidden),
                       .down = stack("down", hidden, sizes_.expert_size),
                       .activation = activation_};
    mixture.expert_scales = source_.optional(prefix + "experts.scales", sizes_.experts);
    mixture.choice_bias = source_.optional(prefix + "experts.choice_bias", sizes_.experts);
    return mixture;
  }

  const Spec& spec() const { return model_.spec; }

  TensorSource& source_;
  Model& model_;
  const LayerSpec& sizes_;
  LayerKind kind_;
  Activation activation_;
};

}  // namespace

Layer& load_layer(TensorSource& source, Model& model, const std::string& prefix, LayerKind kind) {
  const LayerSpec& sizes = model.spec.layers[model.layers.size()];
  require(model.spec.streams == 0 || prefix.starts_with(kMtpPrefix) ||
              (prefix.starts_with("layers.") && !source.file().has(kDrafterEntry)),
          source.file().path(), ": a drafter with several residual streams is not supported");
  return model.layers.emplace_back(LayerBuilder(source, model, sizes, kind).layer(prefix));
}

void load_constants(TensorSource& source, Model& model) {
  model.spec = Spec::parse(source.file().read("spec"));
  model.norm_epsilon = source.floats("norm_epsilon", 1)[0];
  const int rotary_size = model.spec.default_layer.rotary_size;
  model.rope_tables = {load_rope(source, "", rotary_size)};
  if (source.has("short_rope_frequencies"))
    model.rope_tables[0].short_frequencies =
        source.floats("short_rope_frequencies", rotary_size / 2);
}

std::shared_ptr<Model> load_model(const NativeFile& file, Backend& backend,
                                  const std::function<void()>& poll, const MatrixLoader& loader) {
  require(!file.has(kDrafterEntry), file.path(),
          " is a drafter, which cannot run without a target");
  auto model = std::make_shared<Model>();
  TensorSource source(file, backend, *model, poll, loader);
  load_constants(source, *model);
  const Spec& spec = model->spec;
  if (file.has("vocabulary")) model->vocabulary = Vocabulary(file.read("vocabulary"));
  model->per_layer = load_per_layer(source, spec);
  for (int index = 0; index < count_of(spec.layers); ++index) {
    load_layer(source, *model, "layers." + std::to_string(index) + ".");
  }
  if (spec.streams > 0) {
    model->final_gates = load_stream_gates(source, "final_gates.", spec, false);
  } else {
    model->final_gain = source.vector("final_norm", spec.hidden);
  }
  if (file.has("head")) model->head = source.linear("head", spec.vocabulary, spec.hidden);
  model->embedding = source.matrix("embedding", spec.vocabulary, spec.hidden);
  model->embedding_scale = source.scale("embedding_multiplier").value_or(1);
  model->logit_cap = source.scale("logit_cap");
  if (!model->head.matrix) model->head.matrix = model->embedding;
  source.check_all_used([](const std::string& name) { return name.starts_with(kMtpPrefix); });
  // This throws if the backend has no kernel for the sizes, which should not wait for a pass.
  kv_bytes(backend, model->kv_groups, 1);
  return model;
}

}  // namespace kapitsa
