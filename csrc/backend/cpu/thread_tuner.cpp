#include "backend/cpu/thread_tuner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <utility>

namespace kapitsa::cpu {
namespace {

constexpr size_t kRecentPasses = 64;
constexpr double kRecentMs = 1000;  // passes older than both this and the last few are forgotten
constexpr size_t kFewestRecent = 4;
constexpr double kLikeWork = 0.12;  // passes are compared if their work differs by less

// A trial multiplies or divides the thread count by one of these, and after a failure by the next.
// The best count may be close by, or beyond one that divides the tasks badly.
constexpr std::array kSteps = {1.5, 1.1, 2.5};

// A trial spans many of the system's time slices, unless it has clearly lost before that.
constexpr double kTrialMs = 150;
constexpr double kMostWastedMs = 20;
constexpr double kClearLoss = 1.25;
constexpr double kClearWin = 0.95;

// A trial starts once enough time has been saved up for what it may waste. These are the shares of
// each pass's time that are saved. Each failed trial doubles the savings that the next one needs,
// up to kMostHalvings times.
constexpr double kShareWithoutReason = 0.002;
constexpr double kShareForUnusedCores = 0.1;
constexpr double kShareOfHoldUps = 0.5;  // of the time held up beyond kUsualHoldUps
constexpr double kUsualHoldUps = 0.2;
constexpr int kMostHalvings = 3;

}  // namespace

ThreadCountLearner::ThreadCountLearner(int most, int cores)
    : most_(most), cores_(std::min(most, cores)), best_(cores_) {}

void ThreadCountLearner::observe(const Pass& pass) {
  if (pass.work <= 0 || pass.ms <= 0) return;
  if (trial_) return judge(*trial_, pass);
  recent_.push_back(pass);
  consider_trial(pass);
}

void ThreadCountLearner::try_more_soon() {
  if (best() < cores_) more_ = {.saved_ms = HUGE_VAL};
}

void ThreadCountLearner::consider_trial(const Pass& pass) {
  double ms = 0;
  double held_up_ms = 0;
  for (const Pass& each : recent_) {
    ms += each.ms;
    held_up_ms += std::min(each.held_up_ms, each.ms);
  }
  const bool stale = recent_.size() > kFewestRecent && ms - recent_.front().ms > kRecentMs;
  if (stale || recent_.size() > kRecentPasses) recent_.pop_front();

  const double unusual = std::max(0.0, held_up_ms / ms - kUsualHoldUps);
  fewer_.saved_ms += pass.ms * (kShareWithoutReason + kShareOfHoldUps * unusual);
  more_.saved_ms += pass.ms * (best() < cores_ ? kShareForUnusedCores : kShareWithoutReason);
  if (recent_.size() < kFewestRecent || (ms < kTrialMs && recent_.size() < kRecentPasses)) return;

  const double price = std::max(kMostWastedMs, ms / count_of(recent_));
  for (const bool more : {false, true}) {
    const auto [saved_ms, failures] = more ? more_ : fewer_;
    if (saved_ms < std::ldexp(price, std::min(failures, kMostHalvings))) continue;
    if (neighbour(more) == best_) continue;
    trial_ = Trial{.count = neighbour(more)};
    return;
  }
}

int ThreadCountLearner::neighbour(bool more) const {
  const double step = kSteps[(more ? more_ : fewer_).failures % kSteps.size()];
  if (!more) return std::max(1, static_cast<int>(best_ / step));
  return std::min(best_ < cores_ ? cores_ : most_, static_cast<int>(std::ceil(best_ * step)));
}

void ThreadCountLearner::judge(Trial& trial, const Pass& pass) {
  trial.ms += pass.ms;
  if (const std::optional<double> expected = expected_ms(pass.work)) {
    trial.compared_ms += pass.ms;
    trial.expected_ms += *expected;
  }
  const bool lost = trial.compared_ms > kClearLoss * trial.expected_ms &&
                    trial.compared_ms > trial.expected_ms + kMostWastedMs;
  const bool enough = trial.compared_ms >= kTrialMs;
  if (!lost && !enough && trial.ms < 3 * kTrialMs) return;

  Direction& direction = trial.count < best_ ? fewer_ : more_;
  if (enough && trial.compared_ms < kClearWin * trial.expected_ms) {
    // A direction that wins keeps its savings, so the next trial soon goes further the same way. A
    // step down is also followed by a trial back up, in case it won by chance.
    direction.failures = 0;
    if (trial.count > best_) fewer_.saved_ms = 0;
    best_ = trial.count;
    recent_.clear();
    try_more_soon();
    if (best() >= cores_) more_.saved_ms = 0;
  } else {
    direction = {.failures = direction.failures + 1};
  }
  trial_.reset();
}

std::optional<double> ThreadCountLearner::expected_ms(double work) const {
  Pass like;
  for (const Pass& pass : recent_) {
    if (std::abs(pass.work - work) > kLikeWork * work) continue;
    like.work += pass.work;
    like.ms += pass.ms;
  }
  return like.work > 0 ? std::optional(work * like.ms / like.work) : std::nullopt;
}

double thread_cpu_ms() {
  timespec time = {};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return 1e3 * static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_nsec);
}

ThreadTuner::ThreadTuner(ThreadPool& pool, int cores, Clock clock, Clock cpu_clock)
    : pool_(pool),
      clock_(std::move(clock)),
      cpu_clock_(std::move(cpu_clock)),
      learners_(kPhases, ThreadCountLearner(pool.threads(), cores)) {}

void ThreadTuner::start(Phase phase) {
  if (pinned_ || pool_.threads() == 1) return;
  running_ = &learners_[static_cast<size_t>(phase)];
  pool_.set_active(running_->next());
  pool_.take_totals();
  started_ms_ = clock_();
  started_cpu_ms_ = cpu_clock_();
}

void ThreadTuner::stop() {
  ThreadCountLearner* learner = std::exchange(running_, nullptr);
  if (learner == nullptr) return;
  const double ms = clock_() - started_ms_;
  const double off_core_ms = std::max(0.0, ms - (cpu_clock_() - started_cpu_ms_));
  const auto [work, waited_ms] = pool_.take_totals();
  const int before = learner->best();
  learner->observe({static_cast<double>(work), ms, waited_ms + off_core_ms});
  if (learner->best() <= before) return;
  // Cores have come free, which a phase that seldom runs would be slow to notice.
  for (ThreadCountLearner& other : learners_) other.try_more_soon();
}

void ThreadTuner::pin(std::optional<int> threads) {
  pinned_ = threads.has_value();
  pool_.set_active(threads.value_or(pool_.threads()));
}

}  // namespace kapitsa::cpu
