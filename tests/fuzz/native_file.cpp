// Fuzzes the native file's reader, the loaders of models, MTP heads and block drafters, and a short
// reply with whatever loads. A file may be refused with an Error. It may not crash the process,
// take memory out of proportion to its size, or give another reply with speculation than without.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "backend/cpu/cpu_backend.h"
#include "base/check.h"
#include "draft/model_drafter.h"
#include "engine/engine.h"
#include "seeds.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the sanitizer's interface, for which GCC has no header
extern "C" {
size_t __sanitizer_get_allocated_size(const volatile void* block);
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void*, size_t),
                                              void (*)(const volatile void*));
}
// NOLINTEND(bugprone-reserved-identifier)

namespace kapitsa::fuzz {
namespace {

// An engine has tables of fixed size. Beyond them, a weight of two bytes can be a whole matrix row,
// for which the cache has a block of positions and a pass has a float in each of its rows.
constexpr int64_t kFixedBytes = 4 << 20;
constexpr int64_t kBytesPerFileByte = 256;

struct Heap {
  int64_t used = 0;
  int64_t peak = 0;
};
thread_local Heap heap;

// How many files got as far as a reply, so that a run which tests nothing can be told apart.
struct Replies {
  int models = 0;
  int heads = 0;
  int trained = 0;
} replies;

std::vector<Token> reply(Engine& engine, Request request) {
  const Engine::Id id = engine.add(std::move(request));
  while (engine.busy()) engine.step();
  return engine.take(id).tokens;
}

bool replies_agree(std::string_view file) {
  const std::shared_ptr<Backend> backend = cpu::make_backend(1);
  const auto [target, head, trained] = load(file, *backend);
  const std::shared_ptr<Drafter> drafter = trained ? trained(backend)
                                           : head  ? make_mtp_drafter(head, backend, true)
                                                   : make_model_drafter(*target, target, backend);
  Engine engine(target, backend, {drafter}, target->spec.context, [] { return 0.0; });
  Request request;
  request.prompt = {0, target->spec.vocabulary - 1, 0};
  request.max_tokens = 5;
  request.sampling.temperature = static_cast<double>(file.size() % 2);
  request.rows = 6;
  const std::vector<Token> speculated = reply(engine, request);
  request.rows = 1;
  const std::vector<Token> plain = reply(engine, request);
  ++(trained ? replies.trained : head ? replies.heads : replies.models);
  return speculated == plain;
}

void fuzz(std::string file) {
  repair_checksums(file);
  heap = {};
  bool agree = true;
  try {
    agree = replies_agree(file);
  } catch (const Error& error) {
    agree = *error.what() != '\0';
  }
  require(agree, "speculation changed the reply, or a refusal gave no reason");
  require(heap.peak <= kFixedBytes + kBytesPerFileByte * std::ssize(file), "a file of ",
          file.size(), " bytes took ", heap.peak, " bytes of memory");
}

void watch() {
  __sanitizer_install_malloc_and_free_hooks(
      [](const volatile void*, size_t size) { heap.peak = std::max(heap.peak, heap.used += size); },
      [](const volatile void* block) { heap.used -= __sanitizer_get_allocated_size(block); });
  std::atexit([] {
    std::printf("replies: %d from models, %d with MTP heads, %d with trained drafters\n",
                replies.models, replies.heads, replies.trained);
  });
}

}  // namespace
}  // namespace kapitsa::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  kapitsa::fuzz::watch();
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kapitsa::fuzz::fuzz({data, data + size});
  return 0;
}
