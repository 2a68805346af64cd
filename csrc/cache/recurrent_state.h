#pragma once

#include <span>

#include "backend/backend.h"
#include "cache/archive.h"

namespace kapitsa {

// One sequence's state in all of its recurrent layers, as bytes that only those layers can read.
//
// That state cannot be wound back, and is too large to keep for each row of a tree. So a tree's
// pass leaves it alone and stashes each row's small inputs. The accepted path is then pending, and
// the sequence's next pass replays exactly those rows before its own.
class RecurrentState {
 public:
  RecurrentState(Backend& backend, RecurrentBytes bytes) : backend_(&backend), bytes_(bytes) {}

  bool exists() const { return bytes_.state > 0; }

  // A copy of a state that has nothing pending or unfinished.
  RecurrentState fork() const;
  void save(ArchiveWriter& archive) const;
  void load(ArchiveReader& archive);

  // For a pass that is about to run, and that takes over the pending path.
  Recurrent begin_pass();

  void commit(const KfPath& path) { pending_ = path; }
  bool pending() const { return pending_.length > 0; }

  // In the backend's layout, and without the pending path.
  std::span<const std::byte> bytes() const { return {state_.get(), state_ ? bytes_.state : 0}; }

 private:
  Backend* backend_;
  RecurrentBytes bytes_;
  Buffer state_;  // these two are allocated by the first pass
  Buffer stash_;
  KfPath pending_ = {};
  KfPath replaying_ = {};
};

}  // namespace kapitsa
