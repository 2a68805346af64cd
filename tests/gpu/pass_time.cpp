// Times a pass at the shape of Qwen3-8B in q4, after 1,000 positions, and prints a Markdown table.
//
//   pass_time [cpu]
//
// The operations are those of the decoder, on constant weights, and all that they read in bulk lies
// on the card. With `cpu`, it runs one layer and a small head there, which only tries this program.
#include <algorithm>
#include <array>
#include <cstdio>
#include <limits>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "base/clock.h"
#include "rig.h"

namespace kapitsa {
namespace {

constexpr int kHidden = 4096;
constexpr int kIntermediate = 12288;
constexpr int kKvHeads = 8;
constexpr int kHeadSize = 128;
constexpr int kHistory = 1000;
constexpr int kMostRows = 32;
constexpr int kTimings = 6;  // the first is a warm-up, and is not the best
constexpr float kEpsilon = 1e-6F;
constexpr std::byte kFill{0x31};  // a small, normal number in every type
// Above the staging memory, which the host must reach, and below the smallest matrix.
constexpr size_t kOnCardBytes = size_t{2} << 20;

class Pass {
 public:
  Pass(Backend& backend, int layers, int vocabulary)
      : backend_(backend),
        kv_{layers, kKvHeads, kHeadSize},
        head_(weights(DType::kQ6G64, vocabulary, kHidden)),
        gain_(rows(kHidden).data),
        state_(rows(kHidden)),
        normed_(rows(kHidden)),
        queries_(rows(kHidden)),
        keys_(rows(kKvHeads * kHeadSize)),
        values_(rows(kKvHeads * kHeadSize)),
        turns_(rows(kHeadSize)),
        mixed_(rows(kHidden)),
        gate_(rows(kIntermediate)),
        up_(rows(kIntermediate)),
        logits_(rows(vocabulary)),
        top_(reinterpret_cast<TopChoices*>(memory(sizeof(TopChoices) * kMostRows))) {
    for (int layer = 0; layer < layers; ++layer) {
      const auto q4 = [&](int outputs, int inputs) {
        return weights(DType::kQ4G64, outputs, inputs);
      };
      layers_.push_back({q4(kHidden, kHidden), q4(keys_.width, kHidden), q4(keys_.width, kHidden),
                         q4(kHidden, kHidden), q4(kIntermediate, kHidden),
                         q4(kIntermediate, kHidden), q4(kHidden, kIntermediate)});
    }
    blocks_.resize(ceil_div(kHistory + kMostRows, kBlockTokens));
    for (std::byte*& block : blocks_) block = memory(backend_.kv_block_bytes(kv_));
    bytes_ += static_cast<double>(backend_.kv_block_bytes(kv_)) * kHistory / kBlockTokens;
  }

  double bytes() const { return bytes_; }  // of weights, keys and values

  void run(int count) {
    const auto own = [count](Rows all) { return slice(all, 0, count); };
    const Segment segment = {.blocks = blocks_, .history = kHistory, .count = count};
    const Rotary rotary = {gain_, kEpsilon, own(turns_)};
    const Norm norm = {own(state_), gain_, kEpsilon};
    for (int index = 0; index < count_of(layers_); ++index) {
      const auto& [query, key, value, output, gate, up, down] = layers_[index];
      backend_.norm_and_project(norm, own(normed_),
                                std::array{Projection{query, nullptr, own(queries_)},
                                           Projection{key, nullptr, own(keys_)},
                                           Projection{value, nullptr, own(values_)}});
      backend_.store_and_attend({kv_, index, {&segment, 1}},
                                {own(keys_), own(values_), rotary, own(queries_), rotary},
                                own(mixed_));
      backend_.project(own(mixed_), std::array{Projection{output, nullptr, own(state_), true}});
      backend_.project_and_glu(
          norm, own(normed_),
          std::array{Projection{gate, nullptr, own(gate_)}, Projection{up, nullptr, own(up_)}}, {});
      backend_.project(own(gate_), std::array{Projection{down, nullptr, own(state_), true}});
    }
    backend_.norm_and_project(norm, own(normed_),
                              std::array{Projection{head_, nullptr, own(logits_)}});
    backend_.top_choices(own(logits_), logits_.width, top_);
    backend_.finish();
  }

 private:
  std::byte* memory(size_t bytes) {
    return buffers_.emplace_back(backend_.allocate(std::max(bytes, kOnCardBytes))).get();
  }

  Rows rows(int width) {
    return {reinterpret_cast<float*>(memory(sizeof(float) * kMostRows * width)), kMostRows, width};
  }

  // With a rotation of the input, as calibrated weights have.
  const Matrix* weights(DType type, int outputs, int inputs) {
    const MatrixShape shape = {type, outputs, inputs};
    auto matrix = backend_.load_matrix(shape, 1, [&](int, int count, auto* values, auto* scales) {
      if (backend_.deferred()) return;  // the card's copy is filled already
      std::fill_n(values, count * shape.value_bytes_per_row(), kFill);
      std::fill_n(scales, count * shape.scale_bytes_per_row(), kFill);
    });
    matrix->rotate_input(factors_, 256, 1);
    bytes_ += static_cast<double>(shape.bytes());
    return matrices_.emplace_back(std::move(matrix)).get();
  }

  Backend& backend_;
  Buffer factors_ = backend_.allocate(kOnCardBytes);
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
  double bytes_ = 0;
  KvShape kv_;
  const Matrix* head_;
  const float* gain_;
  Rows state_, normed_, queries_, keys_, values_, turns_, mixed_, gate_, up_, logits_;
  TopChoices* top_;
  std::vector<std::array<const Matrix*, 7>> layers_;
  std::vector<std::byte*> blocks_;
};

void time_passes(bool on_gpu) {
  rig::put_on_card(kOnCardBytes, kFill);
  const auto backend = on_gpu ? metal::make_backend() : cpu::make_backend(1);
  Pass pass(*backend, on_gpu ? 36 : 1, on_gpu ? 151936 : 1024);
  std::printf("%s reads %.2f GB in a pass.", backend->name().c_str(), pass.bytes() / 1e9);
  if (on_gpu) std::printf(" Its memory is rated at %.0f GB/s.", rig::rated_bandwidth() / 1e9);
  std::puts("\n\n| Rows | ms | GB/s |\n|--:|--:|--:|");
  for (const int rows : {1, 8, 16, kMostRows}) {
    double best = std::numeric_limits<double>::infinity();
    for (int timing = 0; timing < kTimings; ++timing) {
      const double started = steady_ms();
      pass.run(rows);
      best = std::min(best, steady_ms() - started);
    }
    std::printf("| %d | %.2f | %.0f |\n", rows, best, pass.bytes() / best / 1e6);
  }
}

}  // namespace
}  // namespace kapitsa

int main(int count, char** arguments) try {
  kapitsa::time_passes(count < 2 || std::string_view(arguments[1]) != "cpu");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
