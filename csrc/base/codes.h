// One group of 32 codes, between a byte for each (unsigned) and the canonical layout.
//
//   8 bits   a signed byte each: the code less 128
//   4 bits   16 bytes; byte j has column j in its low four bits and column j + 16 in its high four
//   6 bits   those 16 bytes for the low bits, and 8 more for the top two
//   2 bits   8 bytes, laid out as those top two
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/dtype.h"

namespace kapitsa {

struct BitField {
  int byte;
  int shift;
};

constexpr BitField low_bits_of(int column) { return {column % 16, column / 16 * 4}; }

// Arranged so that four neighbouring columns come out of one word with one shift.
constexpr BitField two_bits_of(int column) {
  return {column % 16 / 8 * 4 + column % 4, column % 8 / 4 * 4 + column / 16 * 2};
}

// `byte_at(index)` gives a byte of the group.
template <typename ByteAt>
int code_at(int bits, int column, ByteAt byte_at) {
  if (bits == 8) return byte_at(column) ^ 0x80;
  const BitField low = low_bits_of(column);
  const BitField two = two_bits_of(column);
  if (bits == 2) return byte_at(two.byte) >> two.shift & 3;
  return (byte_at(low.byte) >> low.shift & 15) |
         (bits == 6 ? (byte_at(16 + two.byte) >> two.shift & 3) << 4 : 0);
}

// Two bits of each code, from bit `lowest` on.
inline void pack_two_bits(const uint8_t* codes, int lowest, std::byte* out) {
  std::array<uint32_t, 2> words = {};
  for (int column = 0; column < kGroup; column += 4) {
    uint32_t four = 0;
    std::memcpy(&four, codes + column, sizeof four);
    const BitField two = two_bits_of(column);
    words[two.byte / 4] |= (four >> lowest & 0x03030303U) << two.shift;
  }
  std::memcpy(out, words.data(), sizeof words);
}

inline void pack_codes(int bits, const uint8_t* codes, std::byte* out) {
  if (bits == 2) return pack_two_bits(codes, 0, out);
  if (bits == 8) {
    for (int column = 0; column < kGroup; ++column)
      out[column] = static_cast<std::byte>(codes[column] ^ 0x80);
    return;
  }
  for (int j = 0; j < 16; ++j)
    out[j] = static_cast<std::byte>((codes[j] & 15) | codes[j + 16] << 4);
  if (bits == 6) pack_two_bits(codes, 4, out + 16);
}

}  // namespace kapitsa
