// The thread count changes no bit of a result, so it can follow the clock.
#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/thread_pool.h"
#include "base/clock.h"

namespace kapitsa::cpu {

// Finds the fastest thread count for one kind of pass, and follows it as the machine's load
// changes.
//
// Now and then it tries a neighbouring count, and compares those passes with recent ones of about
// the same size. A trial that loses costs time, so trials are rare unless there is a reason for
// them: fewer threads when the caller is often held up, and more while cores are left unused.
class ThreadCountLearner {
 public:
  struct Pass {
    double work = 0;  // see Job
    double ms = 0;
    double held_up_ms = 0;  // in which the caller waited for other threads, or had no core
  };

  // It starts with a thread for each core, and never goes beyond `most`.
  ThreadCountLearner(int most, int cores);

  int best() const { return best_; }
  int next() const { return trial_ ? trial_->count : best_; }
  void observe(const Pass& pass);  // that ran on next() threads

  void try_more_soon();

 private:
  struct Direction {
    double saved_ms = 0;  // that its next trial may waste
    int failures = 0;     // in a row
  };

  struct Trial {
    int count = 0;
    double ms = 0;
    double compared_ms = 0;  // of its passes for which a recent one had about the same work
    double expected_ms = 0;  // what those passes would have taken on the best count
  };

  void consider_trial(const Pass& pass);
  void judge(Trial& trial, const Pass& pass);
  int neighbour(bool more) const;
  std::optional<double> expected_ms(double work) const;

  int most_;
  int cores_;
  int best_;
  std::deque<Pass> recent_;  // on the best count
  Direction fewer_;
  Direction more_;
  std::optional<Trial> trial_;
};

double thread_cpu_ms();  // that the calling thread has run

// Times each phase of a round, and gives the pool the thread count that was learned for it. The
// counts depend on the machine's load, so they are not saved.
class ThreadTuner {
 public:
  ThreadTuner(ThreadPool& pool, int cores, Clock clock = steady_ms,
              Clock cpu_clock = thread_cpu_ms);

  // What runs between phases keeps the last one's count.
  void start(Phase phase);
  void stop();

  // Fixes the thread count of all phases. With no value, the counts are learned again.
  void pin(std::optional<int> threads);
  int best(Phase phase) const { return learners_[static_cast<size_t>(phase)].best(); }

  ThreadPool& pool() const { return pool_; }

 private:
  ThreadPool& pool_;
  Clock clock_;
  Clock cpu_clock_;
  std::vector<ThreadCountLearner> learners_;  // by phase
  bool pinned_ = false;
  ThreadCountLearner* running_ = nullptr;
  double started_ms_ = 0;
  double started_cpu_ms_ = 0;
};

}  // namespace kapitsa::cpu
