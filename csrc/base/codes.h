// One group of 32 codes, between a byte for each (unsigned) and the canonical layout.
//
//   8 bits   a signed byte each: the code less 128
//   4 bits   16 bytes; byte j has column j in its low four bits and column j + 16 in its high four
//   6 bits   those 16 bytes for the low bits, and 8 more for the top two
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"

namespace kapitsa {

struct BitField {
  int byte;
  int shift;
};

constexpr BitField low_bits_of(int column) { return {column % 16, column / 16 * 4}; }

// Arranged so that four neighbouring columns come out of one word with one shift.
constexpr BitField top_bits_of(int column) {
  return {16 + column % 16 / 8 * 4 + column % 4, column % 8 / 4 * 4 + column / 16 * 2};
}

// `byte_at(index)` gives a byte of the group.
template <typename ByteAt>
int code_at(int bits, int column, ByteAt byte_at) {
  if (bits == 8) return byte_at(column) ^ 0x80;
  const BitField low = low_bits_of(column);
  const BitField top = top_bits_of(column);
  return (byte_at(low.byte) >> low.shift & 15) |
         (bits == 6 ? (byte_at(top.byte) >> top.shift & 3) << 4 : 0);
}

inline void pack_codes(int bits, const uint8_t* codes, std::byte* out) {
  if (bits == 8) {
    for (int column = 0; column < kGroup; ++column)
      out[column] = static_cast<std::byte>(codes[column] ^ 0x80);
    return;
  }
  for (int j = 0; j < 16; ++j)
    out[j] = static_cast<std::byte>((codes[j] & 15) | codes[j + 16] << 4);
  if (bits == 4) return;
  for (int j = 16; j < 24; ++j) out[j] = {};
  for (int column = 0; column < kGroup; ++column) {
    const BitField top = top_bits_of(column);
    out[top.byte] |= static_cast<std::byte>(codes[column] >> 4 << top.shift);
  }
}

}  // namespace kapitsa
