#include "cache/recurrent_state.h"

#include <utility>

namespace kapitsa {

RecurrentState::RecurrentState(Backend& backend, DeltaShape shape) {
  if (shape.layers == 0) return;
  const RecurrentBytes bytes = backend.recurrent_bytes(shape);
  size_ = bytes.state;
  state_ = backend.allocate(bytes.state);
  stash_ = backend.allocate(bytes.stash);
}

Recurrent RecurrentState::begin_pass() {
  replaying_ = std::exchange(pending_, {});
  return {state_.get(), stash_.get(), std::span(replaying_.row).first(replaying_.length)};
}

}  // namespace kapitsa
