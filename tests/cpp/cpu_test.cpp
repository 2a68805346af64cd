// The choice of instruction set, and the thread pool.
#include <algorithm>
#include <array>
#include <atomic>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/thread_pool.h"
#include "harness.h"

namespace kapitsa::testing {
namespace {

TEST(the_fastest_instruction_set_is_the_default_and_missing_ones_are_refused) {
  const std::vector<cpu::Isa> isas = cpu::available_isas();
  CHECK(cpu::make_backend(1)->name() == "cpu-" + std::string(isas[0].name) + "-1t", isas[0].name);
  for (const std::string_view name :
       {"avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable", "abacus"}) {
    bool refused = false;
    try {
      cpu::make_backend(1, name);
    } catch (const Error&) {
      refused = true;
    }
    CHECK(refused == (std::ranges::count(isas, name, &cpu::Isa::name) == 0), name);
  }
}

// The clock is scripted: it is read before and after each product, and the two take turns.
TEST(an_instruction_set_goes_first_only_if_its_best_time_is_clearly_less) {
  const std::vector<cpu::Isa> isas = cpu::available_isas();
  for (const auto& [own_ms, expected] : {std::pair{0.5, true}, {0.99, false}, {2.0, false}}) {
    int reads = 0;
    const auto clock = [&, own = own_ms] {
      const int read = reads++;
      const double disturbed = read < 20 ? 50 : 0;
      return read % 2 == 0 ? 0 : read % 4 == 1 ? own + disturbed : 1;
    };
    CHECK(cpu::clearly_faster(*isas[0].kernels, *isas[0].kernels, clock) == expected, own_ms);
  }
}

TEST(the_thread_pool_runs_each_task_exactly_once) {
  const int oversubscribed = 2 * static_cast<int>(std::thread::hardware_concurrency()) + 5;
  for (const int threads : {1, 2, 3, oversubscribed}) {
    cpu::ThreadPool pool(threads);
    Random random(threads);
    std::array<std::atomic<int>, 100> runs = {};
    std::vector<std::atomic<int>> busy(threads);
    std::atomic<bool> shared_a_number = false;
    for (int job = 0; job < 2000; ++job) {
      // Idle workers go to sleep, and the next job has to cope with their waking.
      if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      const int count = random.below(job % 2 == 0 ? 5 : count_of(runs));
      pool.run(count, [&](int index, int thread) {
        if (busy.at(thread)++ > 0) shared_a_number = true;
        if (job % 50 == 1 && index % 16 == 0) std::this_thread::yield();
        ++runs.at(index);
        --busy[thread];
      });
      for (int index = 0; index < count_of(runs); ++index) {
        CHECK(runs[index].exchange(0) == (index < count ? 1 : 0), "task ", index, " of ", count,
              " on ", threads, " threads");
      }
    }
    CHECK(!shared_a_number, threads, " threads");
  }
}

}  // namespace
}  // namespace kapitsa::testing
