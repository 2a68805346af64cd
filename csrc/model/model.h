#pragma once

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "cache/kv_group.h"
#include "model/recurrent_mixer.h"
#include "model/spec.h"
#include "model/vocabulary.h"

namespace kapitsa {

struct Linear {
  std::shared_ptr<const Matrix> matrix;
  const float* bias = nullptr;
};

// Chooses what each row of a sparse attention layer sees; see Indexing.
struct Indexer {
  Linear query, key;
  const float* query_gain = nullptr;
  const float* key_gain = nullptr;
  int cache_group = 0;  // its layer there is the attention's
  int key_rope = 0;
  int group_size = 0;
  int groups = 0;
};

// The projections stay separate matrices, so that they may differ in type. They are multiplied in
// one operation, and so share a barrier and a quantised input as if they were fused.
struct Attention {
  Linear query;
  Linear key;    // none in a layer that reads an earlier one's cache
  Linear value;  // without it, the values are the keys as projected, under their own norm
  Linear gate;   // of each output value or of each head, if the model has one
  Linear out;
  const float* query_gain = nullptr;  // for an RMS norm of each head, if the model has one
  const float* key_gain = nullptr;
  const float* value_gain = nullptr;
  const float* sinks = nullptr;
  int cache_group = 0;  // one of Model::kv_groups
  int cache_layer = 0;  // within it
  int query_rope = 0;   // these two are of Model::rope_tables
  int key_rope = 0;
  std::optional<float> score_scale;
  Visibility visibility = {};
  std::optional<Indexer> indexer = std::nullopt;
};

struct Recurrence {
  std::shared_ptr<const RecurrentMixer> mixer;
  RecurrentBytes before;  // what earlier layers take of a sequence's memory
};

struct FeedForward {
  Linear gate, up, down;
  Activation activation = {};
};

struct Mixture {
  Linear router;
  FeedForward shared;   // the expert that every row uses, if the model has one
  Linear shared_gate;   // without it, that expert has a weight of 1
  FeedForward experts;  // stacks
  const float* expert_scales = nullptr;
  const float* choice_bias = nullptr;  // see Experts
  int used = 0;
  bool renormalize = false;
};

// A dense feed-forward and experts side by side. Each has a norm before and after it, the router
// has one too, and their outputs are added. The dense one's first norm is the layer's.
struct DenseAndExperts {
  FeedForward dense;
  Mixture mixture;
  const float* router_gain = nullptr;
  const float* experts_gain = nullptr;
  const float* dense_post_gain = nullptr;
  const float* experts_post_gain = nullptr;
};

// x += norm(out(activation(gate(x)) * the token's embedding for this layer))
struct LayerEmbedding {
  Linear gate, out;
  Activation activation = {};
  const float* post_gain = nullptr;
};

// In a model with several residual streams, these take the place of each norm; see streams.h.
struct StreamGates {
  const float* gain = nullptr;
  Linear down, inject, up;
};

// x += residual_scale * post_norm(mixer(norm(x))), and then the same with the feed-forward. The
// layer's own embedding comes third, and last the whole of x is scaled.
struct Layer {
  const float* mixer_gain = nullptr;
  std::variant<Attention, Recurrence> mixer;
  const float* feed_forward_gain = nullptr;
  std::variant<FeedForward, Mixture, DenseAndExperts> feed_forward;
  float residual_scale = 1;
  const float* mixer_post_gain = nullptr;
  const float* feed_forward_post_gain = nullptr;
  std::optional<LayerEmbedding> embedding = std::nullopt;
  float output_scale = 1;
  StreamGates mixer_gates = {}, feed_forward_gates = {};
  Recurrence ngrams = {};  // if it has a mixer, that adds to the streams first
};

// The cosine and sine at position p are multiplied by amplitude * (1 + growth * ln(1 + n)), where n
// is how many whole original contexts lie before p.
struct RopeTable {
  std::vector<float> frequencies;  // radians per position, for each pair; none without RoPE
  float amplitude = 1;
  float growth = 0;
  int offset = 0;                             // added to each position
  std::vector<float> short_frequencies = {};  // LongRoPE's, for a text in Model::short_context

  bool operator==(const RopeTable&) const = default;
};

// A token's embeddings for all layers, side by side: the mean of a table's and of a projection of
// its usual embedding, both of about unit size, times sqrt(2).
struct PerLayerEmbeddings {
  std::shared_ptr<const Matrix> table;
  Linear projection;
  const float* gain = nullptr;  // of the norm of each layer's part of the projection
};

// A model is data: every family is some choice of these fields. It never changes once built, so any
// number of engines and threads may share it. builder.cpp gives each field's entry in a native
// file.
struct Model {
  Spec spec;
  Vocabulary vocabulary;
  float norm_epsilon = 0;
  std::vector<RopeTable> rope_tables;  // the first is the default layer's

  std::shared_ptr<const Matrix> embedding;
  float embedding_scale = 1;
  PerLayerEmbeddings per_layer;
  std::vector<Layer> layers;
  const float* final_gain = nullptr;
  StreamGates final_gates;
  Linear head;
  std::optional<float> logit_cap;  // c, in c * tanh(logit / c)

  std::vector<Buffer> vectors;  // owns the gains and biases
  int64_t weight_bytes = 0;

  std::vector<KvGroup> kv_groups;
  RecurrentBytes recurrent_bytes;  // of all layers

  RecurrentLayer share_of(const Recurrence& layer, std::span<const Segment> segments) const {
    return {layer.before, recurrent_bytes, segments};
  }

  void set_kv_type(KvType type) {
    for (KvGroup& group : kv_groups) {
      if (group.shape.type != KvType::kFloatKeys) group.shape.type = type;
    }
  }

  // Whether its cache can always be cut short; see SequenceCache::rewinds.
  bool rewinds() const {
    return recurrent_bytes.state == 0 &&
           std::ranges::all_of(kv_groups, [](const KvGroup& group) { return group.window == 0; });
  }

  // LongRoPE turns all of a text by its long table once it has more tokens than this.
  int short_context() const {
    const bool two_tables = !rope_tables.empty() && !rope_tables[0].short_frequencies.empty();
    return two_tables ? spec.original_context : std::numeric_limits<int>::max();
  }

  bool has_experts() const {
    return std::ranges::any_of(layers, [](const Layer& layer) {
      return !std::holds_alternative<FeedForward>(layer.feed_forward);
    });
  }

  // Ids from here on pad the model's tables beyond its tokenizer, and are never chosen.
  int choosable_tokens() const {
    return vocabulary.size() > 0 ? std::min(vocabulary.size(), spec.vocabulary) : spec.vocabulary;
  }
};

}  // namespace kapitsa
