// The gated short convolution, against a reference that keeps every row's whole past.
#include "operands.h"

namespace kapitsa::testing {
namespace {

class ConvolutionCheck {
 public:
  ConvolutionCheck(Backend& backend, int channels, int taps)
      : backend_(backend),
        random_(channels),
        weights_(random_.floats(taps * channels)),
        bias_(random_.floats(channels)),
        convolution_{weights_.data(), taps == 3 ? nullptr : bias_.data(), channels, taps},
        all_{2 * convolution_.bytes().state, 2 * convolution_.bytes().record},
        state_(backend.allocate(all_.state)),
        stash_(backend.allocate(all_.stash())),
        past_(taps, Vector(channels)) {}

  void chain(int count) { past_ = pass({{}, 0, nullptr, 0, count}, {}).back(); }
  void flush() { pass({}, {}); }

  // Runs a random tree in two passes, and leaves the path to one of its rows pending.
  void tree(int rows) {
    const KfTree tree = random_.tree(rows, 1);
    const int split = random_.below(rows);
    const auto pasts =
        pass({{}, 0, &tree, split, rows - split}, pass({{}, 0, &tree, 0, split}, {}));
    const KfPath path = path_to(tree, random_.below(rows));
    pending_.assign(path.row, path.row + path.length);
    past_ = pasts[pending_.back()];
  }

 private:
  using Past = std::vector<Vector>;  // of products, oldest first

  // The second of two layers is checked. The first shares its memory, with other inputs.
  std::vector<Past> pass(Segment segment, std::vector<Past> pasts) {
    const int channels = convolution_.channels;
    Table decoy = random_table(random_, segment.count, 3 * channels);
    Table in = random_table(random_, segment.count, 3 * channels);
    Table out = random_table(random_, segment.count, channels);
    segment.recurrent = {state_.get(), stash_.get(), pending_};
    backend_.short_convolution({{}, all_, {&segment, 1}}, convolution_, decoy.rows(), out.rows());
    backend_.short_convolution({convolution_.bytes(), all_, {&segment, 1}}, convolution_, in.rows(),
                               out.rows());
    backend_.finish();
    pending_.clear();

    for (int at = 0; at < segment.count; ++at) {
      const int parent =
          segment.tree != nullptr ? segment.tree->parent[segment.first + at] : at - 1;
      Past past = parent < 0 ? past_ : pasts[parent];
      Vector& product = past.emplace_back(in.part(at, 0, channels));
      for (int c = 0; c < channels; ++c) product[c] *= in.at(at, 2 * channels + c);
      for (int c = 0; c < channels; ++c) compare(out.at(at, c), in.at(at, channels + c), past, c);
      pasts.push_back(std::move(past));
    }
    CHECK(out.intact(), channels, " channels");
    return pasts;
  }

  // Each term is at most 1. It has two products and an addition for each tap, and then the gate.
  void compare(double actual, double gate, const Past& past, int channel) const {
    const auto [weights, bias, channels, taps] = convolution_;
    double sum = bias != nullptr ? bias[channel] : 0;
    for (int tap = 0; tap < taps; ++tap) {
      sum += weights[tap * channels + channel] * past[past.size() - taps + tap][channel];
    }
    CHECK_NEAR(actual, gate * sum, (taps + 3) * (taps + 1) * kRounding, taps, " taps");
  }

  Backend& backend_;
  Random random_;
  Operand<float> weights_, bias_;
  ShortConvolution convolution_;
  RecurrentBytes all_;
  Buffer state_, stash_;
  std::vector<int> pending_;
  Past past_;
};

TEST(the_short_convolution_over_chains_trees_and_pending_paths_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    for (const auto& [channels, taps] : {std::pair(5, 2), {33, 3}, {300, 7}, {16, kMostTaps}}) {
      ConvolutionCheck sequence(backend, channels, taps);
      sequence.tree(9);  // without any history
      sequence.chain(1);
      sequence.chain(17);
      sequence.tree(64);
      sequence.tree(1);
      sequence.flush();
      sequence.tree(17);
      sequence.chain(2);
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
