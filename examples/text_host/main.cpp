// text_host MODEL_FILE TEXT
//
// Continues the text for up to 32 greedy tokens. The tokenizer comes out of MODEL_FILE, and
// PyTorch's C++ tokenizers library runs it. As in any raw prompt, a special token's name is that
// token.
#include <kapitsa/llm.h>
#include <pytorch/tokenizers/hf_tokenizer.h>
#include <zlib.h>

#include <cstdio>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

std::string inflated(std::string_view packed) {
  // zlib does not store the size. A real tokenizer.json shrinks to about a quarter.
  for (size_t factor = 8; factor <= 64; factor *= 2) {
    std::string text(factor * packed.size(), '\0');
    uLongf size = text.size();
    if (uncompress(reinterpret_cast<Bytef*>(text.data()), &size,
                   reinterpret_cast<const Bytef*>(packed.data()), packed.size()) == Z_OK) {
      return text.substr(0, size);
    }
  }
  throw std::runtime_error("the model's tokenizer is missing or damaged");
}

// The library reads only from a path, so it gets that of a temporary file.
void load(tokenizers::HFTokenizer& tokenizer, const std::string& json) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::tmpfile(), std::fclose);
  require(file && std::fwrite(json.data(), 1, json.size(), file.get()) == json.size() &&
              std::fseek(file.get(), 0, SEEK_SET) == 0,
          "cannot write a temporary file");
  require(tokenizer.load("/dev/fd/" + std::to_string(fileno(file.get()))) == tokenizers::Error::Ok,
          "the library cannot read this model's tokenizer");
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) {
    std::cerr << "usage: text_host MODEL_FILE TEXT\n";
    return 2;
  }
  kapitsa::Llm llm(argv[1]);
  tokenizers::HFTokenizer tokenizer;
  load(tokenizer, inflated(llm.tokenizer_zlib()));
  const auto ids = tokenizer.encode(argv[2], /*bos=*/0, /*eos=*/0);
  require(ids.ok(), "the library cannot tokenize this text");
  std::cerr << "ids:";
  for (const auto id : *ids) std::cerr << ' ' << id;
  std::cerr << '\n';

  llm.add(std::vector<kapitsa::Token>(ids->begin(), ids->end()), {.max_tokens = 32});
  while (llm.busy()) {
    for (const kapitsa::Chunk& chunk : llm.step()) {
      std::cout << chunk.text << std::flush;
      if (chunk.finish == kapitsa::FinishReason::kFailed) throw std::runtime_error(chunk.error);
    }
  }
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "text_host: " << error.what() << '\n';
  return 1;
}
