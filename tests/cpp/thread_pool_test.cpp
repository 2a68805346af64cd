// The thread pool, how products are cut into its tasks, and where their weights lie.
#include "backend/cpu/thread_pool.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <numeric>

#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/panel_tasks.h"
#include "harness.h"

namespace kapitsa::testing {
namespace {

TEST(the_thread_pool_runs_each_task_exactly_once) {
  const int oversubscribed = 2 * static_cast<int>(std::thread::hardware_concurrency()) + 5;
  for (const int threads : {1, 2, 3, 8, oversubscribed}) {
    cpu::ThreadPool pool(threads, std::vector<NumaNode>(threads == 8 ? 3 : 0));
    Random random(threads);
    std::array<std::atomic<int>, 100> runs = {};
    std::vector<std::atomic<int>> busy(threads);
    std::atomic<bool> shared_a_number = false;
    for (int job = 0; job < 2000; ++job) {
      // Idle workers go to sleep, and the next job has to cope with their waking.
      if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      pool.set_active(job % 3 == 0 ? 1 + random.below(threads) : threads);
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

// Tasks yield, so that any worker that heard of the job would get to take one.
int highest_thread(cpu::ThreadPool& pool, const cpu::Job& job) {
  std::vector<int> threads(job.tasks);
  int highest = 0;
  for (int repeat = 0; repeat < 3; ++repeat) {
    pool.run(job, [&](int index, int thread) {
      std::this_thread::yield();
      threads[index] = thread;
    });
    highest = std::max(highest, std::ranges::max(threads));
  }
  return highest;
}

TEST(a_job_goes_to_no_more_threads_than_it_is_worth) {
  cpu::ThreadPool pool(16);
  CHECK(highest_thread(pool, {.tasks = 40, .work = 1000}) == 0, "a small job");
  CHECK(highest_thread(pool, {.tasks = 40, .work = 20'000}) < 2, "a larger one");
  CHECK(highest_thread(pool, {.tasks = 3}) < 3, "few tasks");
  pool.set_active(5);
  CHECK(highest_thread(pool, {.tasks = 40}) < 5, "few active threads");
}

// No task ends until each thread holds one, so none can be stolen.
TEST(sleeping_workers_wake_and_start_on_the_tasks_of_their_own_node) {
  constexpr int kThreads = 6;
  cpu::ThreadPool pool(kThreads, std::vector<NumaNode>(2));
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::barrier all_started(kThreads);
  std::array<int, kThreads> first_task = {-1, -1, -1, -1, -1, -1};
  pool.run(3 * kThreads, [&](int index, int thread) {
    if (first_task.at(thread) >= 0) return;
    first_task.at(thread) = index;
    all_started.arrive_and_wait();
  });
  CHECK((first_task == std::array{0, 1, 6, 7, 12, 13}), first_task[2]);
}

TEST(a_recording_has_each_job_as_it_would_have_been_shared) {
  cpu::ThreadPool pool(4);
  std::vector<int> order;
  pool.start_recording();
  pool.run(3, [&](int index, int /*thread*/) { order.push_back(index); });
  pool.run({.tasks = 9, .work = 1 << 20, .weight_bytes = 77}, [](int /*index*/, int /*thread*/) {});
  const std::vector<cpu::RecordedJob> jobs = pool.stop_recording();
  CHECK((order == std::vector{0, 1, 2}) && jobs.size() == 2, jobs.size());
  CHECK(jobs[0].threads == 3 && jobs[0].task_ms.size() == 3, jobs[0].threads);
  CHECK(jobs[1].threads == 4 && jobs[1].task_ms.size() == 9 && jobs[1].weight_bytes == 77,
        jobs[1].threads);
}

TEST(a_stage_starts_when_the_one_before_it_has_ended) {
  for (const int threads : {1, 2, 5, 13}) {
    cpu::ThreadPool pool(threads);
    Random random(threads);
    for (int job = 0; job < 1000; ++job) {
      if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      pool.set_active(job % 3 == 0 ? 1 + random.below(threads) : threads);
      const std::array counts = {random.below(10), random.below(10), random.below(30)};
      std::array<std::atomic<int>, 3> done = {};  // a bit for each task
      std::atomic<bool> wrong = false;
      const auto complete = [&](int stage) {
        return done.at(stage) == (1 << counts.at(stage)) - 1;
      };
      const auto task_of = [&](int stage) {
        return [&, stage](int index, int /*thread*/) {
          if (stage > 0 && !complete(stage - 1)) wrong = true;
          if ((job + index) % 8 == 0) std::this_thread::yield();
          if ((done.at(stage).fetch_or(1 << index) >> index & 1) != 0) wrong = true;
        };
      };
      const std::array tasks = {task_of(0), task_of(1), task_of(2)};
      const auto stage = [&](int at) { return cpu::Stage({.tasks = counts.at(at)}, tasks.at(at)); };
      pool.run(std::array{stage(0), stage(1), stage(2)});
      CHECK(!wrong && complete(0) && complete(1) && complete(2), "job ", job, " on ", threads);
    }
  }
}

TEST(only_small_jobs_that_would_be_shared_lead_a_prologue) {
  cpu::ThreadPool pool(4);
  const auto nothing = [](int /*index*/, int /*thread*/) {};
  const auto prologue_of = [&](int first, int second, int last) {
    const auto stage = [&](int tasks) { return cpu::Stage({.tasks = tasks}, nothing); };
    pool.start_recording();
    pool.run(std::array{stage(first), stage(second), stage(last)});
    return std::ranges::count(pool.stop_recording(), true, &cpu::RecordedJob::prologue);
  };
  CHECK(prologue_of(3, 1, 64) == 2, "a single task rides along");
  CHECK(prologue_of(1, 6, 64) == 1, "the caller runs a single task at once");
  CHECK(prologue_of(32, 6, 64) == 1, "many tasks need the queues");
  CHECK(prologue_of(3, 32, 64) == 0, "the order is kept");
  CHECK(prologue_of(4, 4, 2) == 0, "the last job has too few threads");
}

TEST(a_products_tasks_cover_each_panel_and_row_once_and_start_on_its_node) {
  Random random(1);
  for (const int nodes : {1, 2, 3}) {
    cpu::ThreadPool pool(12, std::vector<NumaNode>(nodes));
    for (int trial = 0; trial < 50; ++trial) {
      const int panels = 1 + random.below(40);
      const int rows = 1 + random.below(256);
      cpu::PanelTasks tasks(pool);
      tasks.add(panels, 1000, rows);
      std::vector<float> covered(static_cast<size_t>(panels) * rows);
      for (int task = 0; task < tasks.job(1).tasks; ++task) {
        const auto [panel, block] = tasks[task];
        float* own = &covered.at(panel * rows);
        cpu::PanelProduct product = {.in = {own, rows, 1}, .out = own, .out_stride = 1};
        if (!tasks.keep_rows(block, product)) continue;
        CHECK(product.out == product.in.data && (product.out - own) % cpu::kBandRows == 0, rows);
        for (int row = 0; row < product.in.count; ++row) ++product.out[row];
        CHECK(panel >= panels / nodes * nodes || panel % nodes == task % nodes, task);
      }
      CHECK(std::ranges::count(covered, 1) == count_of(covered), panels, " panels of ", rows);
    }
  }
}

// Ternary weights take their input by group, or by two groups if they rotate it.
TEST(a_block_of_rows_starts_at_its_own_rounded_input) {
  cpu::ThreadPool pool(2);
  cpu::PanelTasks tasks(pool);
  constexpr int kRows = 4 * cpu::kBandRows;
  tasks.add(1, 1000, kRows);
  std::vector<float> values(size_t{kRows} * 3 * kGroup);
  const std::vector<cpu::ActivationGroup> rounded(size_t{kRows} * 4);
  for (const int span : {1, 2}) {
    cpu::PanelProduct product = {.type = DType::kQ2G64,
                                 .in = {values.data(), kRows, 3 * kGroup},
                                 .quantized = rounded.data(),
                                 .input_span = span * kGroup,
                                 .out = values.data()};
    CHECK(tasks.keep_rows(1, product), "the second half of the rows");
    CHECK(product.quantized - rounded.data() == kRows / 2 * (2 + span), "a span of ", span);
  }
}

TEST(a_prompts_product_of_2048_outputs_keeps_up_to_64_threads_busy) {
  cpu::ThreadPool pool(64);
  for (int threads = 1; threads <= 64; ++threads) {
    pool.set_active(threads);
    cpu::PanelTasks tasks(pool);
    tasks.add(2048 / cpu::kPanel, 1000, 256);
    const int count = tasks.job(1).tasks;
    CHECK(count >= 0.9 * threads * ceil_div(count, threads), count, " tasks for ", threads);
    CHECK(threads > 2 || count == 64, "few threads need no more than whole panels");
  }
}

#ifdef __linux__
// A made-up /sys, in which this process's processors take turns to belong to nodes 0 and 2.
TEST(threads_are_spread_over_nodes_only_if_one_node_is_too_small) {
  cpu_set_t allowed;
  CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "no affinity mask");
  const auto root =
      std::filesystem::temp_directory_path() / ("kapitsa-sys-" + std::to_string(::getpid()));
  const auto append = [&](const std::string& name, const std::string& text) {
    const auto path = root / "sys/devices/system/node" / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::app) << text;
  };
  append("has_memory", "0-2,5\n");
  int cpus = 0;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    append(cpus++ % 2 == 0 ? "node0/cpulist" : "node2/cpulist", std::to_string(cpu) + ",");
  }
  const std::vector<NumaNode> all = numa_nodes_for(cpus, root);
  const std::vector<NumaNode> half = numa_nodes_for(cpus / 2, root);
  std::filesystem::remove_all(root);
  CHECK(half.empty() && all.size() == (cpus % 2 == 0 ? 2U : 0U), all.size(), " nodes of ", cpus);
  CHECK(all.empty() || (all[1].id == 2 && count_of(all[1].cpus) == cpus / 2), all[1].id);
  cpu::ThreadPool pool(2, all);
  std::barrier both_started(2);
  pool.run(2, [&](int /*index*/, int thread) {
    if (thread == 1) sched_getaffinity(0, sizeof allowed, &allowed);
    both_started.arrive_and_wait();
  });
  CHECK(CPU_COUNT(&allowed) == (all.empty() ? cpus : cpus / 2), CPU_COUNT(&allowed));
}
#endif

TEST(a_matrix_has_the_same_panels_on_any_number_of_nodes) {
  const MatrixShape shape = {DType::kF32, 2 * 150, 7};
  std::vector<float> weights(static_cast<size_t>(shape.rows) * shape.cols);
  std::iota(weights.begin(), weights.end(), 1.0F);
  const RowReader read = [&](int first, int count, std::byte* values, std::byte* /*scales*/) {
    std::memcpy(values, &weights[first * shape.cols], sizeof(float) * count * shape.cols);
  };
  cpu::ThreadPool pool(1);
  cpu::WeightArena only;
  const cpu::PackedMatrix whole(shape, 2, {&only, 1}, read, pool);
  const NumaNode node;
  for (const int nodes : {2, 3, 8}) {
    std::vector<cpu::WeightArena> arenas(nodes, cpu::WeightArena(&node));
    const cpu::PackedMatrix spread(shape, 2, arenas, read, pool);
    for (int at = 0; at < 2 * whole.panels_per_part(); ++at) {
      const std::byte* panel = spread.panel(at % 2, at / 2);
      CHECK(std::memcmp(panel, whole.panel(at % 2, at / 2), whole.panel_bytes()) == 0, at);
    }
    CHECK(nodes > 4 || spread.panel(0, nodes) == spread.panel(0, 0) + spread.panel_bytes(), nodes);
  }
}

}  // namespace
}  // namespace kapitsa::testing
