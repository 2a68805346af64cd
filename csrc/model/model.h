#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "model/spec.h"
#include "model/vocabulary.h"

namespace kapitsa {

struct Linear {
  std::shared_ptr<const Matrix> matrix;
  const float* bias = nullptr;
};

struct Attention {
  Linear query, key, value;
  Linear gate;  // of the output, if the model has one
  Linear out;
  const float* query_gain = nullptr;  // for an RMS norm of each head, if the model has one
  const float* key_gain = nullptr;
  int cache_layer = 0;  // counts attention layers only
  int rope_table = 0;   // one of Model::rope_tables
  std::optional<float> score_scale;
  Visibility visibility = {};
};

struct DeltaNet {
  Linear mixed, gate, time, strength, out;
  DeltaWeights weights = {};
  int cache_layer = 0;  // counts delta layers only
};

struct FeedForward {
  Linear gate, up, down;
};

struct Mixture {
  Linear router;
  FeedForward shared;   // the expert that every row uses, if the model has one
  Linear shared_gate;   // without it, that expert has a weight of 1
  FeedForward experts;  // stacks
  int used = 0;
  bool renormalize = false;
};

// x += residual_scale * mixer(norm(x)), and then the same with the feed-forward.
struct Layer {
  const float* mixer_gain = nullptr;
  std::variant<Attention, DeltaNet> mixer;
  const float* feed_forward_gain = nullptr;
  std::variant<FeedForward, Mixture> feed_forward;
  float residual_scale = 1;
};

// A model is data: every family is some choice of these fields. It never changes once built, so any
// number of engines and threads may share it.
struct Model {
  Spec spec;
  Vocabulary vocabulary;
  float norm_epsilon = 0;
  // Radians per position, for each pair. The first is the default layer's, and an empty one is
  // for layers without RoPE.
  std::vector<std::vector<float>> rope_tables;

  std::shared_ptr<const Matrix> embedding;
  float embedding_scale = 1;
  std::vector<Layer> layers;
  const float* final_gain = nullptr;
  Linear head;

  std::vector<Buffer> vectors;  // owns the gains and biases
  int64_t weight_bytes = 0;

  KvShape kv_shape = {};  // all attention layers share a block, so their keys have one size

  DeltaShape delta_shape() const {
    return {count_of(layers) - kv_shape.layers,
            spec.delta_key_heads,
            spec.delta_value_heads,
            spec.delta_key_size,
            spec.delta_value_size,
            spec.delta_taps,
            spec.tiled_heads != 0};
  }

  bool has_experts() const {
    return std::ranges::any_of(layers, [](const Layer& layer) {
      return std::holds_alternative<Mixture>(layer.feed_forward);
    });
  }

  // Ids from here on pad the model's tables beyond its tokenizer, and are never chosen.
  int choosable_tokens() const {
    return vocabulary.size() > 0 ? std::min(vocabulary.size(), spec.vocabulary) : spec.vocabulary;
  }
};

}  // namespace kapitsa
