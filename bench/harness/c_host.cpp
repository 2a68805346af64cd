// c_host MODEL THREADS KV PREDICTION answers lines of "TOKENS SAMPLED PREDICTED COUNT IDS..."
// through the C interface, with the seconds of the reply and those of the engine's steps in it.
// The linker's --wrap puts the timer around Engine::step.
#include <kapitsa/kapitsa.h>

#include <chrono>
#include <iostream>
#include <string>
#include <vector>

using Clock = std::chrono::steady_clock;
static std::chrono::duration<double> in_engine;

extern "C" void __real__ZN7kapitsa6Engine4stepEv(void* engine);
extern "C" void __wrap__ZN7kapitsa6Engine4stepEv(void* engine) {
  const auto start = Clock::now();
  __real__ZN7kapitsa6Engine4stepEv(engine);
  in_engine += Clock::now() - start;
}

int main(int, char** argv) {
  const kapitsa_load_options loading = {
      .size = sizeof loading, .threads = std::stoi(argv[2]), .cache_bytes = 1 << 30, .kv = argv[3]};
  kapitsa_llm* llm = nullptr;
  kapitsa_status status = kapitsa_open(argv[1], &loading, &llm);
  for (int tokens = 0, sampled = 0, predicted = 0, count = 0;
       status != KAPITSA_ERROR && std::cin >> tokens >> sampled >> predicted >> count;) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) std::cin >> id;
    const kapitsa_reply_options options = {.size = sizeof options,
                                           .max_tokens = tokens,
                                           .top_p = sampled ? 0.9 : 0,
                                           .repetition_penalty = sampled ? 1.1 : 0,
                                           .ignore_eos = true,
                                           .prediction = predicted ? argv[4] : nullptr};
    const auto start = Clock::now();
    in_engine = {};
    status = count > 0 ? kapitsa_add(llm, ids.data(), ids.size(), &options, nullptr) : KAPITSA_OK;
    for (const kapitsa_chunk* chunk = nullptr; status == KAPITSA_OK;)
      status = kapitsa_step(llm, &chunk);
    const std::chrono::duration<double> whole = Clock::now() - start;
    if (status == KAPITSA_IDLE)
      std::cout << '[' << whole.count() << ',' << in_engine.count() << ']' << std::endl;
  }
  std::cerr << kapitsa_last_error();
}
