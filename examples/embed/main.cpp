// embed MODEL_FILE ID...
//
// Prints the 32 greedy tokens that follow the ids, as text. `kapitsa convert` writes MODEL_FILE.
#include <kapitsa/llm.h>

#include <charconv>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

kapitsa::Token parse_id(const char* text) {
  const char* end = text + std::strlen(text);
  kapitsa::Token id = 0;
  const auto [stop, error] = std::from_chars(text, end, id);
  if (error != std::errc() || stop != end) {
    throw std::invalid_argument("'" + std::string(text) + "' is not a token id");
  }
  return id;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::cerr << "usage: embed MODEL_FILE ID...\n";
    return 2;
  }
  std::vector<kapitsa::Token> prompt;
  for (int at = 2; at < argc; ++at) prompt.push_back(parse_id(argv[at]));

  kapitsa::Llm llm(argv[1]);
  llm.add(prompt, {.max_tokens = 32, .ignore_eos = true});
  while (llm.busy()) {
    for (const kapitsa::Chunk& chunk : llm.step()) {
      std::cout << chunk.text << std::flush;
      if (chunk.finish == kapitsa::FinishReason::kFailed) throw std::runtime_error(chunk.error);
    }
  }
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "embed: " << error.what() << '\n';
  return 1;
}
