#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

namespace kapitsa::cpu {

// Runs numbered tasks on the calling thread and `threads` - 1 workers, for one caller at a time.
//
// Each thread starts on its own run of consecutive tasks, so that it streams through memory, and
// then helps with the others'. The caller waits for tasks and never for threads, so a worker that
// is asleep or has lost its core delays only the tasks that it has taken.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(queues_.size()); }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <typename Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* context, int index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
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
  using Call = void (*)(const void* context, int index, int thread);
  static constexpr size_t kCacheLine = 128;  // Apple's, and the pair that x86 fetches together

  struct alignas(kCacheLine) Queue {
    std::atomic<uint64_t> range = 0;  // the end in the high half, the next task in the low half
  };

  void dispatch(int count, const void* context, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Queue> queues_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  pid_t owner_;

  alignas(kCacheLine) std::atomic<uint32_t> generation_ = 0;
  std::atomic<bool> stopping_ = false;
  // Read only while holding a task, which keeps the caller from moving on to the next job.
  const void* context_ = nullptr;
  Call call_ = nullptr;
  alignas(kCacheLine) std::atomic<int> unfinished_ = 0;
};

}  // namespace kapitsa::cpu
