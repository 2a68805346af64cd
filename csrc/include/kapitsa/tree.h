// The tree descriptor and the accept walk. Plain data and no library calls, so that GPU kernels
// can include this header too.
#pragma once

// These two are for our own shaders, and are no part of the interface.
#ifdef __METAL_VERSION__
#define KF_CONSTANT constant constexpr
#define KF_DEVICE device
#else
#include <cstdint>
#define KF_CONSTANT inline constexpr
#define KF_DEVICE
#endif

namespace kapitsa {

using Token = int32_t;

KF_CONSTANT Token kNoToken = -1;
KF_CONSTANT int32_t kMaxTreeRows = 64;

// One row per node, parents before children. Row 0 is the anchor: the newest token, which the
// target has not processed yet. After a history of P tokens a row stands at position P + depth.
struct KfTree {
  int32_t rows;
  Token token[kMaxTreeRows];
  int32_t parent[kMaxTreeRows];  // -1 for row 0
  int32_t depth[kMaxTreeRows];
  uint64_t mask[kMaxTreeRows];  // a bit for the row itself and one for each ancestor
};

// Rows from the anchor down, and the target's choice after the last of them.
struct KfPath {
  int32_t length;
  int32_t row[kMaxTreeRows];
  Token next;
};

// The first child of `row` that holds `token`, or -1.
inline int32_t kf_child(const KF_DEVICE KfTree& tree, int32_t row, Token token) {
  for (int32_t child = row + 1; child < tree.rows; ++child) {
    if (tree.parent[child] == row && tree.token[child] == token) return child;
  }
  return -1;
}

// Follows the target's choices from row 0 for as long as a child holds them. `choose(row)` gives
// the target's token after that row. It is called once for each row of the path, in order, so it
// may sample lazily, and may end the path early by returning kNoToken.
template <typename Choose>
KfPath kf_accept(const KF_DEVICE KfTree& tree, Choose choose) {
  KfPath path = {};
  for (int32_t row = 0; row >= 0; row = kf_child(tree, row, path.next)) {
    path.row[path.length++] = row;
    path.next = choose(row);
  }
  return path;
}

}  // namespace kapitsa
