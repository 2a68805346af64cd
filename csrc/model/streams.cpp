#include "model/streams.h"

#include <algorithm>
#include <array>

#include "model/tensor_source.h"

namespace kapitsa {

StreamGates load_stream_gates(TensorSource& source, const std::string& prefix, const Spec& spec,
                              bool writes) {
  const int width = spec.streams * spec.hidden;
  return {.gain = source.vector(prefix + "norm", width),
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
      mean_(backend),
      ones_(backend) {
  if (count_ > 0) std::fill_n(ones_.items<float>(1, hidden_), hidden_, 1.0F);
}

Rows Streams::repeat(Rows rows, Scratch& memory) {
  const Rows out = memory.rows(rows.count, count_ * hidden_);
  picked_.resize(static_cast<size_t>(rows.count) * count_);
  for (int at = 0; at < count_of(picked_); ++at) picked_[at] = at / count_;
  backend_.combine(Combine::kCopy, rows, picked_, in_pieces(out, hidden_), 0);
  return out;
}

void Streams::norm(Rows state, const float* gain, Rows out) {
  backend_.rms_norm(in_pieces(state, hidden_), ones_.items<float>(1, hidden_), epsilon_,
                    in_pieces(out, hidden_));
  picked_.assign(state.count, 0);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): it is only read
  backend_.combine(Combine::kMultiply, {const_cast<float*>(gain), 1, out.width}, picked_, out, 0);
}

Rows Streams::read(const StreamGates& gates, Rows state) {
  const Rows normed = normed_.rows(state.count, state.width);
  norm(state, gates.gain, normed);
  const std::array projections = {narrow_.holding(gates.down, state.count),
                                  shares_.holding(gates.inject, state.count)};
  backend_.project(normed, std::span(projections).first(gates.inject.matrix ? 2 : 1));
  const Rows narrow = projections[0].out;
  injected_ = projections[1].out;
  backend_.scale(narrow, 1 / static_cast<float>(count_), narrow, false);
  backend_.sigmoid_gate(narrow, narrow);
  backend_.sigmoid_gate(normed, wide_.project(gates.up, narrow));
  return mean(normed);
}

void Streams::write(Rows branch, Rows state) {
  backend_.scale(injected_, 1 / static_cast<float>(count_), injected_, false);
  backend_.scale(branch, 2, branch, false);
  backend_.add_gated(in_pieces(repeat(branch, wide_), hidden_), in_pieces(injected_, 1),
                     in_pieces(state, hidden_));
}

Rows Streams::mean(Rows state) {
  const Rows out = mean_.rows(state.count, hidden_);
  picked_.resize(state.count);
  for (int stream = 0; stream < count_; ++stream) {
    for (int row = 0; row < state.count; ++row) picked_[row] = row * count_ + stream;
    backend_.combine(stream == 0 ? Combine::kCopy : Combine::kAdd, in_pieces(state, hidden_),
                     picked_, out, 0);
  }
  backend_.scale(out, 1 / static_cast<float>(count_), out, false);
  return out;
}

}  // namespace kapitsa
