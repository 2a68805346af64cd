#include "model/decoder.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <type_traits>
#include <utility>

namespace kapitsa {
namespace {

Rows last_rows(Rows rows, int count) { return slice(rows, rows.count - count, count); }

}  // namespace

Decoder::Decoder(std::shared_ptr<const Model> model, std::shared_ptr<Backend> backend)
    : model_(std::move(model)),
      backend_(std::move(backend)),
      sublayers_(*model_, *backend_),
      state_(*backend_),
      normed_(*backend_),
      branch_(*backend_),
      logits_(*backend_),
      per_layer_(*backend_),
      pieces_(*backend_) {
  for (int index = 0; index < count_of(model_->layers); ++index) {
    const auto* attention = std::get_if<Attention>(&model_->layers[index].mixer);
    if (attention == nullptr || attention->key.matrix) last_cached_ = index;
  }
}

Logits Decoder::forward(std::span<const Segment> segments, std::span<const Token> tokens,
                        int wanted) {
  const Logits logits = start(segments, tokens, {.rows = wanted});
  backend_->finish();
  return logits;
}

Logits Decoder::start(std::span<const Segment> segments, std::span<const Token> tokens,
                      Wanted wanted) {
  const Rows state = state_.embedded(*model_->embedding, tokens);
  if (model_->embedding_scale != 1) backend_->scale(state, model_->embedding_scale, state, false);
  if (model_->per_layer.table) layer_embeddings_ = embed_per_layer(tokens, state);
  tokens_ = tokens;
  for (const Layer& layer : model_->layers) {
    if (!layer.ngrams.mixer) continue;
    if (wanted.unfinished > 0) backend_->finish();  // the tokens are an earlier pass's result
    layer.ngrams.mixer->look_ahead(model_->share_of(layer.ngrams, segments), tokens, *backend_);
  }
  return start(segments, model_->spec.streams > 0 ? sublayers_.streams().spread(state) : state,
               wanted);
}

Rows Decoder::embed_per_layer(std::span<const Token> tokens, Rows state) {
  const auto& [table, projection, gain] = model_->per_layer;
  const int size = model_->spec.per_layer_size;
  const Rows projected = in_pieces(pieces_.project(projection, state), size);
  backend_->scale(projected, 1 / std::sqrt(static_cast<float>(state.width)), projected, false);
  backend_->rms_norm(projected, gain, model_->norm_epsilon, projected);
  const Rows sum = in_pieces(per_layer_.embedded(*table, tokens), size);
  backend_->scale(sum, std::sqrt(static_cast<float>(size) / 2), sum, false);
  backend_->scale(projected, std::numbers::sqrt2_v<float> / 2, sum, true);
  return sum;
}

// Without a norm or a scale, the sublayer's last product adds straight into the state.
template <typename Sublayer>
void Decoder::add_branch(Rows state, const float* post_gain, float scale, Sublayer sublayer) {
  const bool plain = post_gain == nullptr && scale == 1 && model_->spec.streams == 0;
  if (plain || state.count == 0) return sublayer(Sink{state});
  const Rows branch = branch_.rows(state.count, model_->spec.hidden);
  sublayer(Sink{branch, false});
  if (post_gain != nullptr) backend_->rms_norm(branch, post_gain, model_->norm_epsilon, branch);
  if (model_->spec.streams > 0) return sublayers_.streams().write(branch, state);
  backend_->scale(branch, scale, state, true);
}

void Decoder::run_feed_forward(const Layer& layer, Rows state) {
  const float* gain = layer.feed_forward_gain;
  add_branch(state, layer.feed_forward_post_gain, layer.residual_scale, [&](Sink sink) {
    std::visit(
        [&]<typename Part>(const Part& part) {
          if constexpr (std::is_same_v<Part, DenseAndExperts>) {
            sublayers_.run(part, normed(state, gain, layer.feed_forward_gates), state, sink);
          } else {
            sublayers_.run(part, before_norm(state, gain, layer.feed_forward_gates), sink, gain);
          }
        },
        layer.feed_forward);
  });
}

// `state` is the last rows of the pass.
void Decoder::add_layer_embedding(int index, Rows state) {
  const std::optional<LayerEmbedding>& weights = model_->layers[index].embedding;
  if (!weights) return;
  picked_.clear();
  for (int left = state.count; left > 0; --left) {
    picked_.push_back(layer_embeddings_.count - left * count_of(model_->layers) + index);
  }
  const Rows own = pieces_.rows(state.count, layer_embeddings_.width);
  backend_->combine(Combine::kCopy, layer_embeddings_, picked_, own, 0);
  add_branch(state, weights->post_gain, 1,
             [&](Sink sink) { sublayers_.run(*weights, state, own, sink); });
}

Logits Decoder::start(std::span<const Segment> segments, Rows state, Wanted wanted) {
  int captured = -1;
  for (const Capture& capture : wanted.captures) captured = std::max(captured, capture.layer);
  int last = count_of(model_->layers) - 1;
  const bool last_captured = captured >= last;
  if (wanted.rows == 0 && captured < last_cached_) last = last_cached_;
  while (count_of(host_memory_) <= wanted.unfinished) {
    host_memory_.push_back({Scratch(*backend_), Scratch(*backend_)});
  }
  auto& [turns, top] = host_memory_[wanted.unfinished];
  Pass pass = sublayers_.begin(segments, turns);
  pass.tokens = tokens_;
  copy_captures(wanted.captures, -1, state);
  for (int index = 0; index <= last; ++index) {
    // Rows that nobody reads owe the last layer only what it keeps of them.
    const Rows needed = index < last || last_captured ? state : last_rows(state, wanted.rows);
    const Layer& layer = model_->layers[index];
    if (layer.ngrams.mixer) sublayers_.run(layer.ngrams, state, pass, {state});
    const Rows in = before_norm(state, layer.mixer_gain, layer.mixer_gates);
    add_branch(
        needed.count > 0 ? state : needed, layer.mixer_post_gain, layer.residual_scale,
        [&](Sink sink) {
          std::visit(
              [&](const auto& mixer) { sublayers_.run(mixer, in, pass, sink, layer.mixer_gain); },
              layer.mixer);
        });
    if (needed.count == 0) break;
    run_feed_forward(layer, needed);
    add_layer_embedding(index, needed);
    if (layer.output_scale != 1) backend_->scale(needed, layer.output_scale, needed, false);
    copy_captures(wanted.captures, index, state);
  }
  for (const Capture& capture : wanted.captures) {
    if (const int stream = capture.layer - count_of(model_->layers) - 1; stream >= 0) {
      sublayers_.streams().pick(Combine::kCopy, state, stream, capture.out, capture.column);
    }
  }
  if (std::ranges::count(wanted.captures, count_of(model_->layers), &Capture::layer) > 0) {
    copy_captures(wanted.captures, last + 1,
                  normed(state, model_->final_gain, model_->final_gates));
  }
  return wanted.rows > 0 ? read_out(wanted.pick(state, branch_), wanted, top) : Logits{};
}

void Decoder::flush(SequenceCache& cache) {
  if (cache.pending()) {
    const Segment no_rows = cache.chain(0);
    for (const Layer& layer : model_->layers) {
      for (const Recurrence* own : {&layer.ngrams, std::get_if<Recurrence>(&layer.mixer)}) {
        if (own == nullptr || !own->mixer) continue;
        own->mixer->replay(model_->share_of(*own, {&no_rows, 1}), *backend_);
      }
    }
  }
  backend_->finish();
}

void Decoder::copy_captures(std::span<const Capture> captures, int layer, Rows state) {
  for (const Capture& capture : captures) {
    if (capture.layer != layer) continue;
    const Rows rows = state.width > model_->spec.hidden ? sublayers_.streams().mean(state) : state;
    backend_->combine(Combine::kCopy, rows, {}, capture.out, capture.column);
  }
}

// A model with several streams has gates in place of a gain.
Rows Decoder::before_norm(Rows state, const float* gain, const StreamGates& gates) {
  return gain != nullptr ? state : sublayers_.streams().read(gates, state);
}

Rows Decoder::normed(Rows state, const float* gain, const StreamGates& gates) {
  if (gain == nullptr) return sublayers_.streams().read(gates, state);
  return normed_.normed(state, gain, model_->norm_epsilon);
}

Logits Decoder::read_out(Rows state, const Wanted& wanted, Scratch& top_memory) {
  Scratch& memory = wanted.logits != nullptr ? *wanted.logits : logits_;
  Rows logits = memory.rows(state.count, model_->spec.vocabulary);
  if (wanted.tokens > 0) logits.width = std::min(logits.width, wanted.tokens);
  const int choosable = std::min(model_->choosable_tokens(), logits.width);
  auto* top = top_memory.items<TopChoices>(state.count);
  const Rows hidden = normed(state, model_->final_gain, model_->final_gates);
  project(*backend_, model_->head, hidden, logits, false);
  if (model_->logit_cap) backend_->soft_cap(logits, *model_->logit_cap);
  backend_->top_choices(logits, choosable, top);
  return {logits, {top, static_cast<size_t>(state.count)}, choosable, hidden};
}

}  // namespace kapitsa
