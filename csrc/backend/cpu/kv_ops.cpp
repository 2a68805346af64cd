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

void move_slot(const KvHead& head, KvType type, CompactionPlan::Move move) {
  const Slot from(head, move.from);
  const Slot to(head, move.to);
  const int size = head.padded_size;
  if (type == KvType::kF16) {
    for (int at = 0; at < size; ++at) to.key_half(at) = from.key_half(at);
    std::copy_n(&from.value_half(0), size, &to.value_half(0));
    return;
  }
  for (int at = 0; at < size; at += 4) std::memcpy(&to.key_code(at), &from.key_code(at), 4);
  for (int at = 0; at < size; ++at) to.value_code(at) = from.value_code(at);
  to.key_scale() = from.key_scale();
  to.value_exponent() = from.value_exponent();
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
    const Slot from(head_of(shape, blocks, 0, index), slot);
    for (int at = 0; at < size; ++at) {
      out[at] = halves ? from.key_half(at) : marked(from.key_code(at), from.key_scale());
      out[size + at] =
          halves ? from.value_half(at) : marked(from.value_code(at), from.value_exponent());
    }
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
      for (int move = 0; move < plan.count; ++move) move_slot(stored, shape.type, plan.moves[move]);
    }
  });
}

}  // namespace kapitsa::cpu
