#pragma once

#include <string_view>

namespace kapitsa {

// A model's sizes. Its options, such as biases, head norms and tied embeddings, follow from which
// tensors it has.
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

  // From lines of "name=value". Throws on a missing, unknown or impossible setting.
  static Spec parse(std::string_view text);
};

}  // namespace kapitsa
