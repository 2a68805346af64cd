// For ThreadSanitizer. The tasks touch plain memory, so the pool alone must order what the caller
// wrote before a job, what its tasks do, and what the caller reads after it.
#include <array>
#include <chrono>
#include <iostream>
#include <numeric>
#include <thread>
#include <vector>

#include "backend/cpu/thread_pool.h"

namespace {

using kapitsa::cpu::Stage;

// Returns how many tasks the workers ran, or -1 if a result is wrong.
int exercise(int threads) {
  kapitsa::cpu::ThreadPool pool(threads);
  std::vector<int> tasks_run(threads);
  for (int job = 0; job < 400; ++job) {
    // Idle workers go to sleep, and the next job has to cope with their waking.
    if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    std::vector<int> values(job * 7 % 41, job);
    // Two stages lead up to it, of which none, one or both are its prologue.
    std::vector<int> first(job % 5);
    std::vector<int> second(job % 11);
    const auto sum = [](const std::vector<int>& all) {
      return std::reduce(all.begin(), all.end());
    };
    const auto pause = [&](int period) {
      if (job % period == 1) std::this_thread::sleep_for(std::chrono::microseconds(100));
    };
    const auto fill_first = [&](int index, int /*thread*/) { pause(7), first[index] += 1; };
    const auto fill_second = [&](int index, int /*thread*/) {
      pause(6), second[index] += sum(first);
    };
    const auto fill_values = [&](int index, int thread) {
      pause(20), values[index] += index + sum(second);
      ++tasks_run[thread];
    };
    pool.run(std::array{Stage({.tasks = job % 5}, fill_first),
                        Stage({.tasks = job % 11}, fill_second),
                        Stage({.tasks = job * 7 % 41}, fill_values)});
    int expected = job + job % 5 * (job % 11);
    for (const int value : values) {
      if (value != expected++) return -1;
    }
  }
  return std::accumulate(tasks_run.begin() + 1, tasks_run.end(), 0);
}

}  // namespace

int main() {
  for (const int threads : {2, 3, 9, 12}) {
    const int shared = exercise(threads);
    std::cout << threads << " threads: the workers ran " << shared << " tasks\n";
    if (shared <= 0) return 1;
  }
}
