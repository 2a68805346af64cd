#include "model/sublayers.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kapitsa {

Sublayers::Sublayers(const Model& model, Backend& backend)
    : model_(model),
      backend_(backend),
      streams_(model, backend),
      mixed_(backend),
      normed_(backend),
      expert_input_(backend),
      expert_output_(backend),
      projected_{Scratch(backend), Scratch(backend), Scratch(backend), Scratch(backend)} {}

// The angle is rounded to a float first, as it was when the models were trained.
Pass Sublayers::begin(std::span<const Segment> segments, Scratch& turns) const {
  int rows = 0;
  int width = 0;
  for (const Segment& segment : segments) rows += segment.count;
  for (const RopeTable& table : model_.rope_tables) width += 2 * count_of(table.frequencies);
  const Pass pass = {segments, turns.items<float>(rows, width), rows};
  float* out = pass.turns;
  for (const RopeTable& table : model_.rope_tables) {
    const int pairs = count_of(table.frequencies);
    for (const Segment& segment : segments) {
      const bool usual = segment.long_rope || table.short_frequencies.empty();
      const std::vector<float>& frequencies = usual ? table.frequencies : table.short_frequencies;
      for (int row = segment.first; row < segment.first + segment.count; ++row, out += 2 * pairs) {
        const auto position = static_cast<float>(segment.position(row) + table.offset);
        float amplitude = table.amplitude;
        if (table.growth != 0) {
          const int contexts = segment.position(row) / model_.spec.original_context;
          amplitude *= 1 + table.growth * std::log1p(static_cast<float>(contexts));
        }
        for (int pair = 0; pair < pairs; ++pair) {
          out[pair] = amplitude * std::cos(position * frequencies[pair]);
          out[pairs + pair] = amplitude * std::sin(position * frequencies[pair]);
        }
      }
    }
  }
  return pass;
}

Rows Sublayers::turns_of(const Pass& pass, int table) const {
  Rows turns = {pass.turns, pass.rows, 0};
  for (const RopeTable& each : std::span(model_.rope_tables).first(table + 1)) {
    turns = {row_of(turns, turns.count), pass.rows, 2 * count_of(each.frequencies)};
  }
  return turns.width > 0 ? turns : Rows{};
}

KvLayer Sublayers::cache_of(const Attention& attention, int group, const Pass& pass,
                            std::vector<Segment>& segments) const {
  segments.assign(pass.segments.begin(), pass.segments.end());
  for (Segment& segment : segments) {
    const size_t size = segment.blocks.size() / model_.kv_groups.size();
    segment.blocks = segment.blocks.subspan(group * size, size);
  }
  return {model_.kv_groups[group].shape, attention.cache_layer, segments,
          attention.visibility,          attention.score_scale, attention.sinks};
}

// Points `in` at the rows that the norm will fill, when the next product is run with it.
Norm Sublayers::defer_norm(Rows& in, const float* gain) {
  if (gain == nullptr) return {};
  return {std::exchange(in, normed_.rows(in.count, in.width)), gain, model_.norm_epsilon};
}

void Sublayers::run(const Attention& attention, Rows in, const Pass& pass, Sink sink,
                    const float* gain) {
  const Norm norm = defer_norm(in, gain);
  const bool wanted = sink.rows.count > 0;
  const auto holding = [&](int index, const Linear& linear, bool needed) {
    return needed ? projected_[index].holding(linear, in.count) : Projection{};
  };
  const std::array projections = {
      holding(0, attention.query, wanted), holding(1, attention.key, true),
      holding(2, attention.value, true), holding(3, attention.gate, wanted)};
  const auto& [queries, keys, values, gate] = projections;
  std::array<Projection, 4> present;
  const auto end = std::ranges::copy_if(projections, present.begin(), [](const Projection& each) {
                     return each.matrix != nullptr;
                   }).out;
  if (end == present.begin()) return;
  backend_.norm_and_project(norm, in, {present.begin(), end});

  const KvLayer cache = cache_of(attention, attention.cache_group, pass, segments_);
  const float epsilon = model_.norm_epsilon;
  const bool by_head = gate.out.count > 0 && gate.out.width < queries.out.width;
  AttentionInputs inputs = {.queries = queries.out, .gate = by_head ? Rows{} : gate.out};
  if (keys.matrix != nullptr) {
    inputs.keys = keys.out;
    inputs.values = projected_[2].rows(in.count, keys.out.width);
    inputs.key_rotary = {attention.key_gain, epsilon, turns_of(pass, attention.key_rope)};
    if (attention.value_gain != nullptr) {
      const int size = cache.shape.head_size;
      backend_.rms_norm(in_pieces(values.matrix != nullptr ? values.out : keys.out, size),
                        attention.value_gain, epsilon, in_pieces(inputs.values, size));
    }
  }
  if (!wanted && attention.indexer) return attend_sparsely(attention, cache, in, inputs, pass, {});
  if (!wanted) return backend_.store_kv(cache, inputs.keys, inputs.values, inputs.key_rotary);

  Rows mixed = mixed_.rows(in.count, queries.out.width);
  inputs.query_rotary = {attention.query_gain, epsilon, turns_of(pass, attention.query_rope)};
  const Projection out = {attention.out.matrix.get(), attention.out.bias, sink.rows,
                          sink.accumulate};
  if (!attention.indexer && !by_head) return backend_.attend_and_project(cache, inputs, mixed, out);
  if (attention.indexer) {
    attend_sparsely(attention, cache, in, inputs, pass, mixed);
  } else {
    backend_.store_and_attend(cache, inputs, mixed);
  }
  if (by_head) {  // into the queries' memory
    const Rows heads = in_pieces(std::exchange(mixed, queries.out), cache.shape.head_size);
    backend_.scale(heads, 0, in_pieces(mixed, heads.width), false);
    backend_.add_gated(heads, in_pieces(gate.out, 1), in_pieces(mixed, heads.width));
  }
  backend_.project(mixed, {&out, 1});
}

// Rows within the budget attend as in any layer. It borrows the experts' memory.
void Sublayers::attend_sparsely(const Attention& attention, const KvLayer& cache, Rows in,
                                const AttentionInputs& inputs, const Pass& pass, Rows out) {
  const Indexer& indexer = *attention.indexer;  // NOLINT(bugprone-unchecked-optional-access)
  const float epsilon = model_.norm_epsilon;
  const std::array projections = {expert_input_.holding(indexer.key, in.count),
                                  expert_output_.holding(indexer.query, in.count)};
  const Indexing indexing = {
      .cache = cache_of(attention, indexer.cache_group, pass, index_segments_),
      .keys = projections[0].out,
      .key_rotary = {indexer.key_gain, epsilon, turns_of(pass, indexer.key_rope)},
      .queries = projections[1].out,
      .query_rotary = {indexer.query_gain, epsilon, turns_of(pass, attention.query_rope)},
      .group_size = indexer.group_size,
      .groups = indexer.groups};
  const int whole = indexing.longest_seen_whole();
  const bool chooses =
      out.count > 0 && std::ranges::any_of(pass.segments, [&](const Segment& each) {
        return each.history + each.first + each.count > whole;
      });
  backend_.project(in, std::span(projections).first(chooses ? 2 : 1));
  backend_.store_index(indexing);
  if (out.count > 0 && !chooses) return backend_.store_and_attend(cache, inputs, out);
  backend_.store_kv(cache, inputs.keys, inputs.values, inputs.key_rotary);
  if (!chooses) return;

  int first = 0;
  for (const Segment& segment : cache.segments) {
    // This may take in some rows of a tree that are beyond the budget. They are written again.
    Segment start = segment;
    if (segment.tree == nullptr) start.count = std::min(start.count, whole - segment.history);
    KvLayer own = cache;
    own.segments = {&start, 1};
    if (segment.history < whole && start.count > 0) {
      backend_.attend(own, slice(inputs.queries, first, start.count),
                      slice(inputs.query_rotary, first, start.count),
                      slice(out, first, start.count));
    }
    first += segment.count;
  }
  backend_.attend_sparsely(cache, indexing, inputs.queries, inputs.query_rotary, out);
  if (inputs.gate.count > 0) backend_.sigmoid_gate(out, inputs.gate);
}

void Sublayers::run(const Recurrence& layer, Rows in, const Pass& pass, Sink sink,
                    const float* gain) {
  if (gain != nullptr) in = normed_.normed(in, gain, model_.norm_epsilon);
  layer.mixer->run(model_.share_of(layer, pass.segments), in, sink,
                   {backend_, projected_, mixed_, streams_, pass.tokens});
}

void Sublayers::run(const FeedForward& weights, Rows in, Sink sink, const float* gain) {
  const Norm norm = defer_norm(in, gain);
  const std::array projections = {projected_[0].holding(weights.gate, in.count),
                                  projected_[1].holding(weights.up, in.count)};
  backend_.project_and_glu(norm, in, projections, weights.activation);
  project(backend_, weights.down, projections[0].out, sink.rows, sink.accumulate);
}

// The router and a gated shared expert read the normed state. So do the rest, unless `in` has rows.
void Sublayers::mix(const Mixture& mixture, Rows state, const float* router_gain, Rows in,
                    Sink sink) {
  const Norm norm = defer_norm(state, router_gain);
  if (in.count == 0) in = state;
  const std::array projections = {projected_[0].holding(mixture.router, in.count),
                                  projected_[1].holding(mixture.shared_gate, in.count),
                                  projected_[2].holding(mixture.shared.gate, in.count),
                                  projected_[3].holding(mixture.shared.up, in.count)};
  const auto& [scores, shared_gate, gate, up] = projections;
  const bool gated = shared_gate.matrix != nullptr;
  backend_.norm_and_route(norm, state, std::span(projections).first(gated ? 4 : 1));

  if (!sink.accumulate) backend_.scale(in, 0, sink.rows, false);  // experts are always added
  backend_.add_experts({.gate = mixture.experts.gate.matrix.get(),
                        .up = mixture.experts.up.matrix.get(),
                        .down = mixture.experts.down.matrix.get(),
                        .used = mixture.used,
                        .renormalize = mixture.renormalize,
                        .activation = mixture.experts.activation,
                        .gate_bias = mixture.experts.gate.bias,
                        .up_bias = mixture.experts.up.bias,
                        .down_bias = mixture.experts.down.bias,
                        .scales = mixture.expert_scales,
                        .choice_bias = mixture.choice_bias},
                       in, scores.out, sink.rows);
  if (gated) {
    backend_.glu(mixture.shared.activation, gate.out, up.out);
    backend_.add_gated(mixed_.project(mixture.shared.down, gate.out), shared_gate.out, sink.rows);
  } else if (gate.matrix != nullptr) {
    run(mixture.shared, in, {sink.rows});
  }
}

void Sublayers::run(const DenseAndExperts& both, Rows in, Rows state, Sink sink) {
  const float epsilon = model_.norm_epsilon;
  const Rows mixed = expert_output_.rows(in.count, in.width);
  mix(both.mixture, state, both.router_gain,
      expert_input_.normed(state, both.experts_gain, epsilon), {mixed, false});
  backend_.rms_norm(mixed, both.experts_post_gain, epsilon, mixed);

  const Rows dense = expert_input_.rows(in.count, in.width);
  run(both.dense, in, {dense, false});
  backend_.rms_norm(dense, both.dense_post_gain, epsilon, dense);
  backend_.scale(dense, 1, sink.rows, sink.accumulate);
  backend_.scale(mixed, 1, sink.rows, true);
}

void Sublayers::run(const LayerEmbedding& weights, Rows in, Rows embeddings, Sink sink) {
  const Rows gate = projected_[0].project(weights.gate, in);
  backend_.glu(weights.activation, gate, embeddings);
  project(backend_, weights.out, gate, sink.rows, sink.accumulate);
}

}  // namespace kapitsa
