// Times each operation of a backend, at the shapes of an 8B dense model and of Qwen3.5-35B-A3B.
//
//   operations DEVICE MEGABYTES [attention]
//
// It prints Markdown rows. Weights and caches come in copies that fill so many megabytes and are
// used in turn, so that they are read from memory. Each call writes the same rows as the last, and
// so waits for it, as in a pass.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <string>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "backend/metal/probe.h"
#include "base/clock.h"

namespace {

using namespace kapitsa;
using metal::Probe;

constexpr int kHidden = 4096;
constexpr int kVocabulary = 151936;
constexpr int kSmallCalls = 16;

class Timer {
 public:
  Timer(Backend& backend, double megabytes) : backend_(backend), budget_(megabytes * 1e6) {}

  void products(const char* type) {
    Probe probe(backend_);
    const MatrixShape shape = {dtype_from_name(type), kHidden, kHidden};
    const auto copies = matrices(shape, 1, copies_of(shape.bytes()));
    for (const int count : {1, 2, 3, 8, 16, 32, 256}) {
      const std::array rows = {probe.rows(count, kHidden), probe.zeros(count, kHidden)};
      time(std::string("product, 4096 x 4096, ") + type, count, shape.bytes(), count_of(copies),
           [&](int call) {
             backend_.project(rows[0],
                              std::array{Projection{copies[call].get(), nullptr, rows[1]}});
           });
    }
  }

  // The bytes are those of the experts that rows choosing independently can expect to need.
  void experts() {
    Probe probe(backend_);
    const DType type = dtype_from_name("a4g64bf16");
    const auto widening = matrices({type, 256 * 512, 2048}, 256, 2);
    const auto narrowing = matrices({type, 256 * 2048, 512}, 256, 1);
    const Experts experts = {widening[0].get(), widening[1].get(), narrowing[0].get(), 8};
    for (const int count : {1, 2, 8, 32, 256}) {
      const double bytes = 3.0 * widening[0]->shape().bytes() * (1 - std::pow(31.0 / 32, count));
      const int calls = copies_of(bytes);
      const std::array rows = {probe.rows(count, 2048), probe.rows(calls * count, 256),
                               probe.zeros(count, 2048)};
      time("experts, 8 of 256, a4g64bf16", count, bytes, calls, [&](int call) {
        backend_.add_experts(experts, rows[0], slice(rows[1], call * count, count), rows[2]);
      });
    }
  }

  void attention(int heads, int kv_heads, int size, int history, KvType type) {
    Probe probe(backend_);
    const auto block_bytes =
        static_cast<double>(backend_.kv_block_bytes({1, kv_heads, size, type}));
    const double bytes = block_bytes * history / kBlockTokens;
    const KvShape shape = {std::min(copies_of(bytes), 64), kv_heads, size, type};
    std::vector<std::byte*> blocks(ceil_div(history + 256, kBlockTokens));
    for (std::byte*& block : blocks) {
      block = probe.zeros<std::byte>(backend_.kv_block_bytes(shape));
      std::memset(block, 0x31, backend_.kv_block_bytes(shape));  // untouched pages are all one page
    }
    const std::string name = "attention, heads of " + std::to_string(size) + ", " +
                             std::to_string(history) + " positions, " +
                             (type == KvType::kQ8 ? "q8" : "f16");
    for (const int count : {1, 4, 16, 256}) {
      const Segment segment = {.blocks = blocks, .history = history, .count = count};
      const Rows stored = probe.rows(count, kv_heads * size);
      const Rotary rotary = {nullptr, 0, probe.turns(count, 32)};
      const AttentionInputs in = {stored, stored, rotary, probe.rows(count, heads * size), rotary};
      const Rows out = probe.zeros(count, heads * size);
      time(name, count, bytes, shape.layers,
           [&](int call) { backend_.store_and_attend({shape, call, {&segment, 1}}, in, out); });
    }
  }

  void delta() {
    Probe probe(backend_);
    const double bytes = 2 * 4.0 * 32 * 128 * 128;  // the state, read and written
    const DeltaShape shape = {16, 32, 128, 128, 4, false};
    const int layers = std::min(copies_of(bytes), 30);
    const auto first = [own = backend_.delta_bytes(shape)](int count) {
      return RecurrentBytes{count * own.state, count * own.record};
    };
    const DeltaWeights weights = probe.delta_weights(shape);
    const Recurrent recurrent = probe.recurrent(first(layers));
    for (const int count : {1, 8, 256}) {
      const Segment segment = {.blocks = {}, .count = count, .recurrent = recurrent};
      const DeltaInputs in = probe.delta_inputs(shape, count);
      const Rows out = probe.zeros(count, kHidden);
      time("delta rule", count, bytes, layers, [&](int call) {
        backend_.delta({{first(call), first(layers), {&segment, 1}}, shape}, weights, in, out);
      });
    }
  }

  void small_operations(int count) {
    Probe probe(backend_);
    const std::array rows = {probe.rows(count, kHidden), probe.rows(count, kHidden)};
    const auto table = matrices({DType::kQ4, 16, kHidden}, 1, 1);
    const std::vector<Token> tokens(count);
    const auto each = [&](const char* name, int width, const auto& operation) {
      time(name, count, 4.0 * count * width, kSmallCalls, [&](int) { operation(); });
    };
    each("embedding", kHidden, [&] { backend_.embed(*table[0], tokens, rows[1]); });
    each("copy", kHidden, [&] { backend_.combine(Combine::kCopy, rows[0], {}, rows[1], 0); });
    each("norm", kHidden, [&] { backend_.rms_norm(rows[0], rows[0].data, 1e-5F, rows[1]); });

    KfTree tree = {};
    for (int row = 0; row < count; ++row) add_row(tree, 0, row - 1);
    const Rows logits = probe.rows(count, kVocabulary, -8, 8);
    auto* top = probe.zeros<TopChoices>(count);
    auto* path = probe.zeros<KfPath>(1);
    Draw draw = {.temperature = 1, .choices = kVocabulary};
    each("top choices", kVocabulary, [&] { backend_.top_choices(logits, kVocabulary, top); });
    each("sampling", kVocabulary, [&] { backend_.accept(tree, logits, top, draw, path); });
    if (!backend_.deferred()) return;
    draw.top_k = 20;
    each("sampling, top 20", kVocabulary, [&] { backend_.accept(tree, logits, top, draw, path); });
  }

  void one_wait() {
    Probe probe(backend_);
    const Rows row = probe.zeros(1, 1);
    time("one operation and a wait", 1, 4, 1, [&](int) { backend_.scale(row, 1, row, false); });
  }

 private:
  int copies_of(double bytes) const { return std::max(1, static_cast<int>(budget_ / bytes)); }

  // Bytes of 0x31 are small, normal numbers in every type.
  std::vector<std::unique_ptr<Matrix>> matrices(MatrixShape shape, int parts, int count) {
    std::vector<std::unique_ptr<Matrix>> copies(count);
    for (auto& copy : copies) {
      copy = backend_.load_matrix(shape, parts, [&](int, int rows, auto* values, auto* scales) {
        std::fill_n(values, rows * shape.value_bytes_per_row(), std::byte{0x31});
        std::fill_n(scales, rows * shape.scale_bytes_per_row(), std::byte{0x31});
      });
    }
    return copies;
  }

  template <typename Call>
  void time(const std::string& name, int rows, double bytes, int calls, Call call) {
    std::array<double, 4> ms = {};
    for (double& each : ms) {
      const double started = steady_ms();
      for (int index = 0; index < calls; ++index) call(index);
      backend_.finish();
      each = (steady_ms() - started) / calls;
    }
    const double best = std::ranges::min(ms);
    std::printf("| %s | %d | %.1f | %.1f |\n", name.c_str(), rows, 1e3 * best, bytes / best / 1e6);
    std::fflush(stdout);
  }

  Backend& backend_;
  double budget_;
};

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3 && count != 4) throw Error("usage: operations DEVICE MEGABYTES [attention]");
  const bool on_gpu = std::strcmp(arguments[1], "metal") == 0;
  const auto backend = on_gpu ? metal::make_backend() : cpu::make_backend();
  Timer timer(*backend, std::stod(arguments[2]));
  std::puts("| Operation | Rows | Microseconds | GB/s |\n|---|--:|--:|--:|");
  for (const int history : {1000, 8000}) {
    for (const auto [heads, kv_heads, size] : {std::array{32, 8, 128}, std::array{16, 2, 256}}) {
      timer.attention(heads, kv_heads, size, history, KvType::kF16);
      timer.attention(heads, kv_heads, size, history, KvType::kQ8);
    }
  }
  if (count == 4) return 0;
  for (const char* type : {"a4g64bf16", "a6g64bf16", "a8g64bf16", "q4g64", "q6g64", "q4", "q6",
                           "q8", "k4", "mxfp4", "bf16", "f16", "f32"}) {
    timer.products(type);
  }
  timer.experts();
  timer.delta();
  timer.small_operations(1);
  timer.small_operations(8);
  timer.one_wait();
  std::printf("\nTree sizes on %s:", backend->name().c_str());
  for (const int rows : backend->row_counts(false).counts) std::printf(" %d", rows);
  std::puts("");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
