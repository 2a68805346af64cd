// bandwidth THREADS: prints the bytes a second at which that many threads read a gigabyte, by the
// fastest of a few ways of reading it.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>
#include <thread>
#include <vector>

namespace {

using Line = uint64_t __attribute__((vector_size(64)));

constexpr size_t kBytes = size_t{1} << 30;
constexpr size_t kHugePage = size_t{2} << 20;

std::atomic<uint64_t> sink;

void read_lines(const Line* lines, size_t count, size_t streams, size_t ahead) {
  Line sum = {};
  const size_t length = count / streams;
  for (size_t at = 0; at < length; ++at) {
    for (size_t stream = 0; stream < streams; ++stream) {
      const Line* line = lines + stream * length + at;
      if (ahead > 0) __builtin_prefetch(line + ahead);
      sum ^= *line;
    }
  }
  for (int lane = 0; lane < 8; ++lane) sink ^= sum[lane];
}

double bytes_per_second(const Line* lines, int threads, size_t streams, size_t ahead) {
  const size_t share = kBytes / sizeof(Line) / threads;
  std::array<double, 5> seconds = {};
  for (double& taken : seconds) {
    const auto started = std::chrono::steady_clock::now();
    std::vector<std::thread> readers;
    for (int thread = 0; thread < threads; ++thread) {
      readers.emplace_back(read_lines, lines + thread * share, share, streams, ahead);
    }
    for (std::thread& reader : readers) reader.join();
    taken = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
  }
  std::ranges::sort(seconds);
  return kBytes / seconds[seconds.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc > 1 ? std::stoi(argv[1]) : 1;
  void* memory = std::aligned_alloc(kHugePage, kBytes + kHugePage);
#ifdef MADV_HUGEPAGE
  ::madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, kBytes);
  double best = 0;
  for (const size_t streams : {1, 3}) {
    for (const size_t ahead : {0, 128}) {
      best = std::max(best, bytes_per_second(static_cast<Line*>(memory), threads, streams, ahead));
    }
  }
  std::cout << best;
}
