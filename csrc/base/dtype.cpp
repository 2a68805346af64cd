#include "base/dtype.h"

#include <array>

#include "base/check.h"

namespace kapitsa {
namespace {

constexpr std::array<std::string_view, kDTypeCount> kNames = {"bytes", "f32", "f16",
                                                              "bf16",  "q8",  "q4"};

}  // namespace

std::string_view dtype_name(DType type) { return kNames.at(static_cast<int>(type)); }

DType dtype_from_name(std::string_view name) {
  for (int index = 0; index < kDTypeCount; ++index) {
    if (kNames[index] == name) return static_cast<DType>(index);
  }
  fail("unknown weight type '", name, "'");
}

}  // namespace kapitsa
