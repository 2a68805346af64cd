// For ThreadSanitizer. The tasks touch plain memory, so the pool alone must order what the caller
// wrote before a job, what its tasks do, and what the caller reads after it.
#include <chrono>
#include <iostream>
#include <numeric>
#include <thread>
#include <vector>

#include "backend/cpu/thread_pool.h"

namespace {

// Returns how many tasks the workers ran, or -1 if a result is wrong.
int exercise(int threads) {
  kapitsa::cpu::ThreadPool pool(threads);
  std::vector<int> tasks_run(threads);
  for (int job = 0; job < 400; ++job) {
    // Idle workers go to sleep, and the next job has to cope with their waking.
    if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    std::vector<int> values(job * 7 % 41, job);
    pool.run(static_cast<int>(values.size()), [&](int index, int thread) {
      if (job % 20 == 1) std::this_thread::sleep_for(std::chrono::microseconds(100));
      values[index] += index;
      ++tasks_run[thread];
    });
    int expected = job;
    for (const int value : values) {
      if (value != expected++) return -1;
    }
  }
  return std::accumulate(tasks_run.begin() + 1, tasks_run.end(), 0);
}

}  // namespace

int main() {
  for (const int threads : {2, 3, 9}) {
    const int shared = exercise(threads);
    std::cout << threads << " threads: the workers ran " << shared << " tasks\n";
    if (shared <= 0) return 1;
  }
}
