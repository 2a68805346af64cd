#include "draft/block/backbone.h"

#include <algorithm>

namespace kapitsa {

Backbone::Backbone(const BlockModel& model, Backend& backend)
    : model_(model), backend_(backend), sublayers_(model.backbone, backend) {
  tokens_.fill(model.mask);
}

// Context features pass through neither a layer's norm nor its convolution.
Rows Backbone::read(Rows states, KvCache& cache) {
  const Rows context = context_.normed(state_.project(model_.context, states), model_.context_gain,
                                       model_.backbone.norm_epsilon);
  const Segment segment = cache.chain(states.count);
  const Pass pass = sublayers_.begin({&segment, 1}, context_turns_);
  for (const Layer& layer : model_.backbone.layers) {
    sublayers_.run(std::get<Attention>(layer.mixer), context, pass, {});
  }
  cache.commit_chain(states.count);
  return context;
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
  backend_.convolve_rows({convolution.base, dynamic, 0, taps, group, false}, in, before);
  sublayer(before, Sink{after, false});
  backend_.convolve_rows(
      {convolution.base + taps * in.width, dynamic, dynamic.width / 2, taps, group, true}, after,
      state);
}

Block Backbone::guess(Token anchor, KvCache& cache, int scored) {
  const Model& backbone = model_.backbone;
  const Matrix& embedding = *backbone.embedding;
  tokens_[0] = anchor < embedding.shape().rows ? anchor : 0;
  const Rows state = state_.embedded(embedding, std::span(tokens_).first(model_.block));
  if (model_.embedding_scale != nullptr) {
    constexpr std::array<int, kMaxTreeRows> kZeros = {};
    backend_.combine(Combine::kMultiply, {model_.embedding_scale, 1, state.width},
                     std::span(kZeros).first(state.count), state, 0);
  }

  const Segment segment = cache.chain(model_.block);
  const Pass pass = sublayers_.begin({&segment, 1}, turns_);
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
  const Rows predicting = slice(state, state.count - slots, slots);
  const float epsilon = backbone.norm_epsilon;
  const Rows hidden = normed_.normed(predicting, backbone.final_gain, epsilon);
  // Padding may make the head, the embedding and the read-out's tables differ in length.
  const int width =
      std::min({model_.shape.scored, backbone.head.matrix->shape().rows, embedding.shape().rows});
  Rows logits = logits_.rows(slots, width);
  if (scored > 0 && model_.target_ids.empty()) logits.width = std::min(width, scored);
  project(
      backend_, backbone.head,
      model_.head_gain != nullptr ? before_.normed(predicting, model_.head_gain, epsilon) : hidden,
      logits, false);
  return {.hidden = hidden,
          .logits = logits,
          .context = {},
          .embedding = &embedding,
          .target_ids = model_.target_ids,
          .choosable = model_.target->choosable_tokens()};
}

}  // namespace kapitsa
