#include "model/decoder.h"

#include <algorithm>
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
      turns_(*backend_),
      logits_(*backend_),
      top_(*backend_) {}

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
  return start(segments, state, wanted);
}

// Without a scale, the sublayer's last product adds straight into the state.
template <typename Sublayer>
void Decoder::add_branch(Rows state, float scale, Sublayer sublayer) {
  if (scale == 1 || state.count == 0) return sublayer(Sink{state});
  const Rows branch = branch_.rows(state.count, state.width);
  sublayer(Sink{branch, false});
  backend_->scale(branch, scale, state, true);
}

Logits Decoder::start(std::span<const Segment> segments, Rows state, Wanted wanted) {
  const int last = count_of(model_->layers) - 1;
  const bool last_captured = std::ranges::any_of(
      wanted.captures, [last](const Capture& capture) { return capture.layer >= last; });
  const Pass pass = sublayers_.begin(segments, turns_);
  copy_captures(wanted.captures, -1, state);
  for (int index = 0; index <= last; ++index) {
    // Rows that nobody reads owe the last layer only what it keeps of them.
    const Rows needed = index < last || last_captured ? state : last_rows(state, wanted.rows);
    const Layer& layer = model_->layers[index];
    Rows in = normed(state, layer.mixer_gain);
    add_branch(needed.count > 0 ? state : needed, layer.residual_scale, [&](Sink sink) {
      std::visit([&](const auto& mixer) { sublayers_.run(mixer, in, pass, sink); }, layer.mixer);
    });
    if (needed.count == 0) break;
    in = normed(needed, layer.feed_forward_gain);
    add_branch(needed, layer.residual_scale, [&](Sink sink) {
      std::visit([&](const auto& part) { sublayers_.run(part, in, sink); }, layer.feed_forward);
    });
    copy_captures(wanted.captures, index, state);
  }
  if (last_captured) copy_captures(wanted.captures, last + 1, normed(state, model_->final_gain));
  return wanted.rows > 0 ? read_out(last_rows(state, wanted.rows), wanted.tokens) : Logits{};
}

void Decoder::flush(SequenceCache& cache) {
  if (cache.pending()) {
    const Segment no_rows = cache.chain(0);
    for (const Layer& layer : model_->layers) {
      if (const auto* net = std::get_if<DeltaNet>(&layer.mixer)) {
        backend_->delta({model_->delta_shape(), net->cache_layer, {&no_rows, 1}}, net->weights, {},
                        {});
      }
    }
  }
  backend_->finish();
}

void Decoder::copy_captures(std::span<const Capture> captures, int layer, Rows state) {
  for (const Capture& capture : captures) {
    if (capture.layer == layer)
      backend_->combine(Combine::kCopy, state, {}, capture.out, capture.column);
  }
}

Rows Decoder::normed(Rows state, const float* gain) {
  return normed_.normed(state, gain, model_->norm_epsilon);
}

Logits Decoder::read_out(Rows state, int tokens) {
  Rows logits = logits_.rows(state.count, model_->spec.vocabulary);
  if (tokens > 0) logits.width = std::min(logits.width, tokens);
  const int choosable = std::min(model_->choosable_tokens(), logits.width);
  auto* top = top_.items<TopChoices>(state.count);
  const Rows hidden = normed(state, model_->final_gain);
  project(*backend_, model_->head, hidden, logits, false);
  backend_->top_choices(logits, choosable, top);
  return {logits, {top, static_cast<size_t>(state.count)}, choosable, hidden};
}

}  // namespace kapitsa
