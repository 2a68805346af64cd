#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "backend/cpu/attention_ops.h"
#include "backend/cpu/delta_ops.h"
#include "backend/cpu/draft_ops.h"
#include "backend/cpu/expert_ops.h"
#include "backend/cpu/for_each_row.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/kv_ops.h"
#include "backend/cpu/products.h"
#include "backend/cpu/short_convolution.h"
#include "backend/cpu/sparse_ops.h"
#include "backend/cpu/stream_ops.h"
#include "base/check.h"
#include "base/limits.h"
#include "base/pages.h"
#include "base/random.h"

namespace kapitsa::cpu {
namespace {

constexpr int kWideRows = 32;  // beyond this a row costs a CPU more than any guess is worth

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, Isa isa, InputHook hook)
      : pool_(threads, numa_nodes_for(threads)),
        tuner_(pool_, usable_cores()),
        isa_(isa),
        kernels_(*isa.kernels),
        kv_(kernels_, pool_),
        attention_(kernels_, pool_, kv_),
        sparse_(kernels_, pool_, attention_),
        delta_(kernels_, pool_),
        products_(kernels_, pool_, std::move(hook)),
        experts_(kernels_, pool_, products_),
        draft_(kernels_, pool_) {
    for (const NumaNode& node : pool_.nodes()) arenas_.emplace_back(&node);
    if (arenas_.empty()) arenas_.emplace_back();
  }

  ThreadTuner& tuner() { return tuner_; }
  void start_phase(Phase phase) override { tuner_.start(phase); }
  void stop_phase() override { tuner_.stop(); }

  std::string name() const override {
    return "cpu-" + std::string(isa_.name) + "-" + std::to_string(pool_.threads()) + "t";
  }

  RowCounts row_counts(bool /*has_experts*/) const override {
    return RowCounts::all_up_to(kWideRows);
  }

  Buffer allocate(size_t bytes) override { return allocate_pages(bytes); }

  std::unique_ptr<Matrix> load_matrix(MatrixShape shape, int parts,
                                      const RowReader& read) override {
    return std::make_unique<PackedMatrix>(shape, parts, arenas_, read, pool_);
  }

  size_t kv_block_bytes(KvShape shape) const override { return KvOps::block_bytes(shape); }
  Buffer allocate_kv_block(KvShape shape) override { return kv_.allocate_block(shape); }
  RecurrentBytes delta_bytes(DeltaShape shape) const override { return DeltaOps::bytes(shape); }

  void embed(const Matrix& table, std::span<const Token> tokens, Rows out) override {
    for_each_row(pool_, out, [&](int row) {
      packed(table).unpack_row(std::max(tokens[row], 0), row_of(out, row));
      if (table.rotation().factors != nullptr)
        kernels_.rotate_back(row_of(out, row), out.width, table.rotation());
    });
  }

  void rms_norm(Rows in, const float* gain, float epsilon, Rows out) override {
    for_each_row(pool_, in, [&](int row) {
      kernels_.rms_norm(row_of(in, row), gain, epsilon, in.width, row_of(out, row));
    });
  }

  void project(Rows in, std::span<const Projection> projections) override {
    multiply(in, projections, {});
  }

  void norm_and_project(const Norm& norm, Rows in,
                        std::span<const Projection> projections) override {
    multiply(in, projections, {norm});
  }

  void project_and_glu(const Norm& norm, Rows in, std::span<const Projection, 2> gate_and_up,
                       const Activation& activation) override {
    multiply(in, gate_and_up, {norm, &activation});
  }

  void scale(Rows in, float factor, Rows out, bool accumulate) override {
    for_each_row(pool_, in, [&](int row) {
      const float* from = row_of(in, row);
      if (accumulate) return kernels_.add_scaled(from, factor, in.width, row_of(out, row));
      std::transform(from, from + in.width, row_of(out, row), [=](float x) { return factor * x; });
    });
  }

  void glu(const Activation& activation, Rows gate, Rows up) override {
    for_each_row(pool_, gate, [&](int row) {
      kernels_.glu(activation, row_of(gate, row), row_of(up, row), gate.width);
    });
  }

  void soft_cap(Rows values, float cap) override {
    for_each_row(pool_, values,
                 [&](int row) { kernels_.soft_cap(row_of(values, row), cap, values.width); });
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

  void short_convolution(const RecurrentLayer& layer, const ShortConvolution& convolution, Rows in,
                         Rows out) override {
    run_short_convolution(pool_, layer, convolution, in, out);
  }

  void store_kv(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) override {
    kv_.store(cache, {.keys = keys, .values = values, .key_rotary = rotary});
  }

  void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) override {
    attention_.attend(cache, {.queries = queries, .query_rotary = rotary}, out);
  }

  void store_and_attend(const KvLayer& cache, const AttentionInputs& in, Rows out) override {
    attention_.attend(cache, in, out);
    if (in.gate.count > 0) sigmoid_gate(out, in.gate);
  }

  void attend_and_project(const KvLayer& cache, const AttentionInputs& in, Rows mixed,
                          const Projection& projection) override {
    if (in.gate.count > 0) return Backend::attend_and_project(cache, in, mixed, projection);
    const auto finisher = [&](const Stage& last) {
      multiply(mixed, {&projection, 1}, {.producer = &last});
    };
    attention_.attend(cache, in, mixed, std::cref(finisher));
  }

  void store_index(const Indexing& indexing) override { sparse_.store_index(indexing); }

  void attend_sparsely(const KvLayer& cache, const Indexing& indexing, Rows queries,
                       const Rotary& rotary, Rows out) override {
    sparse_.attend(cache, indexing, queries, rotary, out);
  }

  StreamOps& stream_ops() override { return *streams_; }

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
      TopChoices& top = out[row];
      kernels_.rank(row_of(logits, row), logits.width, choices,
                    {top.token, top.logit, &top.log_total, kTopChoices});
    });
  }

  void rank(Rows logits, int choices, const Ranking& out) override {
    for_each_row(pool_, logits, [&](int row) {
      const int first = row * out.count;
      kernels_.rank(row_of(logits, row), choices, choices,
                    {out.tokens + first, out.logits + first, out.log_totals + row, out.count});
    });
  }

  // Only the rows on the path are drawn from.
  void accept(const KfTree& tree, Rows logits, const TopChoices* top, const Draw& draw,
              KfPath* out) override {
    *out = kf_accept(tree, [&](int row) {
      if (draw.temperature == 0) return top[row].token[0];
      GumbelRace race({draw.seed, draw.position + tree.depth[row]});
      const float* values = row_of(logits, row);
      const double highest = top[row].logit[0];
      for (Token token = 0; token < draw.choices; ++token) {
        race.enter(token, static_cast<float>((values[token] - highest) / draw.temperature));
      }
      return race.winner();
    });
  }

  void combine(Combine how, Rows from, std::span<const int> rows, Rows to, int column) override {
    for_each_row(pool_, {to.data, to.count, from.width}, [&](int row) {
      const float* in = row_of(from, rows.empty() ? row : rows[row]);
      float* out = row_of(to, row) + column;
      if (how == Combine::kCopy) std::copy_n(in, from.width, out);
      if (how == Combine::kAdd) kernels_.add_scaled(in, 1, from.width, out);
      if (how == Combine::kMultiply)
        std::transform(in, in + from.width, out, out, std::multiplies());
    });
  }

  void convolve_rows(const RowConvolution& convolution, Rows in, Rows out) override {
    draft_.convolve_rows(convolution, in, out);
  }

  void attend_densely(Rows in, int heads, const float* bias, Rows out) override {
    draft_.attend_densely(in, heads, bias, out);
  }

  void describe_ranks(const Ranking& ranking, const float* gain, const float* bias,
                      Rows out) override {
    DraftOps::describe_ranks(ranking, gain, bias, out);
  }

  void for_each(int count, const std::function<void(int)>& task) override {
    pool_.run_throwing(count, [&](int index, int /*thread*/) { task(index); });
  }

  void finish() override {}  // every operation has run by the time it returns

 private:
  void multiply(Rows in, std::span<const Projection> projections, const Fused& fused) {
    jobs_.clear();
    for (const Projection& projection : projections) jobs_.push_back({projection, 0, 0, in.count});
    products_.run(in, jobs_, fused);
  }

  ThreadPool pool_;
  ThreadTuner tuner_;
  Isa isa_;
  const Kernels& kernels_;
  KvOps kv_;
  AttentionOps attention_;
  SparseOps sparse_;
  DeltaOps delta_;
  Products products_;
  ExpertOps experts_;
  DraftOps draft_;
  std::unique_ptr<StreamOps> streams_ = make_stream_ops(kernels_, pool_);
  std::vector<Product> jobs_;
  std::vector<WeightArena> arenas_;  // one for each node
};

}  // namespace

std::shared_ptr<Backend> make_backend(int threads, std::string_view isa, InputHook hook) {
  require(threads >= 0 && threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", not ", threads);
  return std::make_shared<CpuBackend>(threads == 0 ? usable_cores() : threads, find_isa(isa),
                                      std::move(hook));
}

ThreadTuner& tuner_of(Backend& backend) {
  auto* own = dynamic_cast<CpuBackend*>(&backend);
  require(own != nullptr, backend.name(), " does not run on the CPU's threads");
  return own->tuner();
}

}  // namespace kapitsa::cpu
