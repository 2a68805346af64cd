#pragma once

#include <memory>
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
  Linear query, key, value, out;
  const float* query_gain = nullptr;  // for an RMS norm of each head, if the model has one
  const float* key_gain = nullptr;
};

struct FeedForward {
  Linear gate, up, down;
};

// x += mixer(norm(x)), then x += feed_forward(norm(x)).
struct Layer {
  const float* mixer_gain = nullptr;
  Attention mixer;
  const float* feed_forward_gain = nullptr;
  FeedForward feed_forward;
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

  KvShape kv_shape() const { return {spec.layers, spec.kv_heads, spec.head_size}; }
};

}  // namespace kapitsa
