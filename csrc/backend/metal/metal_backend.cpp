#include "backend/metal/metal_backend.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/crossover.h"
#include "backend/metal/delta_ops.h"
#include "backend/metal/kv_ops.h"
#include "backend/metal/products.h"
#include "backend/metal/sampling.h"
#include "backend/metal/stream_ops.h"

namespace kapitsa::metal {
namespace {

static_assert(static_cast<int>(Combine::kCopy) == shader::kCopy &&
              static_cast<int>(Combine::kAdd) == shader::kAdd &&
              static_cast<int>(Combine::kMultiply) == shader::kMultiply);

class MetalBackend final : public Backend {
 public:
  MetalBackend(int host_threads, Limits limits, Admission admit)
      : stream_(Device::open(), limits),
        kv_(stream_),
        delta_(stream_),
        host_threads_(host_threads),
        admit_(std::move(admit)) {}

  std::string name() const override {
    std::string name = "metal-" + stream_.device().name();
    std::ranges::replace(name, ' ', '-');
    return name;
  }

  // A tile costs the same however few of its 8 rows are used, but a thin one is cheaper.
  RowCounts row_counts(bool has_experts) const override {
    if (has_experts) return RowCounts::all_up_to(kWidestRows);
    std::vector<int> counts = RowCounts::all_up_to(thin_rows_).counts;
    counts.insert(counts.end(), {shader::kTile, 2 * shader::kTile, kWidestRows});
    return {counts, kWidestRows};
  }

  std::optional<size_t> memory_share() const override { return stream_.device().memory_share(); }
  Buffer allocate(size_t bytes) override { return stream_.allocate(bytes); }

  std::unique_ptr<Matrix> load_matrix(MatrixShape shape, int parts,
                                      const RowReader& read) override {
    Buffer memory = allocate(shape.bytes());
    read(0, shape.rows, memory.get(), memory.get() + shape.rows * shape.value_bytes_per_row());
    return matrix_of(shape, parts, std::move(memory));
  }

  std::unique_ptr<Matrix> map_matrix(MatrixShape shape, int parts,
                                     const std::function<Mapping()>& map) override {
    return matrix_of(shape, parts, stream_.device().share(map()));
  }

  size_t kv_block_bytes(KvShape shape) const override {
    const size_t bytes = KvOps::block_bytes(shape);
    if (shape.type == KvType::kFloatKeys) {
      prepare(kSparsePart, std::array{"store_index", "norm_streams"});  // one of each file
      return bytes;
    }
    const char* kernel = KvOps::kernel_for(shape.head_size, shape.type == KvType::kQ8);
    prepare(kernel, std::array{kernel});
    return bytes;
  }
  RecurrentBytes delta_bytes(DeltaShape shape) const override {
    const RecurrentBytes bytes = DeltaOps::bytes(shape);
    const auto kernels = DeltaOps::kernels_for(shape);
    prepare(kernels[1], kernels);
    return bytes;
  }

  StreamOps& stream_ops() override { return *streams_; }

  void embed(const Matrix& table, std::span<const Token> tokens, Rows out) override {
    metal::embed(stream_, table, tokens, out);
  }

  void rms_norm(Rows in, const float* gain, float epsilon, Rows out) override {
    row_step(shader::kNorm, in, {gain, static_cast<size_t>(in.width)}, epsilon, out);
  }

  void project(Rows in, std::span<const Projection> projections) override {
    metal::project(stream_, in, projections);
  }

  void norm_and_route(const Norm& norm, Rows in, std::span<const Projection> projections) override {
    const bool fused =
        norm.gain != nullptr &&
        metal::norm_and_project(stream_, norm.from, norm.gain, norm.epsilon, projections[0]);
    norm_and_project(norm, in, projections.subspan(fused ? 1 : 0));
  }

  void project_and_glu(const Norm& norm, Rows in, std::span<const Projection, 2> gate_and_up,
                       const Activation& activation) override {
    if (norm.gain != nullptr) rms_norm(norm.from, norm.gain, norm.epsilon, in);
    if (metal::project_and_glu(stream_, in, gate_and_up, activation)) return;
    Backend::project_and_glu({}, in, gate_and_up, activation);
  }

  void scale(Rows in, float factor, Rows out, bool accumulate) override {
    row_step(accumulate ? shader::kAddScaled : shader::kScale, in, {}, factor, out);
  }

  void glu(const Activation& activation, Rows gate, Rows up) override {
    stream_.begin();
    metal::glu(stream_, activation, stream_.view(gate), stream_.input(up));
  }

  void soft_cap(Rows values, float cap) override {
    stream_.begin();
    stream_.dispatch("soft_cap", shader::CapArguments{stream_.view(values), cap},
                     thread_for_each(values));
  }

  void sigmoid_gate(Rows values, Rows gate) override {
    stream_.begin();
    stream_.dispatch("sigmoid_gate",
                     shader::GateArguments{stream_.view(values), stream_.input(gate)},
                     thread_for_each(values));
  }

  void add_gated(Rows in, Rows gate, Rows out) override {
    row_step(shader::kAddGated, in, {gate.data, static_cast<size_t>(gate.count)}, 0, out);
  }

  void add_experts(const Experts& experts, Rows in, Rows scores, Rows out) override {
    metal::add_experts(stream_, experts, in, scores, out);
  }

  void delta(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in,
             Rows out) override {
    delta_.run(layer, weights, in, out);
  }

  // Segments share no memory, so their dispatches share a wave.
  void short_convolution(const RecurrentLayer& layer, const ShortConvolution& convolution, Rows in,
                         Rows out) override {
    static_assert(kMostTaps == shader::kMostConvolutionTaps);
    const auto [weights, bias, channels, taps] = convolution;
    int first = 0;
    for (const Segment& segment : layer.segments) {
      const std::span<const int> pending = segment.recurrent.pending;
      stream_.begin();
      const shader::ShortConvolutionArguments args = {
          .in = stream_.input(slice(in, first, segment.count)),
          .out = stream_.view(slice(out, first, segment.count)),
          .weights = stream_.pointer(weights, taps * channels),
          .bias = stream_.pointer(bias, channels),
          .history = stream_.pointer(layer.state(segment), (taps - 1) * channels),
          .stash = stream_.pointer(layer.records_by_layer(segment), kMaxTreeRows * channels),
          .pending = pending.empty() ? Pointer<const int>{} : stream_.upload(pending),
          .parents = segment.tree != nullptr ? stream_.upload<int>(segment.tree->parent)
                                             : Pointer<const int>{},
          .pending_count = count_of(pending),
          .first_row = segment.first,
          .channels = channels,
          .taps = taps};
      stream_.dispatch("short_convolution", args, {groups_for_threads(channels)});
      first += segment.count;
    }
  }

  void store_kv(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) override {
    kv_.store(cache, keys, values, rotary);
  }

  void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) override {
    kv_.attend(cache, {.queries = queries, .query_rotary = rotary}, out);
  }

  void store_and_attend(const KvLayer& cache, const AttentionInputs& in, Rows out) override {
    kv_.attend(cache, in, out);
  }

  void store_index(const Indexing& indexing) override { kv_.store_index(indexing); }

  void attend_sparsely(const KvLayer& cache, const Indexing& indexing, Rows queries,
                       const Rotary& rotary, Rows out) override {
    kv_.attend_sparsely(cache, indexing, {.queries = queries, .query_rotary = rotary}, out);
  }

  void compact_kv(KvShape shape, std::span<std::byte* const> blocks,
                  const CompactionPlan& plan) override {
    kv_.compact(shape, blocks, plan);
  }

  void read_kv(KvShape shape, std::span<std::byte* const> blocks, int slot,
               uint16_t* out) override {
    finish();
    KvOps::read(shape, blocks, slot, out);
  }

  void top_choices(Rows logits, int choices, TopChoices* out) override {
    metal::top_choices(stream_, logits, choices, out);
  }

  void rank(Rows logits, int choices, const Ranking& out) override {
    metal::rank(stream_, logits, choices, out);
  }

  void accept(const KfTree& tree, Rows logits, const TopChoices* top, const Draw& draw,
              KfPath* out) override {
    metal::accept(stream_, tree, logits, top, draw, out);
  }

  void guess(const TopChoices* top, const Draw& draw, Token* out) override {
    metal::guess(stream_, top, draw, out);
  }

  void combine(Combine how, Rows from, std::span<const int> rows, Rows to, int column) override {
    stream_.begin();
    const shader::CombineArguments args = {stream_.input(from), stream_.view(to),
                                           stream_.upload(rows), column, static_cast<int>(how)};
    stream_.dispatch("combine", args, {groups_for_threads(from.width), to.count});
  }

  void convolve_rows(const RowConvolution& convolution, Rows in, Rows out) override {
    stream_.begin();
    const shader::ConvolveArguments args = {
        .in = stream_.view(in),
        .out = stream_.view(out),
        .dynamic = stream_.view(convolution.dynamic),
        .base = stream_.pointer(convolution.base, convolution.taps * in.width),
        .first = convolution.first,
        .taps = convolution.taps,
        .group = convolution.group,
        .accumulate = convolution.accumulate ? 1 : 0};
    stream_.dispatch("convolve_rows", args, thread_for_each(in));
  }

  void attend_densely(Rows in, int heads, const float* bias, Rows out) override {
    stream_.begin();
    const shader::DenseAttentionArguments args = {
        .in = stream_.view(in),
        .out = stream_.view(out),
        .scores = stream_.scratch_rows(heads * in.count, in.count),
        .bias = stream_.pointer(bias, heads * in.count * in.count),
        .heads = heads};
    stream_.dispatch("attend_densely", args, {groups_for_simdgroups(in.count), heads});
  }

  void describe_ranks(const Ranking& ranking, const float* gain, const float* bias,
                      Rows out) override {
    metal::describe_ranks(stream_, ranking, gain, bias, out);
  }

  bool deferred() const override { return true; }
  void finish() override { stream_.finish(); }
  double queued_ms() const override { return stream_.queued_ms(); }
  bool failed() const { return stream_.failed(); }

  // Most set-ups never ask, and need not have its threads.
  Backend& host() override {
    if (!host_) host_ = cpu::make_backend(host_threads_);
    return *host_;
  }

 private:
  // A kernel that this GPU cannot build, or gets wrong, refuses the model now and not in a pass.
  template <typename Names>
  void prepare(const std::string& part, const Names& kernels) const {
    const std::scoped_lock lock(prepared_mutex_);
    if (prepared_.contains(part)) return;
    if (admit_) admit_(part);
    for (const auto& kernel : kernels) stream_.device().kernel(kernel);
    prepared_.insert(part);
  }

  std::unique_ptr<Matrix> matrix_of(MatrixShape shape, int parts, Buffer memory) {
    prepare(dtype_name(shape.type), product_kernels(shape.type));
    const int thin = thin_rows(*this, shape.type);
    thin_rows_ = std::max(thin_rows_.load(), thin);
    return std::make_unique<MetalMatrix>(shape, parts, std::move(memory), thin);
  }

  void row_step(shader::RowOperation operation, Rows in, std::span<const float> factors,
                float number, Rows out) {
    stream_.begin();
    stream_.add_row_step({.in = stream_.input(in),
                          .out = stream_.view(out),
                          .factors = stream_.pointer(factors.data(), factors.size()),
                          .uses = {},
                          .number = number,
                          .operation = operation});
  }

  Stream stream_;
  KvOps kv_;
  DeltaOps delta_;
  std::unique_ptr<StreamOps> streams_ = make_stream_ops(stream_);
  int host_threads_;
  Admission admit_;
  mutable std::mutex prepared_mutex_;
  mutable std::set<std::string> prepared_;
  std::atomic<int> thin_rows_ = 0;  // the most of any weights that it loaded
  std::shared_ptr<Backend> host_;
};

}  // namespace

std::shared_ptr<Backend> make_backend(int host_threads, Limits limits, const Admission& admit) {
  return std::make_shared<MetalBackend>(host_threads, limits, admit);
}

bool failed(const Backend& backend) {
  const auto* gpu = dynamic_cast<const MetalBackend*>(&backend);
  return gpu != nullptr && gpu->failed();
}

}  // namespace kapitsa::metal
