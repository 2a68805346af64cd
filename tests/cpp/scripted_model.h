// A model whose choices come from a function, for running the real engine on a simulated machine.
// The planner's tests use it.
#pragma once

#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>

#include "model/model.h"

namespace kapitsa::testing {

// It computes nothing, and serves greedy decoding of one sequence.
class ScriptedBackend final : public Backend {
 public:
  std::function<void(const Segment&)> on_pass;  // where the clock is charged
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
    return model;
  }

  void store_kv(const KvLayer& cache, Rows, Rows, const Rotary&) override {
    segment_ = cache.segments[0];
    on_pass(segment_);
  }
  void top_choices(Rows logits, int, TopChoices* out) override {
    const int first = segment_.first + segment_.count - logits.count;
    for (int row = 0; row < logits.count; ++row) out[row] = choices(segment_, first + row);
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
  Segment segment_;
};

// Choices of which only the first is a token.
inline TopChoices only(Token token) {
  TopChoices top = {};
  std::ranges::fill(top.token, kNoToken);
  top.token[0] = token;
  return top;
}

}  // namespace kapitsa::testing
