// LiLiCorr: a small transformer looks at the whole lattice of each depth's best tokens, and gives
// each an incoming and an outgoing vector. A step from parent to child scores the cosine between
// them. The backbone's logits choose the candidates and describe them, but add nothing to a score.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <string>
#include <vector>

#include "base/check.h"
#include "draft/block/read_out.h"

namespace kapitsa {
namespace {

struct LatticeLayer {
  const float* attention_gain;
  Linear attention_in, attention_out;
  const float* feed_forward_gain;
  Linear up, down;
};

struct Lattice final : ReadOutWeights {
  int children = 0;
  int heads = 0;
  float norm_epsilon = 0;
  float length_epsilon = 0;
  float scale = 0;

  Linear token;  // none if the embedding has the lattice's width
  Linear hidden;
  const float* feature_gain = nullptr;
  const float* feature_bias = nullptr;
  Linear feature_up, feature_down;
  Rows places = {};  // for each candidate: its depth's embedding plus its rank's
  const float* attention_bias = nullptr;
  std::vector<LatticeLayer> layers;
  const float* final_gain = nullptr;

  Linear context;
  const float* context_gain = nullptr;
  Linear factor, outgoing, incoming, start;

  std::unique_ptr<ReadOut> open(Backend& backend) const override;
};

class LiLiCorr final : public ReadOut {
 public:
  LiLiCorr(const Lattice& lattice, Backend& backend)
      : lattice_(lattice),
        backend_(backend),
        depths_(lattice.places.count),
        zeros_(lattice.places.count) {
    for (int row = 0; row < count_of(depths_); ++row) depths_[row] = row / lattice.children;
  }

  void begin(const Block& block) override {
    const Rows state = describe_candidates(block);
    for (const LatticeLayer& layer : lattice_.layers) {
      const Rows in = wide_.project(layer.attention_in, normed(state, layer.attention_gain));
      const Rows mixed = narrow_.rows(state.count, state.width);
      backend_.attend_densely(in, lattice_.heads, lattice_.attention_bias, mixed);
      project(backend_, layer.attention_out, mixed, state, true);
      add_feed_forward(layer.up, layer.down, normed(state, layer.feed_forward_gain), state);
    }

    const Rows anchor = anchor_.normed(narrow_.project(lattice_.context, block.context),
                                       lattice_.context_gain, lattice_.norm_epsilon);
    const Rows own = normed(state, lattice_.final_gain);
    const Rows joined = wide_.rows(state.count, 3 * state.width);
    backend_.combine(Combine::kCopy, own, {}, joined, 0);
    backend_.combine(Combine::kCopy, anchor, zeros_, joined, state.width);
    backend_.combine(Combine::kCopy, own, {}, joined, 2 * state.width);
    backend_.combine(Combine::kMultiply, anchor, zeros_, joined, 2 * state.width);
    const Rows factors = narrow_.project(lattice_.factor, joined);
    backend_.sigmoid_gate(factors, factors);
    outgoing_rows_ = outgoing_.project(lattice_.outgoing, factors);
    incoming_rows_ = incoming_.project(lattice_.incoming, factors);
    start_row_ = start_.project(lattice_.start, anchor);
  }

  void expand(const Block& block, const Expansion& expansion) override {
    const int children = lattice_.children;
    for (const int node : expansion.nodes) {
      const Candidate& parent = expansion.candidates[node];
      const float* from = start_row_.data;
      if (parent.depth > 0) {
        const std::span<const Token> known = shortlist_[parent.depth - 1].tokens;
        const auto rank = static_cast<int>(std::ranges::find(known, parent.token) - known.begin());
        if (rank == children) continue;  // another drafter's guess, which is not in the lattice
        from = row_of(outgoing_rows_, (parent.depth - 1) * children + rank);
      }
      const float scale = lattice_.scale / length(from);
      std::array<float, kMostRanks> scores = {};
      for (int child = 0; child < children; ++child) {
        const float* to = row_of(incoming_rows_, parent.depth * children + child);
        scores[child] = scale * dot(from, to) / length(to);
      }
      offer_among(block, expansion, node, shortlist_[parent.depth].tokens,
                  std::span(scores).first(children));
    }
  }

 private:
  Rows describe_candidates(const Block& block) {
    const Ranking& ranking = shortlist_.rank(block.logits);
    const int count = lattice_.places.count;
    const std::span<const Token> tokens(ranking.tokens, count);
    const Rows state =
        lattice_.token.matrix
            ? state_.project(lattice_.token, wide_.embedded(*block.embedding, tokens))
            : state_.embedded(*block.embedding, tokens);
    backend_.combine(Combine::kAdd, narrow_.project(lattice_.hidden, block.hidden), depths_, state,
                     0);
    const Rows features = narrow_.rows(count, kRankFeatures);
    backend_.describe_ranks(ranking, lattice_.feature_gain, lattice_.feature_bias, features);
    add_feed_forward(lattice_.feature_up, lattice_.feature_down, features, state);
    backend_.combine(Combine::kAdd, lattice_.places, {}, state, 0);
    return state;
  }

  void add_feed_forward(const Linear& up, const Linear& down, Rows in, Rows state) {
    const Rows wide = wide_.project(up, in);
    backend_.sigmoid_gate(wide, wide);
    project(backend_, down, wide, state, true);
  }

  Rows normed(Rows in, const float* gain) {
    return normed_.normed(in, gain, lattice_.norm_epsilon);
  }

  float dot(const float* a, const float* b) const {
    return std::inner_product(a, a + start_row_.width, b, 0.0F);
  }

  float length(const float* a) const {
    return std::max(std::sqrt(dot(a, a)), lattice_.length_epsilon);
  }

  const Lattice& lattice_;
  Backend& backend_;
  std::vector<int> depths_;  // of each candidate
  std::vector<int> zeros_;
  Shortlist shortlist_{backend_, lattice_.children};
  Scratch state_{backend_}, normed_{backend_}, narrow_{backend_}, wide_{backend_},
      anchor_{backend_};
  Scratch outgoing_{backend_}, incoming_{backend_}, start_{backend_};
  Rows outgoing_rows_ = {}, incoming_rows_ = {}, start_row_ = {};
};

std::unique_ptr<ReadOut> Lattice::open(Backend& backend) const {
  return std::make_unique<LiLiCorr>(*this, backend);
}

}  // namespace

std::unique_ptr<ReadOutWeights> load_lilicorr(TensorSource& source, NamedIntegers& settings,
                                              const BlockShape& shape) {
  require(shape.scored == shape.vocabulary, "LiLiCorr with a reduced vocabulary is not supported");
  auto owner = std::make_unique<Lattice>();
  Lattice& lattice = *owner;
  const int width = settings.take("width", 1, 1 << 17);
  const int feed_forward = settings.take("feed_forward", 1, 1 << 20);
  const int factors = settings.take("factors", 1, 1 << 17);
  const int layers = settings.take("layers", 0, 64);
  lattice.children = settings.take("children", 1, std::min(kMostRanks, shape.scored));
  lattice.heads = settings.take("heads", 1, 1 << 10);
  require(width % lattice.heads == 0, "a lattice of width ", width, " cannot have ", lattice.heads,
          " heads");
  const auto linear = [&](const std::string& name, int rows, int cols) {
    return source.linear("lattice." + name, rows, cols);
  };
  const auto vector = [&](const std::string& name, int64_t size) {
    return source.vector("lattice." + name, size);
  };

  lattice.norm_epsilon = source.floats("norm_epsilon", 1)[0];
  lattice.length_epsilon = source.floats("lattice.length_epsilon", 1)[0];
  lattice.scale = source.floats("lattice.scale", 1)[0];
  if (width != shape.hidden) lattice.token = linear("token", width, shape.hidden);
  lattice.hidden = linear("hidden", width, shape.hidden);
  lattice.feature_gain = vector("feature_norm", kRankFeatures);
  lattice.feature_bias = vector("feature_norm.bias", kRankFeatures);
  lattice.feature_up = linear("feature_up", width, kRankFeatures);
  lattice.feature_down = linear("feature_down", width, width);
  const int count = shape.slots * lattice.children;
  lattice.places = {vector("places", int64_t{count} * width), count, width};
  lattice.attention_bias = vector("attention_bias", int64_t{lattice.heads} * count * count);
  for (int index = 0; index < layers; ++index) {
    const std::string at = "layers." + std::to_string(index) + ".";
    lattice.layers.push_back({.attention_gain = vector(at + "attention_norm", width),
                              .attention_in = linear(at + "attention_in", 3 * width, width),
                              .attention_out = linear(at + "attention_out", width, width),
                              .feed_forward_gain = vector(at + "feed_forward_norm", width),
                              .up = linear(at + "up", feed_forward, width),
                              .down = linear(at + "down", width, feed_forward)});
  }
  lattice.final_gain = vector("final_norm", width);
  lattice.context = linear("context", width, shape.hidden);
  lattice.context_gain = vector("context_norm", width);
  lattice.factor = linear("factor", width, 3 * width);
  lattice.outgoing = linear("outgoing", factors, width);
  lattice.incoming = linear("incoming", factors, width);
  lattice.start = linear("start", factors, width);
  return owner;
}

}  // namespace kapitsa
