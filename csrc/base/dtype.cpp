#include "base/dtype.h"

#include <array>

#include "base/check.h"

namespace kapitsa {

std::string dtype_name(DType type) {
  constexpr std::array kNames = {"bytes", "f32", "f16", "bf16", "q8",
                                 "q4",    "q6",  "k4",  "k6",   "k6h"};
  if (type < DType::kFirstAffine) return kNames.at(static_cast<int>(type));
  const Format format = format_of(type);
  std::ostringstream name;
  name << 'a' << format.bits << 'g' << format.span
       << kNames.at(static_cast<int>(format.float_type));
  return name.str();
}

DType dtype_from_name(std::string_view name) {
  for (int index = 0; index < kDTypeCount; ++index) {
    if (dtype_name(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  fail("unknown weight type '", name, "'");
}

}  // namespace kapitsa
