#include "backend/cpu/kv_ops.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/cpu/kv_layout.h"
#include "base/mix.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

// One head's key and value in a block. Neither is in one piece; see kernels.h.
class Slot {
 public:
  Slot(const KvHead& head, int slot)
      : start_(head.blocks[slot / kBlockTokens] + head.offset),
        place_(slot % kBlockTokens),
        size_(head.padded_size) {}

  uint16_t& key_half(int at) const {
    return items<uint16_t>(0)[(place_ / kLanes * size_ + at) * kLanes + place_ % kLanes];
  }
  uint16_t& value_half(int at) const { return items<uint16_t>(2 * size_)[place_ * size_ + at]; }

  uint8_t& key_code(int at) const {
    return items<uint8_t>(0)[(at / 4 * kBlockTokens + place_) * 4 + at % 4];
  }
  float& key_scale() const { return items<float>(size_)[place_]; }
  float& value_exponent() const { return items<float>(size_)[kBlockTokens + place_]; }
  uint8_t& value_code(int at) const {
    return items<uint8_t>(size_ + 2 * sizeof(float))[(place_ / 4 * size_ + at) * 4 + place_ % 4];
  }

 private:
  // After so many bytes for each position.
  template <typename T>
  T* items(size_t before) const {
    return reinterpret_cast<T*>(start_ + before * kBlockTokens);
  }

  std::byte* start_;
  int place_;
  int size_;
};

// One slot, or four that start at a multiple of four, which lie together in every layout.
template <int Count>
void copy_run(KvType type, const KvHead& source, int from_slot, const KvHead& head, int to_slot) {
  const Slot from(source, from_slot);
  const Slot to(head, to_slot);
  const int size = head.padded_size;
  if (type == KvType::kFloatKeys) {
    std::copy_n(floats_of(source, from_slot), Count * size, floats_of(head, to_slot));
  } else if (type == KvType::kF16) {
    for (int at = 0; at < size; ++at) std::memcpy(&to.key_half(at), &from.key_half(at), 2 * Count);
    std::copy_n(&from.value_half(0), Count * size, &to.value_half(0));
  } else {
    for (int at = 0; at < size; at += 4)
      std::memcpy(&to.key_code(at), &from.key_code(at), 4 * Count);
    if (Count == 4) std::copy_n(&from.value_code(0), 4 * size, &to.value_code(0));
    for (int at = 0; Count == 1 && at < size; ++at) to.value_code(at) = from.value_code(at);
    std::copy_n(&from.key_scale(), Count, &to.key_scale());
    std::copy_n(&from.value_exponent(), Count, &to.value_exponent());
  }
}

}  // namespace

size_t KvOps::block_bytes(KvShape shape) { return head_bytes(shape) * shape.layers * shape.heads; }

// Left to the first pass, every thread would fault on the same huge page, and each would clear one.
Buffer KvOps::allocate_block(KvShape shape) {
  const size_t bytes = block_bytes(shape);
  Buffer block = allocate_pages(bytes);
  pool_.run(static_cast<int>(bytes / kHugePage),
            [&](int page, int /*thread*/) { block.get()[page * kHugePage] = {}; });
  return block;
}

void KvOps::read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out) {
  const auto marked = [](uint8_t code, float scale) {
    return static_cast<uint16_t>(code ^ mix(std::bit_cast<uint32_t>(scale)));
  };
  const bool halves = shape.type == KvType::kF16;
  const int size = shape.head_size;
  for (int index = 0; index < shape.layers * shape.heads; ++index, out += 2 * size) {
    const KvHead head = head_of(shape, blocks, 0, index);
    if (shape.type == KvType::kFloatKeys) {
      std::memcpy(out, floats_of(head, slot), size * sizeof(float));
      continue;
    }
    const Slot from(head, slot);
    for (int at = 0; at < size; ++at) {
      out[at] = halves ? from.key_half(at) : marked(from.key_code(at), from.key_scale());
      out[size + at] =
          halves ? from.value_half(at) : marked(from.value_code(at), from.value_exponent());
    }
  }
}

void KvOps::copy_slots(KvType type, const KvHead& from, std::span<const int> slots,
                       const KvHead& to, int first) {
  for (int at = 0; at < count_of(slots);) {
    const bool together = (first + at) % 4 == 0 && slots[at] % 4 == 0 && at + 3 < count_of(slots) &&
                          slots[at + 3] == slots[at] + 3;
    (together ? copy_run<4> : copy_run<1>)(type, from, slots[at], to, first + at);
    at += together ? 4 : 1;
  }
}

void KvOps::store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) {
  const int size = cache.shape.head_size;
  const int padded = padded_size(cache.shape);
  scratch_.reserve(size_t{3} * padded);
  pool_.run(cache.shape.heads, [&](int head, int thread) {
    float* key = scratch_[thread];
    int input = 0;
    for (const Segment& segment : cache.segments) {
      const KvHead stored = head_of(cache.shape, segment.blocks, cache.layer, head);
      for (int row = segment.first; row < segment.first + segment.count; ++row, ++input) {
        const int ahead = std::min(input + 3, keys.count - 1);
        prefetch_head(row_of(keys, ahead) + head * size, size);
        prefetch_head(row_of(values, ahead) + head * size, size);
        kernels_.rotate_head(row_of(keys, input) + head * size, size, rotary, input, key);
        const float* value = row_of(values, input) + head * size;
        if (cache.shape.type == KvType::kF16) {
          kernels_.store_kv(stored, segment.history + row, key, value);
          continue;
        }
        std::copy_n(value, size, key + padded);
        kernels_.store_kv_q8(stored, segment.history + row, key, key + padded,
                             reinterpret_cast<int8_t*>(key + 2 * padded));
      }
    }
  });
}

void KvOps::compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan) {
  if (plan.count == 0) return;
  pool_.run(shape.layers, [&](int layer, int /*thread*/) {
    for (int head = 0; head < shape.heads; ++head) {
      const KvHead stored = head_of(shape, blocks, layer, head);
      for (int move = 0; move < plan.count; ++move) {
        copy_run<1>(shape.type, stored, plan.moves[move].from, stored, plan.moves[move].to);
      }
    }
  });
}

}  // namespace kapitsa::cpu
