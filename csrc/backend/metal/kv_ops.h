// The KV cache and attention. metal/arguments.h gives a block's layout.
#pragma once

#include <vector>

#include "backend/metal/stream.h"

namespace kapitsa::metal {

class KvOps {
 public:
  explicit KvOps(Stream& stream) : stream_(stream) {}

  static size_t block_bytes(KvShape shape);
  static const char* kernel_for(int head_size, bool in_bytes);
  // On the host, so the stream must be finished.
  static void read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out);

  void store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary);
  void attend(const KvLayer& cache, AttentionInputs in, Rows out);
  void store_index(const Indexing& indexing);
  void attend_sparsely(const KvLayer& cache, const Indexing& indexing, const AttentionInputs& in,
                       Rows out);
  void compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan);

 private:
  // A segment's block addresses. Every layer of a pass asks for them, and a long history has
  // hundreds, so they are looked up once. The stream holds the blocks until its next wait.
  struct Table {
    std::vector<std::byte*> blocks;
    std::vector<Allocation*> allocations;
    std::span<const shader::KvBlock> addresses;
    uint64_t waits = 0;
  };

  // The pieces of one dispatch.
  struct Batch {
    int pieces = 0;
    int most_rows = 0;
    int most_splits = 0;
    int64_t partials = 0;
    int64_t capacity = 0;  // for partials
    int64_t work = 0;
  };

  // One that is beyond the budget.
  struct SparseRow {
    int segment;
    int row;  // in its tree or chain
    int input;
    int length;  // of its path
  };

  shader::AttentionArguments begin(const KvLayer& cache, const AttentionInputs& in);
  shader::Piece whole_piece(const KvLayer& cache, int index, int input_row);
  Pointer<const shader::KvBlock> table_of(std::span<std::byte* const> blocks);
  void dispatch_attention(shader::AttentionArguments& args, Batch& batch);
  shader::Piece piece_with_tree(const KvLayer& cache, int index, int input_row);
  shader::IndexArguments index_arguments(const Indexing& indexing, const Rotary& rotary);
  void choose(const Indexing& indexing, std::span<const SparseRow> rows, Pointer<int> chosen);
  void attend_to_chosen(const KvLayer& cache, const Indexing& indexing, const AttentionInputs& in,
                        Rows out, std::span<const SparseRow> rows);

  Stream& stream_;
  std::vector<Table> tables_;  // those made since the last wait come first
};

}  // namespace kapitsa::metal
