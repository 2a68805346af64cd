// The text drafter's lookups in a vocabulary, against a scan of it.
#include "draft/text/text_encoder.h"

#include <algorithm>
#include <string>

#include "harness.h"

namespace kapitsa::testing {
namespace {

// With empty tokens, repeated ones, and many that extend one another.
std::vector<std::string> random_tokens() {
  Random random(1);
  std::vector<std::string> tokens(256);
  for (std::string& token : tokens) {
    for (int length = random.below(6); length > 0; --length) token += "ab\xff"[random.below(3)];
  }
  return tokens;
}

TEST(a_whole_word_is_the_last_token_that_spells_it) {
  const std::vector<std::string> tokens = random_tokens();
  const Vocabulary vocabulary(Vocabulary::store(tokens));
  const TextEncoder encoder(vocabulary, count_of(tokens));
  for (const std::string& word : tokens) {
    if (word.empty()) continue;
    std::vector<Token> found;
    encoder.encode_word(word, found);
    const auto last = tokens.rend() - std::find(tokens.rbegin(), tokens.rend(), word) - 1;
    CHECK(found == std::vector{static_cast<Token>(last)}, word);
  }
  std::vector<Token> found;
  encoder.encode_word("c", found);
  CHECK(found == std::vector{kNoToken}, found.size());
}

TEST(the_prefix_index_finds_each_token_that_goes_on_beyond_a_start) {
  const std::vector<std::string> tokens = random_tokens();
  const Vocabulary vocabulary(Vocabulary::store(tokens));
  const PrefixIndex index(vocabulary, count_of(tokens));
  for (Token first = 0; first < count_of(tokens); ++first) {
    for (const char* rest : {"", "a", "b\xff"}) {
      const std::string start = tokens[first] + rest;
      std::vector<Token> expected;
      for (Token token = 0; token < count_of(tokens); ++token) {
        if (tokens[token].starts_with(start) && tokens[token] != start) expected.push_back(token);
      }
      CHECK(std::ranges::is_permutation(index.longer_than(start, first), expected), start);
    }
  }
}

}  // namespace
}  // namespace kapitsa::testing
