#pragma once

#include <algorithm>
#include <memory>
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
  FeedForward shared;  // the expert that every row uses, if the model has one
  Linear shared_gate;
  FeedForward experts;  // stacks
};

// x += mixer(norm(x)), then x += feed_forward(norm(x)).
struct Layer {
  const float* mixer_gain = nullptr;
  std::variant<Attention, DeltaNet> mixer;
  const float* feed_forward_gain = nullptr;
  std::variant<FeedForward, Mixture> feed_forward;
};

// A model is data: every family is some choice of these fields. It never changes once built, so any
// number of engines and threads may share it.
struct Model {
  Spec spec;
  Vocabulary vocabulary;
  float norm_epsilon = 0;
  std::vector<float> rope_frequencies;  // radians per position, for each pair

  std::shared_ptr<const Matrix> embedding;
  std::vector<Layer> layers;
  const float* final_gain = nullptr;
  Linear head;

  std::vector<Buffer> vectors;  // owns the gains and biases
  int64_t weight_bytes = 0;

  int attention_layers = 0;

  KvShape kv_shape() const { return {attention_layers, spec.kv_heads, spec.head_size}; }
  DeltaShape delta_shape() const {
    return {spec.layers - attention_layers, spec.delta_key_heads,
            spec.delta_value_heads,         spec.delta_key_size,
            spec.delta_value_size,          spec.delta_taps,
            spec.tiled_heads != 0};
  }

  // Ids from here on pad the model's tables beyond its tokenizer, and are never chosen.
  int choosable_tokens() const {
    return vocabulary.size() > 0 ? std::min(vocabulary.size(), spec.vocabulary) : spec.vocabulary;
  }
};

}  // namespace kapitsa
