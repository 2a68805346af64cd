#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/cores.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/kv_ops.h"
#include "backend/cpu/packed_matrix.h"
#include "base/check.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

constexpr int kWideRows = 32;  // beyond this a row costs a CPU more than any guess is worth
constexpr size_t kArenaBytes = size_t{256} << 20;
constexpr int64_t kValuesWorthSharing = 8192;  // fewer take less time than a hand-over

float* row_of(Rows rows, int row) { return rows.data + static_cast<ptrdiff_t>(row) * rows.width; }

const PackedMatrix& packed(const Matrix& matrix) {
  return static_cast<const PackedMatrix&>(matrix);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Isa isa)
      : pool_(threads), isa_(isa), kernels_(*isa.kernels), kv_(kernels_, pool_) {}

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
  std::unique_ptr<Matrix> load_matrix(MatrixShape shape, const RowReader& read) override {
    const size_t bytes = PackedMatrix::bytes_needed(shape);
    if (bytes > arena_free_) {
      const size_t size = std::max(bytes, kArenaBytes);
      arena_ = allocate_pages(size);
      arena_free_ = size;
    }
    const Buffer memory = arena_;
    arena_ = Buffer(memory, memory.get() + bytes);
    arena_free_ -= bytes;
    return std::make_unique<PackedMatrix>(shape, memory, read, pool_);
  }

  size_t kv_block_bytes(KvShape shape) const override { return KvOps::block_bytes(shape); }

  void embed(const Matrix& table, std::span<const Token> tokens, Rows out) override {
    for_each_row(out, [&](int row) { packed(table).unpack_row(tokens[row], row_of(out, row)); });
  }

  void rms_norm(Rows in, const float* gain, float epsilon, Rows out) override {
    for_each_row(in, [&](int row) {
      kernels_.rms_norm(row_of(in, row), gain, epsilon, in.width, row_of(out, row));
    });
  }

  void project(Rows in, std::span<const Projection> projections) override {
    int panels = 0;
    bool quantized = false;
    for (const Projection& projection : projections) {
      panels += packed(*projection.matrix).panels();
      quantized = quantized || is_quantized(projection.matrix->shape().type);
    }
    if (quantized) quantize(in);
    pool_.run(panels, [&](int panel, int /*thread*/) {
      const Projection* projection = projections.data();
      for (; panel >= packed(*projection->matrix).panels(); ++projection) {
        panel -= packed(*projection->matrix).panels();
      }
      multiply_panel(in, *projection, panel);
    });
  }

  void swiglu(Rows gate, Rows up) override {
    for_each_row(gate,
                 [&](int row) { kernels_.swiglu(row_of(gate, row), row_of(up, row), gate.width); });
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

  void top_choices(Rows logits, TopChoices* out) override {
    for_each_row(logits, [&](int row) {
      kernels_.top_choices(row_of(logits, row), logits.width, out[row]);
    });
  }

  void finish() override {}  // every operation has run by the time it returns

 private:
  template <typename Work>
  void for_each_row(Rows rows, const Work& work) {
    if (int64_t{rows.count} * rows.width < kValuesWorthSharing) {
      for (int row = 0; row < rows.count; ++row) work(row);
    } else {
      pool_.run(rows.count, [&](int row, int /*thread*/) { work(row); });
    }
  }

  void quantize(Rows in) {
    const int64_t groups = ceil_div(in.width, kGroup);
    activations_.resize(std::max<size_t>(activations_.size(), in.count * groups));
    for_each_row(in, [&](int row) {
      const int band = row / kBandRows * kBandRows;
      kernels_.quantize_row(row_of(in, row), in.width, &activations_[band * groups + row - band],
                            std::min(kBandRows, in.count - band));
    });
  }

  void multiply_panel(Rows in, const Projection& projection, int panel) const {
    const MatrixShape& shape = projection.matrix->shape();
    const int first = panel * kPanel;
    const auto kernel =
        is_quantized(shape.type) ? kernels_.quantized_product : kernels_.float_product;
    kernel({.panel = packed(*projection.matrix).panel(panel),
            .type = shape.type,
            .in = in,
            .quantized = activations_.data(),
            .outputs = std::min(kPanel, shape.rows - first),
            .bias = projection.bias != nullptr ? projection.bias + first : nullptr,
            .out = projection.out.data + first,
            .out_stride = projection.out.width,
            .accumulate = projection.accumulate});
  }

  ThreadPool pool_;
  Isa isa_;
  const Kernels& kernels_;
  KvOps kv_;
  std::vector<ActivationGroup> activations_;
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
