// Asks llama.cpp what its own tools do not tell.
//
//   peer_probe MODEL THREADS load                      the seconds until it is ready to decode
//   peer_probe MODEL THREADS logits IDS OUT            writes the logits after each 32-bit id
//   peer_probe MODEL THREADS pass ROWS CONTEXT COUNT   the median milliseconds of a pass, with
//                                                      flash attention on or off: the faster
//   peer_probe MODEL THREADS follow FLASH SIZE         answers lines of "KEEP ROWS COUNT ALL": cuts
//                                                      its text to KEEP tokens, and times COUNT
//                                                      passes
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
  std::mt19937 dice{0};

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

  double median_ms(const Context& context, int rows, int count, bool all_logits) {
    std::vector<double> times(count);
    for (double& time : times) {
      std::vector<llama_token> tokens(rows);
      for (llama_token& token : tokens) token = static_cast<llama_token>(dice() % vocabulary());
      const double started = seconds();
      decode(context, tokens, all_logits);
      time = 1000 * (seconds() - started);
    }
    std::ranges::sort(times);
    return (times[(count - 1) / 2] + times[count / 2]) / 2;
  }

  double pass_ms(int rows, int history, int count, llama_flash_attn_type flash) {
    const Context context = open(512, flash);
    median_ms(context, history, 1, false);
    median_ms(context, rows, 1, true);
    return median_ms(context, rows, count, true);
  }

  void follow(bool flash, int size) {
    const Context context =
        open(size, flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED);
    for (int keep = 0, rows = 0, count = 0, all = 0; std::cin >> keep >> rows >> count >> all;) {
      llama_memory_seq_rm(llama_get_memory(context.get()), 0, keep, -1);
      std::cout << median_ms(context, rows, count, all != 0) << std::endl;
    }
  }
};

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  llama_backend_init();
  const double started = seconds();
  Probe probe = {llama_model_load_from_file(words.at(0).c_str(), llama_model_default_params()),
                 std::stoi(words.at(1))};
  if (probe.model == nullptr) return 1;

  if (words.at(2) == "load") {
    const Context context = probe.open(256);  // it is spared all but a token amount of cache
    std::cout << seconds() - started;
  } else if (words.at(2) == "logits") {
    probe.write_logits(words.at(3), words.at(4));
  } else if (words.at(2) == "follow") {
    probe.follow(words.at(3) == "on", std::stoi(words.at(4)));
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
