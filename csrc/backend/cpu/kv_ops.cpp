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

// Runs end at multiples of kLanes slots, so that threads seldom write to the same cache line.
void KvOps::store(const KvLayer& cache, const AttentionInputs& in) {
  runs_.clear();
  for (int head = 0; head < cache.shape.heads; ++head) {
    int input = 0;
    for (const Segment& segment : cache.segments) {
      const int end = segment.first + segment.count;
      for (int row = segment.first; row < end;) {
        const int count = std::min(end - row, kLanes - (segment.history + row) % kLanes);
        runs_.push_back({&segment, head, row, count, input});
        row += count;
        input += count;
      }
    }
  }
  scratch_.reserve(size_t{3} * padded_size(cache.shape));
  pool_.run(count_of(runs_),
            [&](int index, int thread) { store(cache, in, runs_[index], scratch_[thread]); });
}

void KvOps::store(const KvLayer& cache, const AttentionInputs& in, const RowRun& run,
                  float* scratch) const {
  const int size = cache.shape.head_size;
  const int padded = padded_size(cache.shape);
  const KvHead stored = head_of(cache.shape, run.segment->blocks, cache.layer, run.head);
  const auto own = [&](Rows rows, int input) { return row_of(rows, input) + run.head * size; };
  float* key = scratch;
  for (int at = 0; at < run.count; ++at) {
    const int input = run.input + at;
    const int slot = run.segment->history + run.first + at;
    const int ahead = std::min(input + 3, in.keys.count - 1);
    prefetch_head(own(in.keys, ahead), size);
    prefetch_head(own(in.values, ahead), size);
    kernels_.rotate_head(own(in.keys, input), size, in.key_rotary, input, key);
    if (cache.shape.type == KvType::kF16) {
      kernels_.store_kv(stored, slot, key, own(in.values, input));
      continue;
    }
    std::copy_n(own(in.values, input), size, key + padded);
    kernels_.store_kv_q8(stored, slot, key, key + padded,
                         reinterpret_cast<int8_t*>(key + 2 * padded));
  }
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
