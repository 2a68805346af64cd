#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/cores.h"
#include "backend/cpu/delta_ops.h"
#include "backend/cpu/expert_ops.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/kv_ops.h"
#include "backend/cpu/products.h"
#include "base/check.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

constexpr int kWideRows = 32;  // beyond this a row costs a CPU more than any guess is worth
constexpr size_t kArenaBytes = size_t{256} << 20;

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Isa isa)
      : pool_(threads),
        isa_(isa),
        kernels_(*isa.kernels),
        kv_(kernels_, pool_),
        delta_(kernels_, pool_),
        products_(kernels_, pool_),
        experts_(kernels_, pool_, products_) {}

  std::string name() const override {
    return "cpu-" + std::string(isa_.name) + "-" + std::to_string(pool_.threads()) + "t";
  }

  RowCounts row_counts() const override {
    RowCounts rows = {.counts = std::vector<int>(kWideRows), .wide = kWideRows};
    std::iota(rows.counts.begin(), rows.counts.end(), 1);
    return rows;
  }

  Buffer allocate(size_t bytes) override { return allocate_pages(bytes); }

  // Matrices lie end to end in the order of loading, which is the order of use. So small ones
  // share huge pages, and prefetching runs on from one into the next.
  std::unique_ptr<Matrix> load_matrix(MatrixShape shape, int parts,
                                      const RowReader& read) override {
    const size_t bytes = PackedMatrix::bytes_needed(shape, parts);
    if (bytes > arena_free_) {
      const size_t size = std::max(bytes, kArenaBytes);
      arena_ = allocate_pages(size);
      arena_free_ = size;
    }
    const Buffer memory = arena_;
    arena_ = Buffer(memory, memory.get() + bytes);
    arena_free_ -= bytes;
    return std::make_unique<PackedMatrix>(shape, parts, memory, read, pool_);
  }

  size_t kv_block_bytes(KvShape shape) const override { return KvOps::block_bytes(shape); }
  RecurrentBytes recurrent_bytes(DeltaShape shape) const override { return DeltaOps::bytes(shape); }

  void embed(const Matrix& table, std::span<const Token> tokens, Rows out) override {
    for_each_row(pool_, out,
                 [&](int row) { packed(table).unpack_row(tokens[row], row_of(out, row)); });
  }

  void rms_norm(Rows in, const float* gain, float epsilon, Rows out) override {
    for_each_row(pool_, in, [&](int row) {
      kernels_.rms_norm(row_of(in, row), gain, epsilon, in.width, row_of(out, row));
    });
  }

  void project(Rows in, std::span<const Projection> projections) override {
    jobs_.clear();
    for (const Projection& projection : projections) jobs_.push_back({projection, 0, 0, in.count});
    products_.run(in, jobs_);
  }

  void swiglu(Rows gate, Rows up) override {
    for_each_row(pool_, gate,
                 [&](int row) { kernels_.swiglu(row_of(gate, row), row_of(up, row), gate.width); });
  }

  void sigmoid_gate(Rows values, Rows gate) override {
    for_each_row(pool_, values, [&](int row) {
      kernels_.sigmoid_gate(row_of(values, row), row_of(gate, row), values.width);
    });
  }

  void add_gated(Rows in, Rows gate, Rows out) override {
    for_each_row(pool_, in, [&](int row) {
      const float factor = 1 / (1 + std::exp(-gate.data[row]));
      kernels_.add_scaled(row_of(in, row), factor, in.width, row_of(out, row));
    });
  }

  void add_experts(const Experts& experts, Rows in, Rows scores, Rows out) override {
    experts_.run(experts, in, scores, out);
  }

  void delta(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in,
             Rows out) override {
    delta_.run(layer, weights, in, out);
  }

  void store_kv(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) override {
    kv_.store(cache, keys, values, rotary);
  }

  void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) override {
    kv_.attend(cache, queries, rotary, out);
  }

  void compact_kv(KvShape shape, std::span<std::byte* const> blocks,
                  const CompactionPlan& plan) override {
    kv_.compact(shape, blocks, plan);
  }

  void read_kv(KvShape shape, std::span<std::byte* const> blocks, int slot,
               uint16_t* out) override {
    KvOps::read(shape, blocks, slot, out);
  }

  void top_choices(Rows logits, int choices, TopChoices* out) override {
    for_each_row(pool_, logits, [&](int row) {
      kernels_.top_choices(row_of(logits, row), logits.width, choices, out[row]);
    });
  }

  void finish() override {}  // every operation has run by the time it returns

 private:
  ThreadPool pool_;
  Isa isa_;
  const Kernels& kernels_;
  KvOps kv_;
  DeltaOps delta_;
  Products products_;
  ExpertOps experts_;
  std::vector<Product> jobs_;
  Buffer arena_;  // points at the first free byte
  size_t arena_free_ = 0;
};

}  // namespace

std::shared_ptr<Backend> make_backend(int threads, std::string_view isa) {
  require(threads >= 0 && threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", not ", threads);
  return std::make_shared<CpuBackend>(threads == 0 ? usable_cores() : threads, find_isa(isa));
}

}  // namespace kapitsa::cpu
