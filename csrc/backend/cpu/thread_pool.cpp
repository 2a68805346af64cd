#include "backend/cpu/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <tuple>

#include "base/check.h"

namespace kapitsa::cpu {
namespace {

constexpr int kSpinsPerYield = 256;
constexpr int kShareOfQueue = 4;  // so a core that is four times as slow still holds up nobody
// Longer than the gap between two rounds, and short enough that an idle model costs nothing.
constexpr std::chrono::microseconds kTimeBeforeSleep{1000};

// One turn of a wait loop. Yields now and then, in case the awaited thread needs this core.
void relax(unsigned turn) {
  if (turn % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads)
    : queues_(threads), workers_(std::make_unique<std::vector<std::thread>>()), owner_(::getpid()) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_->emplace_back([this, thread] { work(thread); });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start ", threads, " threads: ", error.what());
  }
}

ThreadPool::~ThreadPool() {
  if (::getpid() == owner_) {
    stop();
  } else {
    // After a fork the workers exist only in the parent: they can be neither joined nor destroyed.
    std::ignore = workers_.release();
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::dispatch(int count, const void* context, Call call) {
  if (count <= 1 || threads() == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto edge = [&](uint64_t thread) { return (thread * count + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    queues_[thread].range.store(edge(thread + 1) << 32 | edge(thread), std::memory_order_release);
  }
  ++generation_;
  generation_.notify_all();

  drain(0);
  for (unsigned turn = 1; unfinished_.load(std::memory_order_acquire) > 0; ++turn) relax(turn);
}

void ThreadPool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<uint64_t>& queue = queues_[(thread + offset) % threads()].range;
    uint64_t range = queue.load(std::memory_order_relaxed);
    while (static_cast<uint32_t>(range) < range >> 32) {
      // The owner takes from the front and helpers from the back, which keeps its stream whole.
      // Taking waits for the last task's stores, so several are taken while many are left.
      const auto front = static_cast<int>(range & UINT32_MAX);
      const auto back = static_cast<int>(range >> 32);
      const int count = std::max(1, (back - front) / kShareOfQueue);
      const uint64_t rest = range + (offset == 0 ? count : -(int64_t{count} << 32));
      if (!queue.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
      const int first = offset == 0 ? front : back - count;
      for (int index = first; index < first + count; ++index) call_(context_, index, thread);
      done += count;
      range = queue.load(std::memory_order_relaxed);
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  using std::chrono::steady_clock;
  for (uint32_t seen = 0;;) {
    const auto sleep_at = steady_clock::now() + kTimeBeforeSleep;
    for (unsigned turn = 1; generation_.load(std::memory_order_acquire) == seen; ++turn) {
      relax(turn);
      if (turn % kSpinsPerYield == 0 && steady_clock::now() > sleep_at) generation_.wait(seen);
    }
    seen = generation_.load(std::memory_order_acquire);
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace kapitsa::cpu
