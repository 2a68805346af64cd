// Asks llama.cpp what its own tools do not tell.
//
//   peer_probe MODEL THREADS load                      the seconds until it is ready to decode
//   peer_probe MODEL THREADS logits IDS OUT            writes the logits after each 32-bit id
//   peer_probe MODEL THREADS pass ROWS CONTEXT COUNT   the median milliseconds of a pass, with
//                                                      flash attention on or off: the faster
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Context = std::unique_ptr<llama_context, decltype(&llama_free)>;

double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Probe {
  llama_model* model;
  int threads;

  int vocabulary() const { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

  Context open(int size, llama_flash_attn_type flash = LLAMA_FLASH_ATTN_TYPE_AUTO) const {
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = threads;
    settings.n_ctx = settings.n_batch = size;
    settings.flash_attn_type = flash;
    Context context(llama_init_from_model(model, settings), llama_free);
    if (!context) throw std::runtime_error("no context");
    return context;
  }

  static void decode(const Context& context, std::vector<llama_token> tokens, bool all_logits) {
    std::vector<int8_t> wanted(tokens.size(), 1);
    llama_batch batch = llama_batch_get_one(tokens.data(), static_cast<int32_t>(tokens.size()));
    if (all_logits) batch.logits = wanted.data();
    if (llama_decode(context.get(), batch) != 0) throw std::runtime_error("decoding failed");
    llama_synchronize(context.get());
  }

  void write_logits(const std::string& ids, const std::string& logits) const {
    std::vector<llama_token> tokens;
    std::ifstream in(ids, std::ios::binary);
    for (llama_token id = 0; in.read(reinterpret_cast<char*>(&id), sizeof id);)
      tokens.push_back(id);
    const Context context = open(2048);
    decode(context, tokens, true);
    std::ofstream(logits, std::ios::binary)
        .write(reinterpret_cast<const char*>(llama_get_logits(context.get())),
               static_cast<std::streamsize>(sizeof(float) * vocabulary() * tokens.size()));
  }

  double pass_ms(int rows, int history, int count, llama_flash_attn_type flash) const {
    std::mt19937 dice(0);
    const auto some = [&](int size) {
      std::vector<llama_token> tokens(size);
      for (llama_token& token : tokens) token = static_cast<llama_token>(dice() % vocabulary());
      return tokens;
    };
    const Context context = open(512, flash);
    decode(context, some(history), false);
    decode(context, some(rows), true);
    std::vector<double> times(count);
    for (double& time : times) {
      const double started = seconds();
      decode(context, some(rows), true);
      time = 1000 * (seconds() - started);
    }
    std::ranges::sort(times);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
  }
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  llama_backend_init();
  const double started = seconds();
  const Probe probe = {
      llama_model_load_from_file(words.at(0).c_str(), llama_model_default_params()),
      std::stoi(words.at(1))};
  if (probe.model == nullptr) return 1;

  if (words.at(2) == "load") {
    const Context context = probe.open(256);  // it is spared all but a token amount of cache
    std::cout << seconds() - started;
  } else if (words.at(2) == "logits") {
    probe.write_logits(words.at(3), words.at(4));
  } else {
    const auto time = [&](llama_flash_attn_type flash) {
      return probe.pass_ms(std::stoi(words.at(3)), std::stoi(words.at(4)), std::stoi(words.at(5)),
                           flash);
    };
    std::cout << std::min(time(LLAMA_FLASH_ATTN_TYPE_ENABLED),
                          time(LLAMA_FLASH_ATTN_TYPE_DISABLED));
  }
  llama_model_free(probe.model);
}
