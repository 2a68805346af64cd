#include "cache/recurrent_state.h"

#include <cstring>
#include <utility>

namespace kapitsa {

RecurrentState RecurrentState::fork() const {
  RecurrentState copy(*backend_, bytes_);
  if (state_) {
    copy.state_ = backend_->allocate(bytes_.state);
    std::memcpy(copy.state_.get(), state_.get(), bytes_.state);
  }
  return copy;
}

void RecurrentState::save(ArchiveWriter& archive) const {
  archive.put(state_ != nullptr);
  if (state_) archive.blocks.push_back(bytes());
}

void RecurrentState::load(ArchiveReader& archive) {
  if (!archive.get<bool>()) return;
  state_ = backend_->allocate(bytes_.state);
  archive.read_block({state_.get(), bytes_.state});
}

Recurrent RecurrentState::begin_pass() {
  if (exists() && !state_) state_ = backend_->allocate(bytes_.state);
  if (exists() && !stash_) stash_ = backend_->allocate(bytes_.stash());
  replaying_ = std::exchange(pending_, {});
  return {state_.get(), stash_.get(), std::span(replaying_.row).first(replaying_.length)};
}

}  // namespace kapitsa
