#pragma once

#include <string_view>

namespace kapitsa {

// A model's sizes. Each layer's kind, and options such as biases, gates and tied embeddings, follow
// from which tensors it has.
struct Spec {
  int layers = 0;
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int rotary_size = 0;
  int feed_forward = 0;
  int vocabulary = 0;
  int context = 0;

  // 0 in a model without delta layers; see DeltaShape.
  int delta_key_heads = 0;
  int delta_value_heads = 0;
  int delta_key_size = 0;
  int delta_value_size = 0;
  int delta_taps = 0;
  int tiled_heads = 0;

  // 0 in a model without experts.
  int experts = 0;
  int experts_used = 0;
  int expert_size = 0;
  int shared_expert_size = 0;
  int renormalize = 0;

  // From lines of "name=value". Throws on a missing, unknown or impossible setting.
  static Spec parse(std::string_view text);
};

}  // namespace kapitsa
