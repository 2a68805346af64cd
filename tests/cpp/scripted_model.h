// A model whose choices come from a function, for running the real engine on a simulated machine.
// The planner's tests use it.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "model/model.h"

namespace kapitsa::testing {

// It computes nothing, and serves greedy decoding.
class ScriptedBackend final : public Backend {
 public:
  std::function<void(const Segment&)> on_pass;  // with the first; where the clock is charged
  int rows = 0;                                 // of the whole pass
  std::function<TopChoices(const Segment&, int row)> choices;

  // One layer of the least size, for this backend to run.
  static std::shared_ptr<Model> model(int vocabulary, Vocabulary spellings = {}) {
    const Linear one = {std::make_shared<Matrix>(MatrixShape{DType::kF32, 1, 1})};
    auto model = std::make_shared<Model>();
    model->spec.hidden = 1;
    model->spec.vocabulary = vocabulary;
    model->spec.context = 1 << 16;
    model->vocabulary = std::move(spellings);
    model->rope_tables.resize(1);
    model->kv_groups = {{{1, 1, 1}}};
    model->embedding = one.matrix;
    model->head = one;
    Attention attention;
    attention.query = attention.key = attention.value = attention.out = one;
    model->layers.push_back({.mixer = attention, .feed_forward = FeedForward{one, one, one}});
    static const float kGain = 1;  // a layer without one would be taken to have several streams
    model->layers[0].mixer_gain = model->layers[0].feed_forward_gain = model->final_gain = &kGain;
    return model;
  }

  void store_kv(const KvLayer& cache, Rows keys, Rows, const Rotary&) override {
    rows = keys.count;
    segments_.assign(cache.segments.begin(), cache.segments.end());
    on_pass(segments_[0]);
  }
  void top_choices(Rows logits, int, TopChoices* out) override {
    int left = logits.count;  // the last rows of the pass
    for (auto segment = segments_.rbegin(); left > 0; ++segment) {
      for (int row = segment->count - 1; row >= 0 && left > 0; --row) {
        out[--left] = choices(*segment, segment->first + row);
      }
    }
  }
  void accept(const KfTree& tree, Rows, const TopChoices* top, const Draw&, KfPath* out) override {
    *out = kf_accept(tree, [top](int row) { return top[row].token[0]; });
  }

  std::string name() const override { return "scripted"; }
  RowCounts row_counts(bool) const override { return RowCounts::all_up_to(kMaxTreeRows); }
  Buffer allocate(size_t bytes) override {
    return {static_cast<std::byte*>(std::calloc(bytes, 1)), std::free};
  }
  size_t kv_block_bytes(KvShape) const override { return 1; }
  RecurrentBytes delta_bytes(DeltaShape) const override { return {}; }
  std::unique_ptr<Matrix> load_matrix(MatrixShape, int, const RowReader&) override { return {}; }

  void embed(const Matrix&, std::span<const Token>, Rows) override {}
  void rms_norm(Rows, const float*, float, Rows) override {}
  void project(Rows, std::span<const Projection>) override {}
  void scale(Rows, float, Rows, bool) override {}
  void glu(const Activation&, Rows, Rows) override {}
  void soft_cap(Rows, float) override {}
  void sigmoid_gate(Rows, Rows) override {}
  void add_gated(Rows, Rows, Rows) override {}
  void add_experts(const Experts&, Rows, Rows, Rows) override {}
  void short_convolution(const RecurrentLayer&, const ShortConvolution&, Rows, Rows) override {}
  void delta(const DeltaLayer&, const DeltaWeights&, const DeltaInputs&, Rows) override {}
  void attend(const KvLayer&, Rows, const Rotary&, Rows) override {}
  void compact_kv(KvShape, std::span<std::byte* const>, const CompactionPlan&) override {}
  void read_kv(KvShape, std::span<std::byte* const>, int, uint16_t*) override {}
  void rank(Rows, int, const Ranking&) override {}
  void combine(Combine, Rows, std::span<const int>, Rows, int) override {}
  void convolve_rows(const RowConvolution&, Rows, Rows) override {}
  void attend_densely(Rows, int, const float*, Rows) override {}
  void describe_ranks(const Ranking&, const float*, const float*, Rows) override {}
  void finish() override {}

 private:
  std::vector<Segment> segments_;
};

// Choices of which only the first is a token.
inline TopChoices only(Token token) {
  TopChoices top = {};
  std::ranges::fill(top.token, kNoToken);
  top.token[0] = token;
  return top;
}

}  // namespace kapitsa::testing
