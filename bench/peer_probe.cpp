// Loads a GGUF file with llama.cpp and prints the seconds until it is ready to decode. Given a file
// of 32-bit token ids, it also writes the logits after each one.
//
//   peer_probe MODEL THREADS [IDS LOGITS]
#include <llama.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <string>

namespace {

constexpr int kContext = 2048;

bool write_logits(llama_context* context, int vocabulary, const char* ids, const char* logits) {
  std::ifstream in(ids, std::ios::binary);
  std::ofstream out(logits, std::ios::binary);
  llama_batch batch = llama_batch_init(kContext, 0, 1);
  for (int& row = batch.n_tokens;
       row < kContext && in.read(reinterpret_cast<char*>(&batch.token[row]), sizeof(llama_token));
       ++row) {
    batch.pos[row] = row;
    batch.n_seq_id[row] = 1;
    batch.seq_id[row][0] = 0;
    batch.logits[row] = 1;
  }
  const bool decoded = llama_decode(context, batch) == 0;
  for (int row = 0; decoded && row < batch.n_tokens; ++row) {
    out.write(reinterpret_cast<const char*>(llama_get_logits_ith(context, row)),
              static_cast<std::streamsize>(sizeof(float)) * vocabulary);
  }
  llama_batch_free(batch);
  return decoded && out.flush();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 && argc != 5) return 2;
  llama_backend_init();

  const auto started = std::chrono::steady_clock::now();
  llama_model* model = llama_model_load_from_file(argv[1], llama_model_default_params());
  if (model == nullptr) return 1;
  llama_context_params settings = llama_context_default_params();
  settings.n_threads = settings.n_threads_batch = std::stoi(argv[2]);
  // When only loading is timed, the peer is spared all but a token amount of cache.
  settings.n_ctx = settings.n_batch = argc == 5 ? kContext : 256;
  llama_context* context = llama_init_from_model(model, settings);
  if (context == nullptr) return 1;
  std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  const bool ok = argc == 3 || write_logits(context, vocabulary, argv[3], argv[4]);
  llama_free(context);
  llama_model_free(model);
  return ok ? 0 : 1;
}
