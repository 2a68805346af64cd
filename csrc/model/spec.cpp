#include "model/spec.h"

#include <algorithm>
#include <string>

#include "backend/views.h"
#include "base/check.h"
#include "model/named_integers.h"

namespace kapitsa {
namespace {

template <typename Owner>
struct Field {
  const char* name = nullptr;
  int Owner::* value = nullptr;
  int most = 0;  // far above any real model, and low enough that no product of sizes overflows
  int least = 0;
};

constexpr Field<Spec> kModelFields[] = {
    {"hidden", &Spec::hidden, 1 << 17, 1},
    {"vocabulary", &Spec::vocabulary, 1 << 22, 1},
    {"context", &Spec::context, kLongestContext, 1},
    {"original_context", &Spec::original_context, kLongestContext},
    {"streams", &Spec::streams, 16},
    {"stream_rank", &Spec::stream_rank, 1 << 14},
    {"per_layer_size", &Spec::per_layer_size, 1 << 14},
};

constexpr Field<LayerSpec> kLayerFields[] = {
    {"heads", &LayerSpec::heads, 1 << 10, 1},
    {"kv_heads", &LayerSpec::kv_heads, 1 << 10, 1},
    {"head_size", &LayerSpec::head_size, 1 << 11, 1},
    {"rotary_size", &LayerSpec::rotary_size, 1 << 11},
    {"window", &LayerSpec::window, kLongestContext},
    {"kv_source", &LayerSpec::kv_source, 1 << 10},
    {"delta_key_heads", &LayerSpec::delta_key_heads, 1 << 10},
    {"delta_value_heads", &LayerSpec::delta_value_heads, 1 << 10},
    {"delta_key_size", &LayerSpec::delta_key_size, 1 << 10},
    {"delta_value_size", &LayerSpec::delta_value_size, 1 << 10},
    {"delta_taps", &LayerSpec::delta_taps, kMostTaps},
    {"tiled_heads", &LayerSpec::tiled_heads, 1},
    {"convolution_taps", &LayerSpec::convolution_taps, kMostTaps},
    {"delta_sigmoid_gate", &LayerSpec::delta_sigmoid_gate, 1},
    {"index_heads", &LayerSpec::index_heads, 1 << 10},
    {"index_size", &LayerSpec::index_size, 1 << 11},
    {"index_group_size", &LayerSpec::index_group_size, 1 << 6},
    {"index_groups", &LayerSpec::index_groups, 1 << 20},
    {"ngram_size", &LayerSpec::ngram_size, 8},
    {"ngram_heads", &LayerSpec::ngram_heads, 1 << 6},
    {"ngram_width", &LayerSpec::ngram_width, 1 << 14},
    {"ngram_taps", &LayerSpec::ngram_taps, kMostTaps},
    {"ngram_end", &LayerSpec::ngram_end, 1 << 22},
    {"feed_forward", &LayerSpec::feed_forward, 1 << 20},
    {"experts", &LayerSpec::experts, 1 << 12},
    {"experts_used", &LayerSpec::experts_used, 1 << 12},
    {"expert_size", &LayerSpec::expert_size, 1 << 17},
    {"shared_expert_size", &LayerSpec::shared_expert_size, 1 << 20},
    {"renormalize", &LayerSpec::renormalize, 1},
};

LayerSpec take_layer(NamedIntegers& settings, const std::string& prefix, LayerSpec layer) {
  for (const auto& [name, value, most, least] : kLayerFields) {
    layer.*value = settings.take(prefix + name, least, most, layer.*value);
  }
  require(layer.heads % layer.kv_heads == 0, "the model's ", layer.heads,
          " query heads cannot share its ", layer.kv_heads, " key and value heads evenly");
  require(layer.rotary_size % 2 == 0 && layer.rotary_size <= layer.head_size, "RoPE cannot turn ",
          layer.rotary_size, " values of a head of ", layer.head_size);
  require(layer.experts_used <= layer.experts, "the model cannot use ", layer.experts_used,
          " of its ", layer.experts, " experts");
  require(layer.delta_value_heads % std::max(1, layer.delta_key_heads) == 0, "the model's ",
          layer.delta_value_heads, " delta value heads cannot share its ", layer.delta_key_heads,
          " key heads evenly");
  return layer;
}

}  // namespace

Spec Spec::parse(std::string_view text) {
  NamedIntegers settings(text);
  Spec spec;
  const int layers = settings.take("layers", 1, 1 << 10);
  for (const auto& [name, value, most, least] : kModelFields) {
    spec.*value = settings.take(name, least, most);
  }
  spec.default_layer = take_layer(settings, "", {});
  for (int index = 0; index < layers; ++index) {
    const std::string prefix = "layers." + std::to_string(index) + ".";
    spec.layers.push_back(take_layer(settings, prefix, spec.default_layer));
  }
  settings.check_none_left();
  return spec;
}

}  // namespace kapitsa
