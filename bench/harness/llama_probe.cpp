// llama_probe MODEL THREADS FLASH_ATTENTION CONTEXT times llama.cpp's bare passes on random tokens.
// For each line of "KEEP ROWS COUNT ALL_LOGITS" it cuts its text to KEEP tokens, runs COUNT passes,
// and prints their median milliseconds.
#include <llama.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <random>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  llama_backend_init();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (model == nullptr) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_threads = settings.n_threads_batch = std::stoi(words.at(1));
  settings.flash_attn_type =
      words.at(2) == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.n_ctx = settings.n_batch = std::stoi(words.at(3));
  llama_context* context = llama_init_from_model(model, settings);
  if (context == nullptr) return 1;

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::mt19937 dice(0);
  for (int keep = 0, rows = 0, count = 0, all = 0; std::cin >> keep >> rows >> count >> all;) {
    llama_memory_seq_rm(llama_get_memory(context), 0, keep, -1);
    std::vector<std::chrono::duration<double, std::milli>> times(count);
    for (auto& time : times) {
      std::vector<llama_token> tokens(rows);
      for (llama_token& token : tokens) token = static_cast<llama_token>(dice() % vocabulary);
      std::vector<int8_t> wanted(rows, 1);
      llama_batch batch = llama_batch_get_one(tokens.data(), rows);
      if (all != 0) batch.logits = wanted.data();
      const auto started = std::chrono::steady_clock::now();
      if (llama_decode(context, batch) != 0) return 1;
      llama_synchronize(context);
      time = std::chrono::steady_clock::now() - started;
    }
    std::ranges::sort(times);
    std::cout << '[' << (times[(count - 1) / 2] + times[count / 2]).count() / 2 << ']' << std::endl;
  }
}
