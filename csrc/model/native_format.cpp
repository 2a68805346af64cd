#include "model/native_format.h"

#include "base/checksum.h"

namespace kapitsa {

uint64_t checksum_rows(MatrixShape shape, int first, int count, const std::byte* values,
                       const std::byte* scales) {
  const auto value_bytes = static_cast<size_t>(shape.value_bytes_per_row());
  const auto scale_bytes = static_cast<size_t>(shape.scale_bytes_per_row());
  uint64_t sum = 0;
  for (int row = first; row < first + count; ++row, values += value_bytes, scales += scale_bytes) {
    sum += checksum({scales, scale_bytes}, checksum({values, value_bytes}, row));
  }
  return sum;
}

}  // namespace kapitsa
