// Fuzzes the tree's validation. It must accept exactly the trees, and whatever it accepts must have
// the right depths and masks, give a right path, and compact to that path.
#include "kflash/tree.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "base/check.h"
#include "base/numbers.h"

namespace kapitsa {
namespace {

// Most numbers take one byte, so that small mutations often keep a tree valid.
class Numbers {
 public:
  explicit Numbers(std::span<const uint8_t> bytes) : rest_(bytes) {}

  int next() {
    const uint8_t first = byte();
    if (first < 0xF0) return first < 0xE0 ? first % 72 : 0xDF - first;
    uint32_t wide = 0;
    for (int count = 0; count < 4; ++count) wide = wide << 8 | byte();
    return static_cast<int>(wide);
  }

  std::vector<int> list(int count) {
    std::vector<int> values(count);
    std::ranges::generate(values, [&] { return next(); });
    return values;
  }

  uint8_t byte() {
    if (rest_.empty()) return 0;
    const uint8_t first = rest_[0];
    rest_ = rest_.subspan(1);
    return first;
  }

 private:
  std::span<const uint8_t> rest_;
};

bool is_tree(const std::vector<Token>& tokens, const std::vector<int>& parents) {
  if (tokens.empty() || tokens.size() > 64 || tokens.size() != parents.size()) return false;
  for (int row = 1; row < count_of(parents); ++row) {
    if (parents[row] < 0 || parents[row] >= row) return false;
  }
  return parents[0] == -1 && std::ranges::min(tokens) >= 0;
}

void check_rows(const KfTree& tree, const std::vector<int>& parents) {
  for (int row = 0; row < count_of(parents); ++row) {
    uint64_t mask = 0;
    int depth = -1;
    for (int above = row; above >= 0; above = parents[above], ++depth) mask |= uint64_t{1} << above;
    require(tree.mask[row] == mask && tree.depth[row] == depth, "row ", row, " is misdescribed");
  }
}

void check_path(const KfTree& tree, const std::vector<Token>& choices) {
  const KfPath path = kf_accept(tree, [&](int row) { return choices[row]; });
  require(path.length >= 1 && path.row[0] == 0, "the path does not start at the anchor");
  for (int depth = 1; depth < path.length; ++depth) {
    const int row = path.row[depth];
    require(tree.parent[row] == path.row[depth - 1] && tree.token[row] == choices[tree.parent[row]],
            "the path takes row ", row, ", which was not chosen");
    require(kf_child(tree, tree.parent[row], tree.token[row]) == row, "kf_child misses row ", row);
  }
  const int last = path.row[path.length - 1];
  require(path.next == choices[last], "the next anchor is not the last choice");
  for (int row = 1; row < tree.rows; ++row) {
    require(tree.parent[row] != last || tree.token[row] != path.next, "the path stops early");
  }

  std::vector<int> slots(tree.rows);
  std::iota(slots.begin(), slots.end(), 0);
  const CompactionPlan plan = plan_compaction(path, 0);
  for (const auto& move : std::span(plan.moves).first(plan.count)) {
    slots[move.to] = slots[move.from];
  }
  require(std::equal(path.row, path.row + path.length, slots.begin()), "compaction loses a row");
}

void fuzz(Numbers numbers) {
  const int rows = numbers.byte() % 72;
  const std::vector<int> parents = numbers.list(numbers.byte() == 0xFF ? numbers.byte() : rows);
  const std::vector<Token> tokens = numbers.list(rows);
  std::optional<KfTree> tree;
  try {
    tree = make_tree(tokens, parents);
  } catch (const Error&) {
    tree.reset();
  }
  require(tree.has_value() == is_tree(tokens, parents), "validation gave the wrong verdict");
  if (!tree) return;
  check_rows(*tree, parents);
  check_path(*tree, numbers.list(rows));
}

}  // namespace
}  // namespace kapitsa

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kapitsa::fuzz(kapitsa::Numbers({data, size}));
  return 0;
}
