#include "draft/block/backbone.h"

#include <algorithm>

namespace kapitsa {

Backbone::Backbone(const BlockModel& model, Backend& backend)
    : model_(model), backend_(backend), sublayers_(model.backbone, backend) {}

// Context features pass through neither a layer's norm nor its convolution.
Rows Backbone::read(Rows states, std::span<const Segment> segments) {
  const Rows context = context_.normed(state_.project(model_.context, states), model_.context_gain,
                                       model_.backbone.norm_epsilon);
  const Pass pass = sublayers_.begin(segments, context_turns_);
  for (const Layer& layer : model_.backbone.layers) {
    sublayers_.run(std::get<Attention>(layer.mixer), context, pass, {});
  }
  return context;
}

// Block by block, so that no row reads another sequence's.
void Backbone::convolve(RowConvolution convolution, Rows in, Rows out) {
  const Rows dynamic = convolution.dynamic;
  for (int first = 0, rows = model_.block; first < in.count; first += rows) {
    convolution.dynamic = slice(dynamic, first, rows);
    backend_.convolve_rows(convolution, slice(in, first, rows), slice(out, first, rows));
  }
}

template <typename Sublayer>
void Backbone::add(const float* gain, const Convolution& convolution, Rows state,
                   Sublayer sublayer) {
  const Rows in = normed_.normed(state, gain, model_.backbone.norm_epsilon);
  if (convolution.base == nullptr) {
    sublayer(in, Sink{state});
    return;
  }
  const Rows dynamic = dynamic_.project(convolution.dynamic, in);
  const Rows before = before_.rows(in.count, in.width);
  const Rows after = after_.rows(in.count, in.width);
  const int taps = model_.convolution_taps;
  const int group = model_.convolution_group;
  convolve({convolution.base, dynamic, 0, taps, group, false}, in, before);
  sublayer(before, Sink{after, false});
  convolve({convolution.base + taps * in.width, dynamic, dynamic.width / 2, taps, group, true},
           after, state);
}

// Each anchor, followed by masks.
Rows Backbone::embed(std::span<const Token> anchors) {
  const Matrix& embedding = *model_.backbone.embedding;
  std::vector<Token> tokens;
  for (const Token anchor : anchors) {
    tokens.push_back(anchor < embedding.shape().rows ? anchor : 0);
    tokens.insert(tokens.end(), model_.block - 1, model_.mask);
  }
  const Rows state = state_.embedded(embedding, tokens);
  if (model_.embedding_scale != nullptr) {
    backend_.combine(Combine::kMultiply, {model_.embedding_scale, 1, state.width},
                     std::vector<int>(state.count), state, 0);
  }
  return state;
}

std::vector<Block> Backbone::guess(std::span<const Token> anchors,
                                   std::span<const Segment> segments, int scored) {
  const Model& backbone = model_.backbone;
  const Matrix& embedding = *backbone.embedding;
  const Rows state = embed(anchors);
  const Pass pass = sublayers_.begin(segments, turns_);
  for (int index = 0; index < count_of(backbone.layers); ++index) {
    const Layer& layer = backbone.layers[index];
    add(layer.mixer_gain, model_.convolutions[index][0], state, [&](Rows in, Sink sink) {
      sublayers_.run(std::get<Attention>(layer.mixer), in, pass, sink);
    });
    add(layer.feed_forward_gain, model_.convolutions[index][1], state, [&](Rows in, Sink sink) {
      sublayers_.run(std::get<FeedForward>(layer.feed_forward), in, sink);
    });
  }

  const int slots = model_.shape.slots;
  std::vector<int> last_of_blocks;
  for (int row = 0; row < state.count; ++row) {
    if (row % model_.block >= model_.block - slots) last_of_blocks.push_back(row);
  }
  const Rows predicting = after_.gathered(state, last_of_blocks);
  const float epsilon = backbone.norm_epsilon;
  const Rows hidden = normed_.normed(predicting, backbone.final_gain, epsilon);
  // Padding may make the head, the embedding and the read-out's tables differ in length.
  const int width =
      std::min({model_.shape.scored, backbone.head.matrix->shape().rows, embedding.shape().rows});
  Rows logits = logits_.rows(predicting.count, width);
  if (scored > 0 && model_.target_ids.empty()) logits.width = std::min(width, scored);
  project(
      backend_, backbone.head,
      model_.head_gain != nullptr ? before_.normed(predicting, model_.head_gain, epsilon) : hidden,
      logits, false);

  std::vector<Block> blocks;
  for (int first = 0; first < predicting.count; first += slots) {
    blocks.push_back({.hidden = slice(hidden, first, slots),
                      .logits = slice(logits, first, slots),
                      .context = {},
                      .embedding = &embedding,
                      .target_ids = model_.target_ids,
                      .choosable = model_.target->choosable_tokens()});
  }
  return blocks;
}

}  // namespace kapitsa
