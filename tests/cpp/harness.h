// A test is a function that throws when it fails.
#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "base/check.h"
#include "base/dtype.h"
#include "base/random.h"
#include "kflash/tree.h"

#define TEST(name)                                                  \
  void name();                                                      \
  [[maybe_unused]] const bool name##_added = add_test(#name, name); \
  void name()

// The further arguments describe the case, and are only evaluated on failure.
#define CHECK(condition, ...)                                               \
  do {                                                                      \
    if (condition) break;                                                   \
    fail(__FILE__, ":", __LINE__, ": not ", #condition, ": ", __VA_ARGS__); \
  } while (false)

#define CHECK_NEAR(actual, expected, tolerance, ...)                                               \
  CHECK(std::abs((actual) - (expected)) <= (tolerance), (actual), " against ", (expected), " +- ", \
        (tolerance), ", ", __VA_ARGS__)

namespace kapitsa::testing {

bool add_test(const char* name, void (*body)()) noexcept;

// Runs `body` for each instruction set of this machine, and names the one that fails.
void for_each_isa(const std::function<void(std::string_view isa)>& body);

// The same numbers with every standard library.
class Random {
 public:
  explicit Random(uint64_t seed) : key_(mix(0, seed)) {}

  int below(int limit) { return static_cast<int>(mix(key_, drawn_++) % limit); }
  float between(float low, float high);
  std::vector<float> floats(int count, float limit = 1);

  // Some trees come out bushy and some deep.
  KfTree tree(int rows, int vocabulary);

 private:
  uint64_t key_;
  uint64_t drawn_ = 0;
};

// The rows from the anchor down to `row`.
KfPath path_to(const KfTree& tree, int row);

}  // namespace kapitsa::testing
