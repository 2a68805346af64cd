// The best tokens of a row of logits.
#include <array>
#include <limits>

#include "operands.h"

namespace kapitsa::testing {
namespace {

void check_top_choices(const Table& logits, int row, int width, const TopChoices& top) {
  std::vector<Token> order(width);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Token id) { return std::pair(-logits.at(row, id), id); });
  for (int place = 0; place < kTopChoices; ++place) {
    const Token token = place < width ? order[place] : kNoToken;
    CHECK(top.token[place] == token, "width ", width, " place ", place);
    CHECK(token == kNoToken || top.logit[place] == logits.at(row, token), "width ", width);
  }
  const double highest = logits.at(row, order[0]);
  double total = 0;
  for (const Token token : order) total += std::exp(logits.at(row, token) - highest);
  const double expected = highest + std::log(total);
  const double roundings = width + kExpRoundings + 2 * std::log(total) + std::abs(expected);
  CHECK_NEAR(top.log_total, expected, roundings * kRounding, "width ", width);
}

TEST(top_choices_give_ties_to_the_lowest_token) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    Random random(4);
    for (const int width : kWidths) {
      std::vector<float> values;
      for (const int levels : {1, 3, 40, 5000}) {  // from all equal to hardly any ties
        for (int i = 0; i < width; ++i) values.push_back(random.below(levels) / 8.0F - 100);
      }
      Table logits(values, width);
      std::array<TopChoices, 4> top = {};
      backend->top_choices(logits.rows(), width, top.data());
      backend->finish();
      for (int row = 0; row < 4; ++row) check_top_choices(logits, row, width, top[row]);
    }
  });
}

TEST(top_choices_report_a_logit_that_is_not_finite) {
  using Limits = std::numeric_limits<float>;
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(1, isa);
    Random random(5);
    for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
      for (int at = 0; at < 37; ++at) {
        std::vector<float> logits = random.floats(37);
        logits[at] = bad;
        TopChoices top = {};
        backend->top_choices({logits.data(), 1, 37}, 37, &top);
        backend->finish();
        CHECK(std::isnan(top.log_total), bad, " at ", at);
        for (const Token token : top.token) CHECK(token >= kNoToken && token < 37, bad, " at ", at);
      }
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
