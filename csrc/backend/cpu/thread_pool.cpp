#include "backend/cpu/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <tuple>

#include "base/check.h"
#include "base/clock.h"

namespace kapitsa::cpu {
namespace {

// The least work that is worth a further thread. It takes about as long as handing it over.
constexpr int64_t kWorkPerThread = 8 << 10;
constexpr int kSpinsPerYield = 256;
constexpr int kUntimedSpins = 16;  // most waits are too short to be worth reading the clock
// A thread claims a quarter of a queue at once, so even one at a quarter speed delays nobody.
constexpr int kShareOfQueue = 4;
// A prologue's tasks are claimed from one cache line, so it has few, and few threads try.
constexpr int kPrologueTasks = 8;
// A worker stops helping its neighbours after finding this many of their queues empty.
constexpr int kEmptyQueues = 2;
// An idle worker spins for one or two such periods before it sleeps. That bridges the usual gap
// between two rounds, and an idle model still costs nothing.
constexpr double kMsBeforeSleep = 1;
// While other threads get jobs, as when a small draft model uses only a few of them, an idle worker
// spins for up to this many periods.
constexpr int kPeriodsLeftOut = 8;

// One turn of a wait loop. Yields now and then, in case the awaited thread needs this core.
void relax(unsigned turn) {
  if (turn % kSpinsPerYield == 0) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");
#endif
}

int threads_worth(const Job& job) {
  const int64_t worth = job.work ? *job.work / kWorkPerThread : job.tasks;
  return std::max(1, static_cast<int>(std::min<int64_t>(worth, job.tasks)));
}

bool holds_tasks(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

void wake(std::atomic<int>& asleep) {
  asleep = 0;
  asleep.notify_all();
}

}  // namespace

ThreadPool::ThreadPool(int threads, std::vector<NumaNode> nodes)
    : queues_(threads),
      nodes_(std::move(nodes)),
      workers_(std::make_unique<std::vector<std::thread>>()),
      owner_(::getpid()),
      active_(threads) {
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
  for (Queue& queue : queues_) wake(queue.asleep);
  for (std::thread& worker : *workers_) worker.join();
}

int ThreadPool::threads_for(const Job& job) const { return std::min(threads_worth(job), active_); }

// A prologue starts with a job that would have been shared, so that it saves a hand-over.
void ThreadPool::run(std::span<const Stage> stages) {
  const int used = threads_for(stages.back().job);
  const auto small = [&](const Stage& stage) {
    return stage.job.tasks > 0 && stage.job.tasks <= kPrologueTasks &&
           threads_for(stage.job) <= used;
  };
  std::span before = stages.first(stages.size() - 1);
  for (; !before.empty(); before = before.subspan(1)) {
    if (threads_for(before[0].job) > 1 && std::ranges::all_of(before, small)) break;
    dispatch({}, before[0]);
  }
  dispatch(before, stages.back());
}

void ThreadPool::dispatch(std::span<const Stage> prologue, const Stage& stage) {
  for (const Stage& each : prologue) totals_.work += each.job.work.value_or(0);
  totals_.work += stage.job.work.value_or(0);
  const int used = threads_for(stage.job);
  if (used == 1 || recording_) {
    for (const Stage& each : prologue) run_alone(each, true);
    return run_alone(stage, false);
  }
  if (!prologue.empty()) {
    prologue_.over.store(false, std::memory_order_relaxed);
    open_prologue(prologue, 0);
  }
  hand_out(stage, used);
  pass_prologue(0);
  drain(0, 0);
  // All are asked for at once, so that the cache misses overlap.
  for (int owner = 1; owner < used; ++owner) __builtin_prefetch(&queues_[owner]);
  for (int owner = 1; owner < used; ++owner) drain(owner, 0);
  wait_for(used);
}

void ThreadPool::hand_out(const Stage& stage, int used) {
  const int stride = used >= node_count() ? node_count() : 1;
  for (int node = 0; node < stride; ++node) {
    const uint64_t places = (stage.job.tasks - node + stride - 1) / stride;
    const uint64_t sharers = (used - node + stride - 1) / stride;
    uint64_t front = 0;
    for (uint64_t rank = 0; rank < sharers; ++rank) {
      const uint64_t back = ((rank + 1) * places + sharers - 1) / sharers;
      Queue& queue = queues_[rank * stride + node];
      queue.context = stage.context;
      queue.call = stage.call;
      queue.threads.store(used, std::memory_order_relaxed);
      queue.stride.store(stride, std::memory_order_relaxed);
      queue.unfinished.store(static_cast<int>(back - front), std::memory_order_relaxed);
      queue.range.store(back << 32 | front, std::memory_order_release);
      front = back;
    }
  }
  shared_jobs_.store(shared_jobs_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  // A worker that falls asleep just after this check misses only this job. Others take its tasks.
  for (Queue& queue : std::span(queues_).first(used)) {
    if (queue.asleep.load(std::memory_order_relaxed) != 0) wake(queue.asleep);
  }
}

// Only the caller's waits are timed.
template <typename Condition>
void ThreadPool::spin_until(int thread, const Condition& condition) {
  double started = 0;
  for (unsigned turn = 1; !condition(); ++turn) {
    if (turn == kUntimedSpins && thread == 0) started = steady_ms();
    relax(turn);
  }
  if (started > 0) totals_.waited_ms += steady_ms() - started;
}

// A stage that is not worth sharing is run at once, by the thread that has ended the one before it.
void ThreadPool::open_prologue(std::span<const Stage> stages, int thread) {
  for (; !stages.empty() && threads_worth(stages[0].job) == 1; stages = stages.subspan(1)) {
    for (int index = 0; index < stages[0].job.tasks; ++index) {
      stages[0].call(stages[0].context, index, thread);
    }
  }
  if (stages.empty()) return prologue_.over.store(true, std::memory_order_release);
  prologue_.stages = stages;
  prologue_.unfinished.store(stages[0].job.tasks, std::memory_order_relaxed);
  prologue_.unclaimed.store(stages[0].job.tasks, std::memory_order_release);
}

// Helps with the prologue, if there is one, until it is over. Whoever ends a stage opens the next.
void ThreadPool::pass_prologue(int thread) {
  while (!prologue_.over.load(std::memory_order_acquire)) {
    int left = 0;
    spin_until(thread, [&] {
      if (thread <= kPrologueTasks) left = prologue_.unclaimed.load(std::memory_order_relaxed);
      return left > 0 || prologue_.over.load(std::memory_order_relaxed);
    });
    if (left > 0 &&
        prologue_.unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
      const std::span stages = prologue_.stages;
      stages[0].call(stages[0].context, stages[0].job.tasks - left, thread);
      if (prologue_.unfinished.fetch_sub(1, std::memory_order_acq_rel) == 1)
        open_prologue(stages.subspan(1), thread);
    }
  }
}

void ThreadPool::wait_for(int used) {
  int owner = 0;
  spin_until(0, [&] {
    while (owner < used && queues_[owner].unfinished.load(std::memory_order_acquire) == 0) ++owner;
    return owner == used;
  });
}

// Runs tasks from the owner's queue until it is empty, and tells whether there were any.
bool ThreadPool::drain(int owner, int thread) {
  Queue& queue = queues_[owner];
  int done = 0;
  for (uint64_t range = queue.range.load(std::memory_order_relaxed); holds_tasks(range);) {
    // The owner takes from the front and helpers from the back, so the owner reads memory in order.
    // The atomic claim stalls until the last task's stores are done, so several tasks are claimed
    // at once while many are left.
    const auto front = static_cast<int>(range & UINT32_MAX);
    const auto back = static_cast<int>(range >> 32);
    const int count = std::max(1, (back - front) / kShareOfQueue);
    const uint64_t rest = range + (owner == thread ? count : -(int64_t{count} << 32));
    if (!queue.range.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
    pass_prologue(thread);  // a helper from the last job may have come upon this one's tasks
    const Stage::Call call = queue.call;
    const void* context = queue.context;
    const int stride = queue.stride.load(std::memory_order_relaxed);
    const int first = (owner == thread ? front : back - count) * stride + owner % stride;
    for (int at = 0; at < count; ++at) call(context, first + at * stride, thread);
    done += count;
    range = queue.range.load(std::memory_order_relaxed);
  }
  if (done > 0) queue.unfinished.fetch_sub(done, std::memory_order_release);
  return done > 0;
}

// Steals from the next few workers on this thread's memory node. If every worker looked at every
// queue, a job's overhead would grow with the square of the thread count.
void ThreadPool::help_neighbours(int thread) {
  const int used = queues_[thread].threads.load(std::memory_order_relaxed);
  const int stride = queues_[thread].stride.load(std::memory_order_relaxed);
  for (int owner = thread, empty = 0; empty < kEmptyQueues;) {
    owner = owner + stride < used ? owner + stride : owner % stride;
    if (owner == thread) return;
    if (!drain(owner, thread)) ++empty;
  }
}

// Spins, and then sleeps, until the queue has tasks. Returns false once the pool stops.
bool ThreadPool::await_tasks(Queue& queue) {
  double period_end = 0;
  int periods = 0;
  uint32_t jobs_seen = 0;
  for (unsigned turn = 1; !holds_tasks(queue.range.load(std::memory_order_relaxed)); ++turn) {
    relax(turn);
    if (turn % kSpinsPerYield != 0) continue;
    if (stopping_) return false;
    if (steady_ms() < period_end) continue;
    const uint32_t jobs = shared_jobs_.load(std::memory_order_relaxed);
    if (periods > kPeriodsLeftOut || (periods > 0 && jobs == jobs_seen)) {
      queue.asleep = 1;
      if (!stopping_ && !holds_tasks(queue.range)) queue.asleep.wait(1);
      queue.asleep = 0;
      periods = 0;
    }
    ++periods;
    jobs_seen = jobs;
    period_end = steady_ms() + kMsBeforeSleep;
  }
  return true;
}

void ThreadPool::work(int thread) {
  if (!nodes_.empty()) run_this_thread_on(nodes_[thread % nodes_.size()]);
  while (await_tasks(queues_[thread])) {
    pass_prologue(thread);
    drain(thread, thread);
    help_neighbours(thread);
  }
}

void ThreadPool::start_recording() {
  recording_ = true;
  recorded_until_ms_ = steady_ms();
}

std::vector<RecordedJob> ThreadPool::stop_recording() {
  recording_ = false;
  return std::exchange(recorded_, {});
}

void ThreadPool::run_alone(const Stage& stage, bool prologue) {
  const Job& job = stage.job;
  if (recording_) {
    recorded_.push_back({steady_ms() - recorded_until_ms_, threads_for(job), job.weight_bytes,
                         job.input_bytes, prologue, std::vector<float>(job.tasks)});
    recorded_until_ms_ = steady_ms();
  }
  for (int index = 0; index < job.tasks; ++index) {
    stage.call(stage.context, index, 0);
    if (!recording_) continue;
    const double started = std::exchange(recorded_until_ms_, steady_ms());
    recorded_.back().task_ms[index] = static_cast<float>(recorded_until_ms_ - started);
  }
}

}  // namespace kapitsa::cpu
