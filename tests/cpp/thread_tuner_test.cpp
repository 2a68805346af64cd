// Learning the thread count, on made-up machines with a made-up clock.
#include "backend/cpu/thread_tuner.h"

#include <algorithm>
#include <functional>

#include "harness.h"

namespace kapitsa::testing {
namespace {

using cpu::ThreadCountLearner;

// The time of a pass on so many threads, and how much of it the caller is held up.
struct Cost {
  double ms;
  double held_up_ms;
};
using Machine = std::function<Cost(int threads)>;

Machine idle(int cores, double ms = 60) {
  return [=](int threads) {
    const double shared = ms / std::min(threads, cores);
    const double held_up = shared * (threads > cores ? 0.5 : 0.05);
    return Cost{shared + held_up, held_up};
  };
}

// Memory is saturated by 12 threads, and each further one only lengthens the hand-overs.
Cost saturated(int threads) {
  return {20.0 / std::min(threads, 12) + 0.05 * threads, 0.05 * threads};
}

// Runs passes of uneven size and noisy time for so many seconds. Gives the speed, as a share of
// that of the best fixed count.
double share_of_best(ThreadCountLearner& learner, const Machine& machine, int most,
                     double seconds) {
  double least = HUGE_VAL;
  for (int threads = 1; threads <= most; ++threads) least = std::min(least, machine(threads).ms);
  Random random(most);
  double spent = 0;
  double ideal = 0;
  while (spent < 1000 * seconds) {
    const int rows = 1 + random.below(12);
    const double factor = (1 + 0.03 * rows) * random.between(0.9F, 1.1F);  // unlike its work
    CHECK(learner.next() >= 1 && learner.next() <= most, learner.next());
    const auto [ms, held_up_ms] = machine(learner.next());
    learner.observe({8.0 + rows, factor * ms, factor * held_up_ms});
    spent += factor * ms;
    ideal += factor * least;
  }
  return ideal / spent;
}

TEST(learning_threads_costs_next_to_nothing_where_every_core_pays) {
  for (const int cores : {2, 8, 64}) {
    for (const double pass_ms : {3, 30, 350}) {
      ThreadCountLearner learner(cores, cores);
      const Machine machine = idle(cores, pass_ms * cores);
      CHECK(share_of_best(learner, machine, cores, 5) > 0.9999, "a short run has no trial");
      const double share = share_of_best(learner, machine, cores, 600);
      CHECK(share > 0.995 && learner.best() == cores, share, " on ", cores, " at ", pass_ms);
    }
  }
}

TEST(more_threads_than_cores_are_no_slower) {
  for (const int most : {4, 16, 64}) {
    ThreadCountLearner learner(most, 2);
    const double share = share_of_best(learner, idle(2), most, 120);
    CHECK(share > 0.99 && learner.best() == 2, share, " with ", most);
  }
}

TEST(threads_beyond_the_cores_are_used_if_they_pay) {
  ThreadCountLearner learner(16, 8);
  share_of_best(learner, idle(16), 16, 30);
  CHECK(learner.best() == 16, learner.best());
}

TEST(a_large_machine_soon_drops_the_threads_that_only_cost) {
  ThreadCountLearner learner(64, 64);
  share_of_best(learner, saturated, 64, 3);
  const double share = share_of_best(learner, saturated, 64, 30);
  CHECK(share > 0.9, share, " on ", learner.best());
}

TEST(the_thread_count_follows_a_load_that_comes_and_goes) {
  for (const auto& [cores, left] : {std::pair{2, 1}, {16, 7}}) {
    const Machine busy = [free = left](int threads) {
      return threads > free ? Cost{120.0 / free, 70.0 / free} : Cost{60.0 / threads, 0};
    };
    ThreadCountLearner learner(cores, cores);
    share_of_best(learner, idle(cores), cores, 100);
    const double beside = share_of_best(learner, busy, cores, 60);
    CHECK(beside > 0.85 && learner.best() <= left, beside, " on ", learner.best());
    const double after = share_of_best(learner, idle(cores), cores, 60);
    CHECK(after > 0.9 && learner.best() == cores, after, " on ", learner.best());
  }
}

TEST(each_phase_learns_its_own_thread_count_unless_one_is_pinned) {
  cpu::ThreadPool pool(3);
  double now = 0;
  double ran = 0;
  cpu::ThreadTuner tuner(pool, 3, [&] { return now; }, [&] { return ran; });
  const auto pass = [&](Phase phase, const Machine& machine) {
    tuner.start(phase);
    pool.run({.tasks = 1, .work = 1000}, [](int /*index*/, int /*thread*/) {});
    const auto [ms, held_up_ms] = machine(pool.active());
    now += ms;
    ran += ms - held_up_ms;
    tuner.stop();
  };
  const Machine small = [](int threads) { return Cost{3.0 * threads, 3.0 * (threads - 1)}; };
  for (int round = 0; round < 500; ++round) {
    pass(Phase::kDraft, small);
    pass(Phase::kVerify, idle(3));
  }
  CHECK(tuner.best(Phase::kDraft) == 1, tuner.best(Phase::kDraft));
  CHECK(tuner.best(Phase::kVerify) == 3 && tuner.best(Phase::kPrompt) == 3, "the others");
  tuner.pin(2);
  pass(Phase::kDraft, small);
  CHECK(pool.active() == 2, pool.active());
}

}  // namespace
}  // namespace kapitsa::testing
