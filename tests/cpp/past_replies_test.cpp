#include "draft/past_replies.h"

#include <numeric>

#include "harness.h"

namespace kapitsa::testing {
namespace {

// Texts in which no token comes twice.
std::vector<Token> counting_text(int number) {
  std::vector<Token> tokens(1000);
  std::iota(tokens.begin(), tokens.end(), 1000 * number);
  return tokens;
}

TEST(past_replies_give_way_oldest_first_and_stay_in_their_scope) {
  constexpr int kTexts = 600;  // over twice what fits
  constexpr int kPrompt = 100;
  PastReplies past;
  for (int text = 0; text < kTexts; ++text) past.add(text % 2, counting_text(text), kPrompt);
  const auto find = [&](int scope, int text, int length) {
    std::vector<SuffixIndex::Match> matches;
    past.find(scope, std::span<const Token>(counting_text(text)).first(length), matches);
    return matches;
  };
  for (int text = kTexts - 250; text < kTexts; ++text) {
    for (const int length : {kPrompt, 999}) {
      const auto matches = find(text % 2, text, length);
      CHECK(matches.size() == 1 && matches[0].next == 1000 * text + length &&
                matches[0].length == SuffixIndex::kLongestMatch,
            "text ", text, " at ", length);
      CHECK(find(1 - text % 2, text, length).empty(), "in another scope, text ", text);
    }
    CHECK(find(text % 2, text, kPrompt - 1).empty(), "in the prompt of text ", text);
  }
  for (int text = 0; text < 300; ++text) CHECK(find(text % 2, text, 999).empty(), "text ", text);
}

}  // namespace
}  // namespace kapitsa::testing
