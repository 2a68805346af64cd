// A native file in memory, taken apart so that the fuzzer can change it entry by entry.
#pragma once

#include <map>
#include <optional>
#include <random>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace kapitsa::fuzz {

using Random = std::minstd_rand;

inline constexpr int64_t kLargestFile = 128 << 10;

struct Entry {
  MatrixShape shape;
  std::string bytes;
};

using Image = std::map<std::string, Entry>;

Entry bytes_entry(std::string bytes);

// Its values are finite and of moderate size, so that a pass gets to its end.
Entry random_tensor(MatrixShape shape, Random& random);

std::optional<Image> parse(std::string_view file);
std::string serialize(const Image& image);

// Makes every checksum right that can be. Otherwise few changes would get past them.
void repair_checksums(std::string& file);

}  // namespace kapitsa::fuzz
