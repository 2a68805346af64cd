// Where a KV block keeps each head. kernels.h gives the layouts within one.
#pragma once

#include <span>

#include "backend/cpu/kernels.h"
#include "base/numbers.h"

namespace kapitsa::cpu {

inline int padded_size(KvShape shape) {
  return static_cast<int>(round_up(shape.head_size, kLanes));
}

inline size_t head_bytes(KvShape shape) {
  const size_t size = padded_size(shape);
  return 2 * kBlockTokens *
         (shape.type == KvType::kQ8 ? size + sizeof(float) : size * sizeof(uint16_t));
}

inline KvHead head_of(KvShape shape, std::span<std::byte* const> blocks, int layer, int head) {
  return {.blocks = blocks.data(),
          .offset = head_bytes(shape) * (layer * shape.heads + head),
          .size = shape.head_size,
          .padded_size = padded_size(shape)};
}

// Of KvType::kFloatKeys, in which a key takes the room of a key and a value as halves.
inline float* floats_of(const KvHead& head, int slot) {
  return reinterpret_cast<float*>(head.blocks[slot / kBlockTokens] + head.offset) +
         slot % kBlockTokens * head.padded_size;
}

// One head's values lie a whole row apart, which the processor does not foresee.
inline void prefetch_head(const float* values, int size) {
  for (int at = 0; at < size; at += kLanes) __builtin_prefetch(values + at);
}

}  // namespace kapitsa::cpu
