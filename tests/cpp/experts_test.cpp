// Routing among experts. Each expert alone is three products and a gate, which have their own
// tests.
#include <array>

#include "operands.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

constexpr int kExperts = 7;
constexpr int kHidden = 45;
constexpr int kWidth = 37;  // no whole number of panels, so experts start inside one unless padded

struct Stacks {
  Stacks(Random& random, DType type)
      : gate(random, {type, kExperts * kWidth, kHidden}),
        up(random, {type, kExperts * kWidth, kHidden}),
        down(random, {type, kExperts * kHidden, kWidth}) {}

  // One expert's output for one row, from matrices of its own.
  Vector alone(Backend& backend, int expert, Rows in) const {
    const auto product = [&](const Weights& stack, int outputs, Rows from) {
      Table out(std::vector<float>(outputs), outputs);
      const auto matrix = stack.load(backend, expert * outputs, outputs, 1);
      backend.project(from, std::array{Projection{matrix.get(), nullptr, out.rows()}});
      backend.finish();
      return out;
    };
    Table inner = product(gate, kWidth, in);
    Table factor = product(up, kWidth, in);
    backend.glu({}, inner.rows(), factor.rows());
    return product(down, kHidden, inner.rows()).part(0, 0, kHidden);
  }

  Weights gate, up, down;
};

// The chosen experts and their weights.
std::vector<std::pair<int, double>> route(const Vector& scores, int used, bool renormalize) {
  const std::vector<int> order = best_first(scores);
  double total = 0;
  for (const int expert : std::span(order).first(renormalize ? used : kExperts)) {
    total += std::exp(scores[expert]);
  }
  std::vector<std::pair<int, double>> chosen(used);
  for (int place = 0; place < used; ++place) {
    chosen[place] = {order[place], std::exp(scores[order[place]]) / total};
  }
  return chosen;
}

void check_experts(Backend& backend, DType type, int rows, int used, bool renormalize) {
  Random random(rows);
  const Stacks stacks(random, type);
  Table in = random_table(random, rows, kHidden);
  std::vector<float> values(rows * kExperts);
  for (float& score : values) score = 100 + random.below(4) / 2.0F;  // ties, and too large for exp
  Table scores(values, kExperts);
  const Table before = random_table(random, rows, kHidden);
  Table out = before;
  const auto gate = stacks.gate.load(backend, kExperts);
  const auto up = stacks.up.load(backend, kExperts);
  const auto down = stacks.down.load(backend, kExperts);
  backend.add_experts({gate.get(), up.get(), down.get(), used, renormalize}, in.rows(),
                      scores.rows(), out.rows());
  backend.finish();

  // A weight is an exp over a sum of them. Then come its product, and an addition for each expert.
  const double error = (2 * kExpRoundings + kExperts + used + 1) * kRounding;
  for (int row = 0; row < rows; ++row) {
    Vector sums = before.part(row, 0, kHidden);
    Vector magnitudes(kHidden);
    std::ranges::transform(sums, magnitudes.begin(), [](double x) { return std::abs(x); });
    for (const auto& [expert, weight] : route(scores.part(row, 0, kExperts), used, renormalize)) {
      const Vector output = stacks.alone(backend, expert, in.rows(row, 1));
      for (int i = 0; i < kHidden; ++i) {
        sums[i] += weight * output[i];
        magnitudes[i] += weight * std::abs(output[i]);
      }
    }
    for (int i = 0; i < kHidden; ++i) {
      CHECK_NEAR(out.at(row, i), sums[i], error * magnitudes[i], dtype_name(type), " row ", row,
                 " of ", rows, " with ", used, " experts");
    }
  }
  CHECK(out.intact(), dtype_name(type));
}

TEST(experts_match_the_reference_with_ties_going_to_the_lowest) {
  for_each_backend([](Backend& backend) {
    for (const DType type : weight_types()) check_experts(backend, type, 3, 2, true);
    check_experts(backend, DType::kF32, 1, 1, false);
    check_experts(backend, DType::kQ4, 23, 3, false);
    check_experts(backend, DType::kBF16, 4, kExperts, true);
  });
}

}  // namespace
}  // namespace kapitsa::testing
