#pragma once

#include <algorithm>
#include <span>

#include "backend/backend.h"

namespace kapitsa {

// The attention layers of a model that have one size of keys and one window. They share KV blocks.
struct KvGroup {
  KvShape shape = {};
  int window = 0;  // as in Visibility
};

// What a sequence of this many tokens takes. A window can lie across one block more than it fills.
inline int64_t kv_bytes(const Backend& backend, std::span<const KvGroup> groups, int64_t tokens) {
  int64_t bytes = 0;
  for (const auto& [shape, window] : groups) {
    const int64_t most = window > 0 ? round_up(window, kBlockTokens) + kBlockTokens : tokens;
    bytes +=
        std::min(tokens, most) * static_cast<int64_t>(backend.kv_block_bytes(shape)) / kBlockTokens;
  }
  return bytes;
}

}  // namespace kapitsa
