// The operations that trained drafters add.
#include <array>

#include "operands.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

TEST(combine_copies_adds_and_multiplies_chosen_rows) {
  for_each_backend([](Backend& backend) {
    Random random(8);
    const std::array<int, 3> chosen = {3, 0, 3};
    for (const int width : kWidths) {
      for (const Combine how : {Combine::kCopy, Combine::kAdd, Combine::kMultiply}) {
        const bool gathers = width % 2 == 1;
        Table from = random_table(random, 4, width);
        const Table before = random_table(random, 3, width + 5);
        Table to = before;
        backend.combine(how, from.rows(), std::span(chosen).first(gathers ? 3 : 0), to.rows(), 2);
        backend.finish();
        for (int row = 0; row < 3; ++row) {
          Vector expected = before.part(row, 0, width + 5);
          for (int i = 0; i < width; ++i) {
            const double value = from.at(gathers ? chosen[row] : row, i);
            double& old = expected[2 + i];
            old = static_cast<float>(how == Combine::kCopy  ? value
                                     : how == Combine::kAdd ? old + value
                                                            : old * value);
          }
          CHECK(to.part(row, 0, width + 5) == expected && to.intact(), "width ", width);
        }
      }
    }
  });
}

TEST(convolving_rows_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(9);
    for (const auto& [groups, group, taps] : {std::array{1, 1, 1}, {45, 3, 4}, {2, 17, 7}}) {
      const int width = groups * group;
      const bool accumulate = taps == 4;
      Table in = random_table(random, 6, width);
      Table base = random_table(random, taps, width);
      Table dynamic = random_table(random, 6, 3 + taps * groups);
      const Table before = random_table(random, 6, width);
      Table out = before;
      backend.convolve_rows({base.rows().data, dynamic.rows(), 3, taps, group, accumulate},
                            in.rows(), out.rows());
      backend.finish();
      for (int row = 0; row < 6; ++row) {
        for (int i = 0; i < width; ++i) {
          double sum = accumulate ? before.at(row, i) : 0;
          double magnitude = std::abs(sum);
          for (int tap = 0; tap < taps && tap <= row; ++tap) {
            const double weight = base.at(tap, i) + dynamic.at(row, 3 + tap * groups + i / group);
            sum += weight * in.at(row - tap, i);
            magnitude += std::abs(weight * in.at(row - tap, i));
          }
          // A term rounds in its weight and its product, and then in each addition.
          CHECK_NEAR(out.at(row, i), sum, (taps + 2) * kRounding * magnitude, "width ", width);
        }
      }
      CHECK(out.intact(), "width ", width);
    }
  });
}

TEST(dense_attention_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(10);
    for (const auto& [rows, heads, size] : {std::array{1, 1, 1}, {35, 3, 5}, {6, 2, 37}}) {
      const int width = heads * size;
      Table in = random_table(random, rows, 3 * width);
      Table bias = random_table(random, heads * rows, rows);
      Table out = random_table(random, rows, width);
      backend.attend_densely(in.rows(), heads, bias.rows().data, out.rows());
      backend.finish();
      // A score's terms add up to at most sqrt(size) + 1, and no value exceeds 1.
      const double drift = (size + 5) * (std::sqrt(size) + 1) + kExpRoundings;
      const double tolerance = 2 * (drift + rows + 1) * kRounding;
      for (int task = 0; task < heads * rows; ++task) {
        const int row = task % rows;
        const int first = task / rows * size;
        Vector sums(size);
        double total = 0;
        for (int key = 0; key < rows; ++key) {
          const double score = dot(in.part(row, first, size), in.part(key, width + first, size));
          const double weight = std::exp(score / std::sqrt(size) + bias.at(task, key));
          total += weight;
          for (int i = 0; i < size; ++i) sums[i] += weight * in.at(key, 2 * width + first + i);
        }
        for (int i = 0; i < size; ++i) {
          CHECK_NEAR(out.at(row, first + i), sums[i] / total, tolerance, rows, " rows");
        }
      }
      CHECK(out.intact(), rows, " rows");
    }
  });
}

// With no finish() between the three, as in a drafter.
TEST(ranked_tokens_are_described_and_embedded) {
  for_each_backend([](Backend& backend) {
    constexpr int kCount = 45;
    constexpr int kRanked = 3 * kCount;
    Random random(11);
    const Weights weights(random, {DType::kF16, 50, 3});
    Table logits = random_table(random, 3, 50, 2);
    Table norm = random_table(random, 2, kRankFeatures);
    Table described = random_table(random, kRanked, kRankFeatures);
    Table embedded = random_table(random, kRanked, 3);
    const Operand<Token> tokens(kRanked);
    const Operand<float> best(kRanked), totals(3);
    const Ranking ranking = {tokens.data(), best.data(), totals.data(), kCount};
    backend.rank(logits.rows(), 50, ranking);
    backend.describe_ranks(ranking, norm.rows().data, norm.rows(1, 1).data, described.rows());
    backend.embed(*weights.load(backend), {tokens.data(), kRanked}, embedded.rows());
    backend.finish();

    for (int row = 0; row < kRanked; ++row) {
      CHECK(embedded.at(row, 2) == weights.at(tokens[row], 2).value, "row ", row);
      const int rank = row % kCount;
      const double logprob = static_cast<double>(best[row]) - totals[row / kCount];
      Vector features = {logprob, std::exp(logprob),
                         static_cast<double>(best[row]) - best[row - rank], rank / (kCount - 1.0),
                         rank == 0 ? 1.0 : 0.0};
      const double mean = std::accumulate(features.begin(), features.end(), 0.0) / kRankFeatures;
      for (double& feature : features) feature -= mean;
      // No feature exceeds 3 deviations. Centring rounds 7 times, the scale 9, and the rest 3.
      const Vector expected = normed(features, norm.rows().data);
      for (int i = 0; i < kRankFeatures; ++i) {
        CHECK_NEAR(described.at(row, i), expected[i] + norm.at(1, i), 3 * (2 * 7 + 12) * kRounding,
                   "row ", row);
      }
    }
    CHECK(described.intact() && embedded.intact(), "");
  });
}

}  // namespace
}  // namespace kapitsa::testing
