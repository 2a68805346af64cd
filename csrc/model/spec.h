#pragma once

#include <string_view>
#include <vector>

namespace kapitsa {

inline constexpr int kLongestContext = 1 << 24;

// The sizes of one layer. Its kinds of mixer and feed-forward, and options such as biases, gates,
// head norms and multipliers, follow from which tensors it has.
struct LayerSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;  // 0 in a layer without RoPE
  int window = 0;       // of a sliding layer
  int kv_source = 0;  // if not 0, it has no keys of its own, and reads those of layer kv_source - 1

  int delta_key_heads = 0;  // see DeltaShape
  int delta_value_heads = 0;
  int delta_key_size = 0;
  int delta_value_size = 0;
  int delta_taps = 0;
  int tiled_heads = 0;
  int delta_sigmoid_gate = 0;
  int convolution_taps = 0;

  int index_heads = 0;  // see Indexing
  int index_size = 0;
  int index_group_size = 0;
  int index_groups = 0;

  int ngram_size = 0;   // the longest; also the dilation of the convolution
  int ngram_heads = 0;  // for each length from 2 on
  int ngram_width = 0;  // of a row of the table
  int ngram_taps = 0;
  int ngram_end = 0;  // the token that no n-gram reaches across

  int feed_forward = 0;
  int experts = 0;
  int experts_used = 0;
  int expert_size = 0;
  int shared_expert_size = 0;
  int renormalize = 0;
};

struct Spec {
  int hidden = 0;
  int vocabulary = 0;
  int context = 0;
  int original_context = 0;  // before it was extended; for short RoPE tables and growing queries
  int per_layer_size = 0;    // of each layer's own embedding of a token

  int streams = 0;  // of the residual, if there are several
  int stream_rank = 0;

  LayerSpec default_layer;  // for an MTP head, and for what a layer does not set itself
  std::vector<LayerSpec> layers;

  // From lines of "name=value" and "layers.N.name=value". Throws on a missing, unknown or
  // impossible setting.
  static Spec parse(std::string_view text);
};

}  // namespace kapitsa
