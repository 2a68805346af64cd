#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "base/numa.h"

namespace kapitsa::cpu {

struct Job {
  int tasks = 0;
  // About how long all of them take, as the bytes that a core could read in that time. Without it,
  // each task is taken to be worth a thread.
  std::optional<int64_t> work = std::nullopt;
  // These two are only copied into a RecordedJob: the bytes of weights that the tasks read, and the
  // bytes of input that each thread must fetch from other cores before it can start.
  int64_t weight_bytes = 0;
  int64_t input_bytes = 0;
};

// A job with its tasks: task(index, thread) for each index below job.tasks. They must not throw,
// and must outlive this.
class Stage {
 public:
  using Call = void (*)(const void* context, int index, int thread);

  Stage() = default;
  template <typename Task>
  Stage(const Job& its_job, const Task& task)
      : job(its_job), context(&task), call([](const void* own, int index, int thread) {
          (*static_cast<const Task*>(own))(index, thread);
        }) {}

  Job job;
  const void* context = nullptr;
  Call call = nullptr;
};

// A job as it ran on one thread, from which bench/ simulates more of them.
struct RecordedJob {
  double serial_ms = 0;  // since the job before it
  int threads = 0;       // that it would have been given
  int64_t weight_bytes = 0;
  int64_t input_bytes = 0;
  bool prologue = false;  // of the next job
  std::vector<float> task_ms = {};
};

// Runs numbered tasks on the calling thread and `threads` - 1 workers, for one caller at a time.
//
// A job goes to as many threads as its size is worth, and the others never hear of it. Each starts
// on its own run of tasks, so that it streams through memory, and then helps its neighbours. The
// caller helps everyone, and waits for tasks and never for threads, so a worker that is asleep or
// has lost its core delays only the tasks that it has taken.
//
// Small jobs that lead up to a large one are its prologue, and share its hand-over: the first
// workers run them while the caller is still telling the others, who then wait for one flag.
//
// With N nodes, worker t runs on node t % N, and task i starts out with a thread of node i % N.
class ThreadPool {
 public:
  struct Totals {
    int64_t work = 0;
    double waited_ms = 0;  // by the caller, with no task left to take
  };

  explicit ThreadPool(int threads, std::vector<NumaNode> nodes = {});
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // A task's thread is always below this, so it sizes scratch memory.
  int threads() const { return static_cast<int>(queues_.size()); }
  // The most threads that a job may use, by which callers cut work into tasks. At first it is all.
  int active() const { return active_; }
  void set_active(int count) { active_ = std::clamp(count, 1, threads()); }

  std::span<const NumaNode> nodes() const { return nodes_; }
  int node_count() const { return std::max(1, static_cast<int>(nodes_.size())); }

  Totals take_totals() { return std::exchange(totals_, {}); }  // since the last call

  // In between these two, the caller runs every task itself, and times it.
  void start_recording();
  std::vector<RecordedJob> stop_recording();

  // Each stage starts when the one before it has ended.
  void run(std::span<const Stage> stages);

  template <typename Task>
  void run(const Job& job, const Task& task) {
    dispatch({}, Stage(job, task));
  }

  template <typename Task>
  void run(int count, const Task& task) {
    run(Job{.tasks = count}, task);
  }

  // The same for tasks that may throw. A thread that has failed skips its further tasks.
  template <typename Task>
  void run_throwing(int count, const Task& task) {
    std::vector<std::exception_ptr> errors(threads());
    run(count, [&](int index, int thread) {
      try {
        if (!errors[thread]) task(index, thread);
      } catch (...) {
        errors[thread] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  }

 private:
  static constexpr size_t kCacheLine = 128;  // Apple's, and the pair that x86 fetches together

  // All that passes between the caller and one thread. Place p of thread t's queue stands for task
  // p * stride + t % stride.
  struct alignas(kCacheLine) Queue {
    std::atomic<uint64_t> range = 0;  // the end in the high half, the next place in the low half
    std::atomic<int> unfinished = 0;
    std::atomic<int> asleep = 0;
    std::atomic<int> threads = 1;  // of the job
    std::atomic<int> stride = 1;
    // Read only while holding a task, which keeps the caller from moving on to the next job.
    const void* context = nullptr;
    Stage::Call call = nullptr;
  };

  // The stage of a prologue that is under way.
  struct alignas(kCacheLine) Prologue {
    std::atomic<int> unclaimed = 0;
    std::atomic<int> unfinished = 0;
    std::span<const Stage> stages;  // from that one on; read only while holding a task
    alignas(kCacheLine) std::atomic<bool> over = true;
  };

  int threads_for(const Job& job) const;
  void dispatch(std::span<const Stage> prologue, const Stage& stage);
  void run_alone(const Stage& stage, bool prologue);
  void hand_out(const Stage& stage, int used);
  template <typename Condition>
  void spin_until(int thread, const Condition& condition);
  void open_prologue(std::span<const Stage> stages, int thread);
  void pass_prologue(int thread);
  void wait_for(int used);
  bool drain(int owner, int thread);
  void help_neighbours(int thread);
  bool await_tasks(Queue& queue);
  void work(int thread);
  void stop();

  std::vector<Queue> queues_;
  std::vector<NumaNode> nodes_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  pid_t owner_;
  std::atomic<bool> stopping_ = false;
  Prologue prologue_;

  // Only the caller writes these, so they start a cache line. Idle workers read shared_jobs_ now
  // and then, to learn whether the pool is still in use.
  alignas(kCacheLine) std::atomic<uint32_t> shared_jobs_ = 0;
  int active_;
  Totals totals_;
  bool recording_ = false;
  std::vector<RecordedJob> recorded_;
  double recorded_until_ms_ = 0;
};

}  // namespace kapitsa::cpu
