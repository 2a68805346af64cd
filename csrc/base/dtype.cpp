#include "base/dtype.h"

#include "base/check.h"

namespace kapitsa {

std::string dtype_name(DType type) {
  const Format format = format_of(type);
  if (format.name != nullptr) return format.name;
  std::ostringstream name;
  name << 'a' << format.bits << 'g' << format.span << format_of(format.float_type).name;
  return name.str();
}

DType dtype_from_name(std::string_view name) {
  for (int index = 0; index < kDTypeCount; ++index) {
    if (dtype_name(static_cast<DType>(index)) == name) return static_cast<DType>(index);
  }
  fail("unknown weight type '", name, "'");
}

}  // namespace kapitsa
