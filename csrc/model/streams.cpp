#include "model/streams.h"

#include <array>

#include "backend/stream_ops.h"
#include "model/tensor_source.h"

namespace kapitsa {

// All three uses of the normed state divide it by the number of streams, so the gain does that.
StreamGates load_stream_gates(TensorSource& source, const std::string& prefix, const Spec& spec,
                              bool writes) {
  const int width = spec.streams * spec.hidden;
  float* gain = source.vector(prefix + "norm", width);
  for (float& value : std::span(gain, width)) value /= static_cast<float>(spec.streams);
  return {.gain = gain,
          .down = source.linear(prefix + "down", spec.stream_rank, width),
          .inject = writes ? source.linear(prefix + "inject", spec.streams, width) : Linear{},
          .up = source.linear(prefix + "up", width, spec.stream_rank)};
}

Streams::Streams(const Model& model, Backend& backend)
    : backend_(backend),
      count_(model.spec.streams),
      hidden_(model.spec.hidden),
      epsilon_(model.norm_epsilon),
      state_(backend),
      normed_(backend),
      narrow_(backend),
      wide_(backend),
      shares_(backend),
      mean_(backend) {}

Rows Streams::spread(Rows embeddings) {
  const Rows out = state_.rows(embeddings.count, count_ * hidden_);
  picked_.resize(static_cast<size_t>(embeddings.count) * count_);
  for (int at = 0; at < count_of(picked_); ++at) picked_[at] = at / count_;
  backend_.combine(Combine::kCopy, embeddings, picked_, in_pieces(out, hidden_), 0);
  return out;
}

void Streams::norm(Rows state, const float* gain, Rows out) {
  backend_.stream_ops().norm(state, count_, gain, epsilon_, out);
}

Rows Streams::read(const StreamGates& gates, Rows state) {
  const Rows normed = normed_.rows(state.count, state.width);
  norm(state, gates.gain, normed);
  const std::array projections = {narrow_.holding(gates.down, state.count),
                                  shares_.holding(gates.inject, state.count)};
  backend_.project(normed, std::span(projections).first(gates.inject.matrix ? 2 : 1));
  const Rows narrow = projections[0].out;
  injected_ = projections[1].out;
  backend_.sigmoid_gate(narrow, narrow);
  const Rows out = mean_.rows(state.count, hidden_);
  backend_.stream_ops().gated_sum(normed, wide_.project(gates.up, narrow), out);
  return out;
}

void Streams::write(Rows branch, Rows state) {
  backend_.stream_ops().add_shares(branch, injected_, state);
}

Rows Streams::mean(Rows state) {
  const Rows out = mean_.rows(state.count, hidden_);
  for (int stream = 0; stream < count_; ++stream) {
    pick(stream == 0 ? Combine::kCopy : Combine::kAdd, state, stream, out, 0);
  }
  backend_.scale(out, 1 / static_cast<float>(count_), out, false);
  return out;
}

void Streams::pick(Combine how, Rows state, int stream, Rows out, int column) {
  picked_.resize(state.count);
  for (int row = 0; row < state.count; ++row) picked_[row] = row * count_ + stream;
  backend_.combine(how, in_pieces(state, hidden_), picked_, out, column);
}

}  // namespace kapitsa
