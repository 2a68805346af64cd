// The part of KvOps that serves sparse attention.
#include <algorithm>

#include "backend/metal/kv_ops.h"

namespace kapitsa::metal {

using shader::kMostPieces;

shader::IndexArguments KvOps::index_arguments(const Indexing& indexing, const Rotary& rotary) {
  shader::IndexArguments args = {};
  args.rotation = {.gain = stream_.pointer(rotary.gain, indexing.keys.width),
                   .turns = stream_.input(rotary.turns),
                   .epsilon = rotary.epsilon};
  args.keys = stream_.input(indexing.keys);
  args.layer = indexing.cache.layer;
  args.padded_size = static_cast<int>(round_up(indexing.keys.width, shader::kLanes));
  args.group_size = indexing.group_size;
  args.groups = indexing.groups;
  return args;
}

void KvOps::store_index(const Indexing& indexing) {
  stream_.begin();
  shader::IndexArguments args = index_arguments(indexing, indexing.key_rotary);
  args.turned = stream_.scratch_rows(indexing.keys.count, indexing.keys.width);
  const int segments = count_of(indexing.cache.segments);
  for (int index = 0, input_row = 0, most_rows = 0; index < segments; ++index) {
    const int place = index % kMostPieces;
    args.pieces[place] = piece_with_tree(indexing.cache, index, input_row);
    input_row += args.pieces[place].count;
    most_rows = std::max(place > 0 ? most_rows : 0, args.pieces[place].count);
    if (place + 1 == kMostPieces || index + 1 == segments) {
      stream_.dispatch("store_index", args, {groups_for_simdgroups(most_rows), place + 1});
    }
  }
}

void KvOps::attend_sparsely(const KvLayer& cache, const Indexing& indexing,
                            const AttentionInputs& in, Rows out) {
  std::vector<SparseRow> rows;
  for (int index = 0, input = 0; index < count_of(cache.segments); ++index) {
    const Segment& segment = cache.segments[index];
    for (int row = segment.first; row < segment.first + segment.count; ++row, ++input) {
      const int length = segment.position(row) + 1;
      if (length > indexing.longest_seen_whole()) rows.push_back({index, row, input, length});
    }
  }
  for (size_t first = 0; first < rows.size(); first += kMostPieces) {
    attend_to_chosen(
        cache, indexing, in, out,
        std::span(rows).subspan(first, std::min<size_t>(kMostPieces, rows.size() - first)));
  }
}

// Each row is a piece of its own: a chain of one, whose history is what it has chosen.
void KvOps::attend_to_chosen(const KvLayer& cache, const Indexing& indexing,
                             const AttentionInputs& in, Rows out, std::span<const SparseRow> rows) {
  shader::AttentionArguments args = begin(cache, in);
  const size_t stride = indexing.longest_seen_whole() + 1;
  int* chosen = stream_.scratch_memory<int>(rows.size() * stride);
  choose(indexing, rows, stream_.pointer(chosen, rows.size() * stride));

  Batch batch = {.pieces = count_of(rows), .most_rows = 1};
  Pointer<const shader::KvBlock> blocks = {};
  for (int at = 0; at < batch.pieces; ++at) {
    const SparseRow& row = rows[at];
    if (at == 0 || row.segment != rows[at - 1].segment) {
      blocks = whole_piece(cache, row.segment, 0).blocks;
    }
    shader::Piece& piece = args.pieces[at];
    piece.blocks = blocks;
    piece.chosen = stream_.pointer<const int>(chosen + at * stride, stride);
    piece.slots = indexing.seen(row.length);
    piece.history = piece.slots - 1;
    piece.count = 1;
    piece.input_row = row.input;
    piece.splits = static_cast<int>(ceil_div(piece.slots, shader::kSplitPositions));
    piece.first_partial = static_cast<int>(batch.partials);
    batch.most_splits = std::max(batch.most_splits, piece.splits);
    batch.partials += int64_t{args.heads} * piece.splits;
    batch.work += int64_t{2} * args.heads * piece.slots * args.padded_size;
  }
  const int64_t partial_floats = args.size + shader::kPartialExtras;
  const auto room =
      static_cast<int64_t>(stream_.limits().scratch_bytes / 2 / sizeof(float)) / partial_floats;
  batch.capacity = std::clamp(room, batch.partials, batch.partials * shader::kSplitSteps);
  args.out = stream_.view(out);
  args.sinks = stream_.pointer(cache.sinks, args.heads);
  args.partials = stream_.scratch<float>(batch.capacity * partial_floats);
  dispatch_attention(args, batch);
}

void KvOps::choose(const Indexing& indexing, std::span<const SparseRow> rows, Pointer<int> chosen) {
  shader::IndexArguments args = index_arguments(indexing, indexing.query_rotary);
  const int count = count_of(rows);
  const int groups = std::ranges::max(rows, {}, &SparseRow::length).length / indexing.group_size;
  for (int at = 0; at < count; ++at) {
    const bool same = at > 0 && rows[at].segment == rows[at - 1].segment;
    shader::Piece& piece = args.pieces[at];
    piece = same ? args.pieces[at - 1] : piece_with_tree(indexing.cache, rows[at].segment, 0);
    piece.first = rows[at].row;
    piece.count = 1;
    piece.input_row = rows[at].input;
  }
  args.queries = stream_.input(indexing.queries);
  args.turned = stream_.scratch_rows(count, indexing.queries.width);
  args.scores = stream_.scratch_rows(count, groups);
  args.chosen = chosen;
  stream_.dispatch("turn_index_queries", args,
                   {groups_for_simdgroups(indexing.queries.width / indexing.keys.width), count});
  stream_.dispatch("score_groups", args, {groups_for_threads(groups), count},
                   int64_t{count} * groups * indexing.queries.width);
  stream_.dispatch("choose_groups", args, {groups_for_simdgroups(count)});
}

}  // namespace kapitsa::metal
