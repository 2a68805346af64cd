// The best tokens of a row of logits.
#include <limits>

#include "operands.h"

namespace kapitsa::testing {
namespace {

void check_top_choices(const Table& logits, int row, int width, const TopChoices& top) {
  const std::vector<Token> order = best_first(logits.part(row, 0, width));
  for (int place = 0; place < kTopChoices; ++place) {
    const Token token = place < width ? order[place] : kNoToken;
    CHECK(top.token[place] == token, "width ", width, " place ", place);
    CHECK(token == kNoToken || top.logit[place] == logits.at(row, token), "width ", width);
  }
  const double highest = logits.at(row, order[0]);
  double total = 0;
  for (const Token token : order) total += std::exp(logits.at(row, token) - highest);
  const double expected = highest + std::log(total);
  // The sum's relative error is the logarithm's absolute one. That rounds twice, and the result
  // once.
  const double roundings = width + kExpRoundings + 2 * std::log(total) + std::abs(expected);
  CHECK_NEAR(top.log_total, expected, roundings * kRounding, "width ", width);
}

TEST(top_choices_give_ties_to_the_lowest_token) {
  for_each_backend([](Backend& backend) {
    Random random(4);
    for (const int width : kWidths) {
      std::vector<float> values;
      for (const int levels : {1, 3, 40, 5000}) {  // from all equal to hardly any ties
        for (int i = 0; i < width; ++i) values.push_back(random.below(levels) / 8.0F - 100);
      }
      Table logits(values, width);
      const Operand<TopChoices> top(4);
      backend.top_choices(logits.rows(), width, top.data());
      backend.finish();
      for (int row = 0; row < 4; ++row) check_top_choices(logits, row, width, top[row]);
    }
  });
}

// Equal logits lie far apart, and the best ones beyond the tokens that may be ranked.
TEST(a_ranking_takes_only_the_first_choices) {
  for_each_backend([](Backend& backend) {
    Random random(6);
    for (const auto& [choices, count] : {std::pair{3, 5}, {1025, 1}, {35001, kMostRanks}}) {
      std::vector<float> values(choices + 9, 90);
      for (float& value : std::span(values).first(choices)) value = random.below(3000) / 64.0F;
      Table logits(values, choices + 9);
      const Operand<Token> tokens(count);
      const Operand<float> results(count + 1);
      const Operand<TopChoices> top(1);
      backend.rank(logits.rows(), choices, {tokens.data(), results.data(), &results[count], count});
      backend.top_choices(logits.rows(), choices, top.data());
      backend.finish();

      std::vector<Token> order = best_first(logits.part(0, 0, choices));
      double total = 0;
      for (const Token token : order) total += std::exp(static_cast<double>(values[token]));
      order.resize(count, kNoToken);
      for (int place = 0; place < count; ++place) {
        CHECK(tokens[place] == order[place], "place ", place, " of ", choices);
        CHECK(place >= choices || results[place] == values[order[place]], "place ", place);
      }
      // As in check_top_choices, where neither logarithm exceeds this one.
      const double roundings = choices + kExpRoundings + 3 * std::log(total);
      CHECK_NEAR(results[count], std::log(total), roundings * kRounding, choices, " choices");
      CHECK(top[0].token[0] == order[0] && top[0].log_total > 90, choices, " choices");
    }
  });
}

TEST(top_choices_report_a_logit_that_is_not_finite) {
  using Limits = std::numeric_limits<float>;
  for_each_backend([](Backend& backend) {
    Random random(5);
    for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
      for (int at = 0; at < 37; ++at) {
        const Operand logits(random.floats(37));
        logits[at] = bad;
        const Operand<TopChoices> result(1);
        backend.top_choices({logits.data(), 1, 37}, 37, result.data());
        backend.finish();
        const TopChoices& top = result[0];
        CHECK(std::isnan(top.log_total), bad, " at ", at);
        for (const Token token : top.token) CHECK(token >= kNoToken && token < 37, bad, " at ", at);
      }
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
