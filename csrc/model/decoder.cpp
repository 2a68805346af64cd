#include "model/decoder.h"

#include <array>
#include <bit>
#include <cmath>
#include <utility>

namespace kapitsa {
namespace {

std::array<Projection, 1> added_to(const Linear& linear, Rows out) {
  return {Projection{linear.matrix.get(), linear.bias, out, true}};
}

Rows last_rows(Rows rows, int count) { return slice(rows, rows.count - count, count); }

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
    // Rows without logits owe the last layer only what it keeps of them.
    const Rows needed = index + 1 < spec.layers ? state : last_rows(state, wanted);
    const Layer& layer = model_->layers[index];
    const Pass pass = {segments, turns, state, needed.count > 0};
    std::visit([&](const auto& mixer) { mix(mixer, normed(state, layer.mixer_gain), pass); },
               layer.mixer);
    if (needed.count == 0) break;
    const Rows in = normed(needed, layer.feed_forward_gain);
    std::visit([&](const auto& weights) { feed_forward(weights, in, needed); }, layer.feed_forward);
  }
  const Logits logits = wanted > 0 ? read_out(last_rows(state, wanted)) : Logits{};
  backend_->finish();
  return logits;
}

void Decoder::flush(SequenceCache& cache) {
  if (!cache.pending()) return;
  const Segment no_rows = cache.chain(0);
  for (const Layer& layer : model_->layers) {
    if (const auto* net = std::get_if<DeltaNet>(&layer.mixer)) {
      backend_->delta({model_->delta_shape(), net->cache_layer, {&no_rows, 1}}, net->weights, {},
                      {});
    }
  }
  backend_->finish();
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

Projection Decoder::into(const Linear& linear, Scratch& scratch, int rows) {
  if (!linear.matrix) return {};
  return {linear.matrix.get(), linear.bias,
          scratch.rows(*backend_, rows, linear.matrix->shape().rows)};
}

void Decoder::mix(const Attention& attention, Rows in, const Pass& pass) {
  const std::array projections = {into(attention.query, projected_[0], in.count),
                                  into(attention.key, projected_[1], in.count),
                                  into(attention.value, projected_[2], in.count),
                                  into(attention.gate, projected_[3], in.count)};
  const auto& [queries, keys, values, gate] = projections;
  backend_->project(in, std::span(projections).first(gate.matrix != nullptr ? 4 : 3));

  const KvLayer cache = {model_->kv_shape(), attention.cache_layer, pass.segments};
  const float epsilon = model_->norm_epsilon;
  backend_->store_kv(cache, keys.out, values.out, {attention.key_gain, epsilon, pass.turns});
  if (!pass.output_needed) return;

  const Rows mixed = mixed_.rows(*backend_, in.count, queries.out.width);
  backend_->attend(cache, queries.out, {attention.query_gain, epsilon, pass.turns}, mixed);
  if (gate.matrix != nullptr) backend_->sigmoid_gate(mixed, gate.out);
  backend_->project(mixed, added_to(attention.out, pass.state));
}

void Decoder::mix(const DeltaNet& net, Rows in, const Pass& pass) {
  const std::array projections = {
      into(net.mixed, projected_[0], in.count), into(net.gate, projected_[1], in.count),
      into(net.time, projected_[2], in.count), into(net.strength, projected_[3], in.count)};
  const auto& [channels, gate, time, strength] = projections;
  backend_->project(in, projections);

  const Rows mixed = mixed_.rows(*backend_, in.count, gate.out.width);
  backend_->delta({model_->delta_shape(), net.cache_layer, pass.segments}, net.weights,
                  {channels.out, gate.out, time.out, strength.out}, mixed);
  if (pass.output_needed) backend_->project(mixed, added_to(net.out, pass.state));
}

void Decoder::feed_forward(const FeedForward& weights, Rows in, Rows state) {
  const std::array projections = {into(weights.gate, projected_[0], in.count),
                                  into(weights.up, projected_[1], in.count)};
  const auto& [gate, up] = projections;
  backend_->project(in, projections);
  backend_->swiglu(gate.out, up.out);
  backend_->project(gate.out, added_to(weights.down, state));
}

void Decoder::feed_forward(const Mixture& mixture, Rows in, Rows state) {
  const std::array projections = {into(mixture.router, projected_[0], in.count),
                                  into(mixture.shared_gate, projected_[1], in.count),
                                  into(mixture.shared.gate, projected_[2], in.count),
                                  into(mixture.shared.up, projected_[3], in.count)};
  const auto& [scores, shared_gate, gate, up] = projections;
  const bool shared = shared_gate.matrix != nullptr;
  backend_->project(in, std::span(projections).first(shared ? 4 : 1));

  backend_->add_experts({.gate = mixture.experts.gate.matrix.get(),
                         .up = mixture.experts.up.matrix.get(),
                         .down = mixture.experts.down.matrix.get(),
                         .used = model_->spec.experts_used,
                         .renormalize = model_->spec.renormalize != 0},
                        in, scores.out, state);
  if (!shared) return;
  const std::array down = {into(mixture.shared.down, mixed_, in.count)};
  backend_->swiglu(gate.out, up.out);
  backend_->project(gate.out, down);
  backend_->add_gated(down[0].out, shared_gate.out, state);
}

Logits Decoder::read_out(Rows state) {
  const std::array head = {into(model_->head, logits_, state.count)};
  auto* top = reinterpret_cast<TopChoices*>(
      top_.rows(*backend_, state.count, sizeof(TopChoices) / sizeof(float)).data);
  backend_->project(normed(state, model_->final_gain), head);
  backend_->top_choices(head[0].out, model_->choosable_tokens(), top);
  return {head[0].out, {top, static_cast<size_t>(state.count)}, model_->choosable_tokens()};
}

}  // namespace kapitsa
