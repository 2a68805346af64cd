#include "backend/metal/kv_ops.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/half.h"

namespace kapitsa::metal {
namespace {

using shader::kMostPieces;
using shader::kSplitPositions;

static_assert(shader::kBlockSlots == kBlockTokens);
static_assert(kMaxTreeRows <= (shader::kCopyingSplits - 1) * kSplitPositions);

constexpr int kLargestHead = shader::kSimdgroups * shader::kSliceValues;
// With fewer simdgroups than this, a large GPU has cores that wait.
constexpr int kBusySimdgroups = 256;
// Attention stores a segment's keys itself, to save a barrier, if it is this short and is not cut.
constexpr int kMostRowsStored = shader::kTile;

int padded_size(KvShape shape) {
  return static_cast<int>(round_up(shape.head_size, shader::kLanes));
}

// A whole number of the 16 bytes that compaction moves at once. metal/kv.h has the layout.
size_t slot_halves(KvShape shape) {
  const int size = padded_size(shape);
  return shape.type == KvType::kQ8 ? round_up(size + 2 * size / shader::kLanes, 8) : 2 * size;
}

// In the first layer and head.
uint16_t* slot_of(KvShape shape, std::span<std::byte* const> blocks, int slot) {
  return reinterpret_cast<uint16_t*>(blocks[slot / kBlockTokens]) +
         slot % kBlockTokens * slot_halves(shape);
}

int slices_of(int head_size) {
  return static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(head_size, shader::kSliceValues)));
}

// Of a segment's row: one for each head and split, or fewer under a window.
int64_t partials_per_row(const Segment& segment, int heads) {
  return heads * ceil_div(segment.history + segment.first + segment.count, kSplitPositions);
}

}  // namespace

const char* KvOps::kernel_for(int head_size, bool in_bytes) {
  constexpr std::array kOfHalves = {"attend_64", "attend_128", "attend_256", "attend_512"};
  constexpr std::array kOfBytes = {"attend_q8_64", "attend_q8_128", "attend_q8_256",
                                   "attend_q8_512"};
  const int width =
      std::bit_width(static_cast<unsigned>(std::min(head_size, kLargestHead) - 1) / 64);
  return (in_bytes ? kOfBytes : kOfHalves)[width];
}

size_t KvOps::block_bytes(KvShape shape) {
  require_fit(shape.head_size <= kLargestHead, "Metal runs attention heads of up to ", kLargestHead,
              " values, not ", shape.head_size, "; use device 'cpu'");
  return sizeof(uint16_t) * slot_halves(shape) * kBlockTokens * shape.layers * shape.heads;
}

void KvOps::read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out) {
  for (int index = 0; index < shape.layers * shape.heads; ++index) {
    const uint16_t* key = slot_of(shape, blocks, slot) + index * slot_halves(shape) * kBlockTokens;
    const auto half_at = [&](int at) {
      if (shape.type != KvType::kQ8) return key[at];
      const float scale = half_to_float(key[padded_size(shape) + at / shader::kLanes]);
      return float_to_half(scale * static_cast<float>(reinterpret_cast<const int8_t*>(key)[at]));
    };
    for (const int first : {0, padded_size(shape)}) {
      for (int at = 0; at < shape.head_size; ++at) *out++ = half_at(first + at);
    }
  }
}

Pointer<const shader::KvBlock> KvOps::table_of(std::span<std::byte* const> blocks) {
  const auto current = [&](const Table& table) { return table.waits == stream_.waits(); };
  const auto found = std::ranges::find_if(tables_, [&](const Table& table) {
    return !current(table) || std::ranges::equal(table.blocks, blocks);
  });
  Table& table = found != tables_.end() ? *found : tables_.emplace_back();
  if (current(table) && std::ranges::equal(table.blocks, blocks)) {
    for (Allocation* allocation : table.allocations) stream_.name(*allocation);
  } else {
    table.blocks.clear();  // in case a lookup throws
    table.allocations.clear();
    const auto addresses = stream_.staging<shader::KvBlock>(blocks.size());
    for (int block = 0; block < count_of(blocks); ++block) {
      addresses[block] = {};
      if (blocks[block] == nullptr) continue;
      Allocation& allocation = stream_.holder_of(blocks[block], 1);
      stream_.name(allocation);
      stream_.hold(allocation);
      table.allocations.push_back(&allocation);
      addresses[block].halves = {allocation.address + (blocks[block] - allocation.host)};
    }
    table.blocks.assign(blocks.begin(), blocks.end());
    table.addresses = addresses;
    table.waits = stream_.waits();
  }
  return stream_.pointer<const shader::KvBlock>(table.addresses.data(), table.addresses.size());
}

shader::Piece KvOps::whole_piece(const KvLayer& cache, int index, int input_row) {
  const Segment& segment = cache.segments[index];
  const int slots = segment.history + segment.first + segment.count;
  const int earliest = first_visible(segment.history, cache.visibility.window);
  const int first_split = earliest / kSplitPositions;
  return {.blocks = table_of(segment.blocks.first(ceil_div(slots, kBlockTokens))),
          .tree = {},
          .chosen = {},
          .history = segment.history,
          .slots = slots,
          .first = segment.first,
          .count = segment.count,
          .input_row = input_row,
          .first_visible = earliest,
          .first_split = first_split,
          .splits = static_cast<int>(ceil_div(slots, kSplitPositions)) - first_split,
          .first_partial = 0};
}

shader::Piece KvOps::piece_with_tree(const KvLayer& cache, int index, int input_row) {
  shader::Piece piece = whole_piece(cache, index, input_row);
  const KfTree* tree = cache.segments[index].tree;
  if (tree != nullptr) piece.tree = stream_.upload(std::span(tree, 1));
  return piece;
}

shader::AttentionArguments KvOps::begin(const KvLayer& cache, const AttentionInputs& in) {
  stream_.begin();
  shader::AttentionArguments args = {};
  const auto rotation_of = [&](const Rotary& rotary) {
    return shader::Rotation{.gain = stream_.pointer(rotary.gain, cache.shape.head_size),
                            .turns = stream_.input(rotary.turns),
                            .epsilon = rotary.epsilon};
  };
  args.key_rotation = rotation_of(in.key_rotary);
  args.keys = stream_.input(in.keys);
  args.values = stream_.input(in.values);
  args.rotation = rotation_of(in.query_rotary);
  args.queries = stream_.input(in.queries);
  args.gate = stream_.input(in.gate);
  args.layer = cache.layer;
  args.kv_heads = cache.shape.heads;
  args.size = cache.shape.head_size;
  args.heads = in.queries.width / args.size;
  args.padded_size = padded_size(cache.shape);
  args.slot_halves = static_cast<int>(slot_halves(cache.shape));
  args.in_bytes = cache.shape.type == KvType::kQ8 ? 1 : 0;
  args.window = cache.visibility.window;
  args.bidirectional = cache.visibility.bidirectional ? 1 : 0;
  args.score_scale = cache.scale();
  return args;
}

void KvOps::store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) {
  shader::AttentionArguments args =
      begin(cache, {.keys = keys, .values = values, .key_rotary = rotary});
  const int segments = count_of(cache.segments);
  for (int index = 0, input_row = 0, most_rows = 0; index < segments; ++index) {
    const int place = index % kMostPieces;
    args.pieces[place] = whole_piece(cache, index, input_row);
    input_row += args.pieces[place].count;
    most_rows = std::max(place > 0 ? most_rows : 0, args.pieces[place].count);
    if (place + 1 == kMostPieces || index + 1 == segments) {
      stream_.dispatch("store_kv", args,
                       {groups_for_simdgroups(args.kv_heads), most_rows, place + 1});
    }
  }
}

// Segments share a dispatch. One that needs too much scratch memory or time is cut into pieces.
void KvOps::attend(const KvLayer& cache, AttentionInputs in, Rows out) {
  const int heads = in.queries.width / cache.shape.head_size;
  const Limits& limits = stream_.limits();
  const int64_t partial_floats = cache.shape.head_size + shader::kPartialExtras;
  const int64_t work_per_partial = int64_t{2} * kSplitPositions * padded_size(cache.shape);
  int64_t capacity = std::min<int64_t>(limits.scratch_bytes / sizeof(float) / partial_floats,
                                       limits.work / work_per_partial);
  int64_t needed = 0;
  for (const Segment& segment : cache.segments) {
    capacity = std::max(capacity, partials_per_row(segment, heads));
    needed += segment.count * partials_per_row(segment, heads) * shader::kSplitSteps;
  }
  capacity = std::min(capacity, needed);  // the rest of the scratch memory is for copies

  const auto stored_by_attention = [&](const Segment& segment) {
    return segment.count <= kMostRowsStored &&
           segment.count * partials_per_row(segment, heads) <= capacity;
  };
  if (in.keys.count > 0 && !std::ranges::all_of(cache.segments, stored_by_attention)) {
    store(cache, std::exchange(in.keys, {}), std::exchange(in.values, {}), in.key_rotary);
  }
  shader::AttentionArguments args = begin(cache, in);
  args.out = stream_.view(out);
  args.sinks = stream_.pointer(cache.sinks, args.heads);
  args.partials = stream_.scratch<float>(capacity * partial_floats);

  Batch batch = {.capacity = capacity};
  for (int index = 0, input_row = 0; index < count_of(cache.segments); ++index) {
    shader::Piece rest = piece_with_tree(cache, index, input_row);
    input_row += rest.count;
    const int64_t per_row = int64_t{args.heads} * rest.splits;
    while (rest.count > 0) {
      const auto rows = static_cast<int>(std::min<int64_t>(rest.count, capacity / per_row));
      if (batch.pieces == kMostPieces || batch.partials + rows * per_row > capacity) {
        dispatch_attention(args, batch);
      }
      shader::Piece& piece = args.pieces[batch.pieces++] = rest;
      piece.count = rows;
      piece.first_partial = static_cast<int>(batch.partials);
      batch.most_rows = std::max(batch.most_rows, rows);
      batch.most_splits = std::max(batch.most_splits, piece.splits);
      batch.partials += rows * per_row;
      batch.work = batch.partials * work_per_partial;
      rest.first += rows;
      rest.input_row += rows;
      rest.count -= rows;
    }
  }
  dispatch_attention(args, batch);
}

void KvOps::dispatch_attention(shader::AttentionArguments& args, Batch& batch) {
  const int64_t tiles = ceil_div(batch.most_rows * (args.heads / args.kv_heads), shader::kTile);
  const int slices = slices_of(args.size);
  const bool by_step =
      tiles == 1 && batch.most_splits > 1 &&
      batch.most_splits * batch.pieces * args.kv_heads * slices < kBusySimdgroups &&
      batch.partials * shader::kSplitSteps <= batch.capacity;
  args.partials_per_split = by_step ? shader::kSplitSteps : 1;
  const int most = args.size > shader::kWidestStaged ? slices : shader::kMostSimdgroups;
  args.simdgroups =
      static_cast<int>(std::clamp<int64_t>(tiles * slices, shader::kSimdgroups, most));
  args.grid_width =
      static_cast<int>(ceil_div(tiles * slices * args.partials_per_split, args.simdgroups));
  const int kv_heads = batch.pieces * args.kv_heads;
  if (args.keys.count > 0) {
    args.copied_rows = batch.most_rows;
    const size_t readers = size_t{shader::kCopyingSplits} * kv_heads * args.grid_width;
    args.copies = stream_.scratch<shader::Half>(readers * args.copied_rows * args.slot_halves);
  }
  stream_.dispatch(kernel_for(args.size, args.in_bytes != 0), args,
                   {args.grid_width, batch.most_splits, kv_heads, args.simdgroups}, batch.work);
  if (batch.most_splits > 1) {
    stream_.dispatch("merge_splits", args,
                     {groups_for_threads(args.out.width), batch.most_rows, batch.pieces});
  }
  batch = {.capacity = batch.capacity};
}

void KvOps::compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan) {
  if (plan.count == 0 || shape.layers == 0) return;
  stream_.begin();
  shader::CompactArguments args = {
      .moves = {}, .count = plan.count, .slot_halves = static_cast<int>(slot_halves(shape))};
  for (int index = 0; index < plan.count; ++index) {
    args.moves[index] = {
        .from = stream_.pointer<const uint16_t>(slot_of(shape, blocks, plan.moves[index].from)),
        .to = stream_.pointer(slot_of(shape, blocks, plan.moves[index].to))};
  }
  stream_.dispatch("compact_kv", args,
                   {groups_for_threads(args.slot_halves / 8), shape.layers * shape.heads});
}

}  // namespace kapitsa::metal
