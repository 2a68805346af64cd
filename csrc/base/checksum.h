#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/random.h"

namespace kapitsa {

// A Fletcher sum over 64-bit words. It finds accidental damage at the speed of memory, and is no
// defence against forgery. Stored files depend on its exact value.
inline uint64_t checksum(std::span<const std::byte> bytes, uint64_t key) {
  uint64_t sum = 0;
  uint64_t sum_of_sums = 0;
  size_t at = 0;
  for (; at + sizeof(uint64_t) <= bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    sum += word ^ (word >> 32);  // folded, or an even number of flipped top bits would cancel
    sum_of_sums += sum;
  }
  uint64_t rest = 0;
  if (at < bytes.size()) std::memcpy(&rest, &bytes[at], bytes.size() - at);
  return mix(mix(mix(mix(bytes.size(), key), sum), sum_of_sums), rest);
}

}  // namespace kapitsa
