// host MODEL_FILE ID: prints the token's bytes and the device, through a moved Llm.
#include <kapitsa/kapitsa.h>
#include <kapitsa/llm.h>

#include <iostream>
#include <string>
#include <utility>

#if __has_include("engine/engine.h")
#error "Kapitsa's internal headers are visible to its host"
#endif

int main(int /*argc*/, char** argv) {
  kapitsa::Llm first(argv[1], {.device = "cpu", .threads = 1});
  const kapitsa::Llm llm = std::move(first);
  try {
    std::cout << llm.token_bytes(std::stoi(argv[2])) << '|' << llm.device();
  } catch (const kapitsa::Error& error) {
    std::cout << error.what();
  }
}
