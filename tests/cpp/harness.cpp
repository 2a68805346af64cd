// kapitsa_tests          runs every test
// kapitsa_tests WORD     runs those whose names contain the word
// kapitsa_tests --isas   prints the instruction sets that this machine runs, the default first
#include "harness.h"

#include <iostream>
#include <utility>

#include "backend/cpu/isa.h"

namespace kapitsa::testing {
namespace {

std::vector<std::pair<std::string_view, void (*)()>>& tests() {
  static std::vector<std::pair<std::string_view, void (*)()>> all;
  return all;
}

bool run_tests(std::string_view word) {
  int passed = 0;
  int failed = 0;
  for (const auto& [name, body] : tests()) {
    if (name.find(word) == std::string_view::npos) continue;
    try {
      body();
      std::cout << "ok    " << name << '\n' << std::flush;
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAIL  " << name << "\n      " << error.what() << '\n' << std::flush;
      ++failed;
    }
  }
  std::cout << passed << " passed, " << failed << " failed\n";
  return passed > 0 && failed == 0;
}

}  // namespace

bool add_test(const char* name, void (*body)()) noexcept {
  tests().emplace_back(name, body);
  return true;
}

void for_each_isa(const std::function<void(std::string_view isa)>& body) {
  for (const cpu::Isa& isa : cpu::available_isas()) {
    try {
      body(isa.name);
    } catch (const Error& error) {
      fail(error.what(), " (", isa.name, ")");
    }
  }
}

float Random::between(float low, float high) {
  return low + (high - low) * static_cast<float>(below(1 << 24)) * 0x1p-24F;
}

std::vector<float> Random::floats(int count, float limit) {
  std::vector<float> values(count);
  for (float& value : values) value = between(-limit, limit);
  return values;
}

KfTree Random::tree(int rows, int vocabulary) {
  const int reach = 2 << below(6);
  KfTree tree = {};
  for (int row = 0; row < rows; ++row) {
    const int parent = row == 0 ? -1 : row - 1 - below(std::min(row, reach));
    add_row(tree, below(vocabulary), parent);
  }
  return tree;
}

KfPath path_to(const KfTree& tree, int row) {
  KfPath path = {};
  path.length = tree.depth[row] + 1;
  for (; row >= 0; row = tree.parent[row]) path.row[tree.depth[row]] = row;
  return path;
}

}  // namespace kapitsa::testing

int main(int argc, char** argv) {
  const std::string_view word = argc > 1 ? argv[1] : "";
  if (word != "--isas") return kapitsa::testing::run_tests(word) ? 0 : 1;
  for (const auto& isa : kapitsa::cpu::available_isas()) std::cout << isa.name << '\n';
  return 0;
}
