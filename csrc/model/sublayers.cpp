#include "model/sublayers.h"

#include <cmath>

namespace kapitsa {

Sublayers::Sublayers(const Model& model, Backend& backend)
    : model_(model),
      backend_(backend),
      mixed_(backend),
      projected_{Scratch(backend), Scratch(backend), Scratch(backend), Scratch(backend)} {}

// The angle is rounded to a float first, as it was when the models were trained.
Pass Sublayers::begin(std::span<const Segment> segments, Scratch& turns) const {
  int rows = 0;
  int width = 0;
  for (const Segment& segment : segments) rows += segment.count;
  for (const std::vector<float>& table : model_.rope_tables) width += 2 * count_of(table);
  const Pass pass = {segments, turns.items<float>(rows, width), rows};
  float* out = pass.turns;
  for (const std::vector<float>& table : model_.rope_tables) {
    const int pairs = count_of(table);
    for (const Segment& segment : segments) {
      for (int row = segment.first; row < segment.first + segment.count; ++row, out += 2 * pairs) {
        const auto position = static_cast<float>(segment.position(row));
        for (int pair = 0; pair < pairs; ++pair) {
          out[pair] = std::cos(position * table[pair]);
          out[pairs + pair] = std::sin(position * table[pair]);
        }
      }
    }
  }
  return pass;
}

Rows Sublayers::turns_of(const Pass& pass, int table) const {
  Rows turns = {pass.turns, pass.rows, 0};
  for (const std::vector<float>& each : std::span(model_.rope_tables).first(table + 1)) {
    turns = {row_of(turns, turns.count), pass.rows, 2 * count_of(each)};
  }
  return turns.width > 0 ? turns : Rows{};
}

void Sublayers::run(const Attention& attention, Rows in, const Pass& pass, Sink sink) {
  const std::array projections = {projected_[0].holding(attention.query, in.count),
                                  projected_[1].holding(attention.key, in.count),
                                  projected_[2].holding(attention.value, in.count),
                                  projected_[3].holding(attention.gate, in.count)};
  const auto& [queries, keys, values, gate] = projections;
  const bool wanted = sink.rows.count > 0;
  const std::span<const Projection> all = projections;
  backend_.project(in, wanted ? all.first(gate.matrix != nullptr ? 4 : 3) : all.subspan(1, 2));

  const KvLayer cache = {model_.kv_shape, attention.cache_layer, pass.segments,
                         attention.visibility, attention.score_scale};
  const Rows turns = turns_of(pass, attention.rope_table);
  const float epsilon = model_.norm_epsilon;
  backend_.store_kv(cache, keys.out, values.out, {attention.key_gain, epsilon, turns});
  if (!wanted) return;

  const Rows mixed = mixed_.rows(in.count, queries.out.width);
  backend_.attend(cache, queries.out, {attention.query_gain, epsilon, turns}, mixed);
  if (gate.matrix != nullptr) backend_.sigmoid_gate(mixed, gate.out);
  project(backend_, attention.out, mixed, sink.rows, sink.accumulate);
}

void Sublayers::run(const DeltaNet& net, Rows in, const Pass& pass, Sink sink) {
  const std::array projections = {
      projected_[0].holding(net.mixed, in.count), projected_[1].holding(net.gate, in.count),
      projected_[2].holding(net.time, in.count), projected_[3].holding(net.strength, in.count)};
  const auto& [channels, gate, time, strength] = projections;
  backend_.project(in, projections);

  const Rows mixed = mixed_.rows(in.count, gate.out.width);
  backend_.delta({model_.delta_shape(), net.cache_layer, pass.segments}, net.weights,
                 {channels.out, gate.out, time.out, strength.out}, mixed);
  if (sink.rows.count > 0) project(backend_, net.out, mixed, sink.rows, sink.accumulate);
}

void Sublayers::run(const FeedForward& weights, Rows in, Sink sink) {
  const std::array projections = {projected_[0].holding(weights.gate, in.count),
                                  projected_[1].holding(weights.up, in.count)};
  const auto& [gate, up] = projections;
  backend_.project(in, projections);
  backend_.swiglu(gate.out, up.out);
  project(backend_, weights.down, gate.out, sink.rows, sink.accumulate);
}

void Sublayers::run(const Mixture& mixture, Rows in, Sink sink) {
  const std::array projections = {projected_[0].holding(mixture.router, in.count),
                                  projected_[1].holding(mixture.shared_gate, in.count),
                                  projected_[2].holding(mixture.shared.gate, in.count),
                                  projected_[3].holding(mixture.shared.up, in.count)};
  const auto& [scores, shared_gate, gate, up] = projections;
  const bool gated = shared_gate.matrix != nullptr;
  backend_.project(in, std::span(projections).first(gated ? 4 : 1));

  if (!sink.accumulate) backend_.scale(in, 0, sink.rows, false);  // experts are always added
  backend_.add_experts({.gate = mixture.experts.gate.matrix.get(),
                        .up = mixture.experts.up.matrix.get(),
                        .down = mixture.experts.down.matrix.get(),
                        .used = mixture.used,
                        .renormalize = mixture.renormalize},
                       in, scores.out, sink.rows);
  if (gated) {
    backend_.swiglu(gate.out, up.out);
    backend_.add_gated(mixed_.project(mixture.shared.down, gate.out), shared_gate.out, sink.rows);
  } else if (gate.matrix != nullptr) {
    run(mixture.shared, in, {sink.rows});
  }
}

}  // namespace kapitsa
