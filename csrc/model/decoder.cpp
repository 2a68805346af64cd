#include "model/decoder.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace kapitsa {
namespace {

Projection into(const Linear& linear, Rows out) { return {linear.matrix.get(), linear.bias, out}; }

std::array<Projection, 1> added_to(const Linear& linear, Rows out) {
  return {Projection{linear.matrix.get(), linear.bias, out, true}};
}

Rows last_rows(Rows rows, int count) {
  return {rows.data + static_cast<ptrdiff_t>(rows.count - count) * rows.width, count, rows.width};
}

}  // namespace

Rows Decoder::Scratch::rows(Backend& backend, int count, int width) {
  if (static_cast<size_t>(count) * width > floats_) {
    const size_t floats = std::bit_ceil(static_cast<size_t>(count)) * width;
    buffer_ = backend.allocate(floats * sizeof(float));
    floats_ = floats;
  }
  return {reinterpret_cast<float*>(buffer_.get()), count, width};
}

Decoder::Decoder(std::shared_ptr<const Model> model, std::shared_ptr<Backend> backend)
    : model_(std::move(model)), backend_(std::move(backend)) {}

Logits Decoder::forward(std::span<const Segment> segments, std::span<const Token> tokens,
                        int wanted) {
  const Spec& spec = model_->spec;
  const Rows turns = write_turns(segments, count_of(tokens));
  const Rows state = state_.rows(*backend_, count_of(tokens), spec.hidden);
  backend_->embed(*model_->embedding, tokens, state);
  for (int index = 0; index < spec.layers; ++index) {
    // Rows without logits owe the last layer only their keys and values.
    const Rows needed = index + 1 < spec.layers ? state : last_rows(state, wanted);
    const Layer& layer = model_->layers[index];
    mix(layer, {model_->kv_shape(), index, segments}, turns, state, needed.count > 0);
    if (needed.count > 0) feed_forward(layer, needed);
  }
  const Logits logits = wanted > 0 ? read_out(last_rows(state, wanted)) : Logits{};
  backend_->finish();
  return logits;
}

// The angle is rounded to a float first, as it was when the models were trained.
Rows Decoder::write_turns(std::span<const Segment> segments, int rows) {
  const int pairs = count_of(model_->rope_frequencies);
  const Rows turns = turns_.rows(*backend_, rows, 2 * pairs);
  float* out = turns.data;
  for (const Segment& segment : segments) {
    for (int row = segment.first; row < segment.first + segment.count; ++row, out += turns.width) {
      const auto position = static_cast<float>(segment.position(row));
      for (int pair = 0; pair < pairs; ++pair) {
        const float angle = position * model_->rope_frequencies[pair];
        out[pair] = std::cos(angle);
        out[pairs + pair] = std::sin(angle);
      }
    }
  }
  return turns;
}

Rows Decoder::normed(Rows state, const float* gain) {
  const Rows out = normed_.rows(*backend_, state.count, state.width);
  backend_->rms_norm(state, gain, model_->norm_epsilon, out);
  return out;
}

void Decoder::mix(const Layer& layer, const KvLayer& cache, Rows turns, Rows state,
                  bool output_needed) {
  const Spec& spec = model_->spec;
  const Attention& attention = layer.mixer;
  const Rows queries = queries_.rows(*backend_, state.count, spec.heads * spec.head_size);
  const Rows keys = keys_.rows(*backend_, state.count, spec.kv_heads * spec.head_size);
  const Rows values = values_.rows(*backend_, state.count, keys.width);
  backend_->project(normed(state, layer.mixer_gain),
                    std::array{into(attention.query, queries), into(attention.key, keys),
                               into(attention.value, values)});
  backend_->store_kv(cache, keys, values, {attention.key_gain, model_->norm_epsilon, turns});
  if (!output_needed) return;

  const Rows mixed = mixed_.rows(*backend_, state.count, queries.width);
  backend_->attend(cache, queries, {attention.query_gain, model_->norm_epsilon, turns}, mixed);
  backend_->project(mixed, added_to(attention.out, state));
}

void Decoder::feed_forward(const Layer& layer, Rows state) {
  const FeedForward& weights = layer.feed_forward;
  const Rows gate = gate_.rows(*backend_, state.count, model_->spec.feed_forward);
  const Rows up = up_.rows(*backend_, state.count, gate.width);
  backend_->project(normed(state, layer.feed_forward_gain),
                    std::array{into(weights.gate, gate), into(weights.up, up)});
  backend_->swiglu(gate, up);
  backend_->project(gate, added_to(weights.down, state));
}

Logits Decoder::read_out(Rows state) {
  const Rows logits = logits_.rows(*backend_, state.count, model_->spec.vocabulary);
  auto* top = reinterpret_cast<TopChoices*>(
      top_.rows(*backend_, state.count, sizeof(TopChoices) / sizeof(float)).data);
  backend_->project(normed(state, model_->final_gain), std::array{into(model_->head, logits)});
  backend_->top_choices(logits, top);
  return {logits, {top, static_cast<size_t>(state.count)}};
}

}  // namespace kapitsa
