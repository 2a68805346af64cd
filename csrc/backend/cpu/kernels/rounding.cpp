// The arithmetic of calibrated quantisation; see model/calibration/. Each lane is one output.
#include "backend/cpu/kernels/multiply_add.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr int kTrials = 8;
constexpr int kColumnsAtOnce = 16;  // that share the loads of earlier columns' errors

// The codes to which a group's extreme weight is mapped, less their sign. Codes reach one further
// below zero than above, so that weight is made the negative one.
constexpr float kFourBitTrials[kTrials] = {6.7F, 7.1F, 7.45F, 7.75F, 8.05F, 8.35F, 8.7F, 9.1F};
constexpr float kSixBitTrials[kTrials] = {29.0F, 29.7F, 30.3F, 30.8F, 31.3F, 31.7F, 32.1F, 32.6F};

KAPITSA_INLINE Floats extreme_of(const float* targets) {
  Floats lows = splat(0);
  Floats highs = splat(0);
  for (int column = 0; column < kRoundedGroup; ++column) {
    lows = min(lows, load(targets + column * kStrip));
    highs = max(highs, load(targets + column * kStrip));
  }
  float low[kLanes];
  float high[kLanes];
  store(low, lows);
  store(high, highs);
  for (int lane = 0; lane < kLanes; ++lane)
    low[lane] = high[lane] > -low[lane] ? high[lane] : low[lane];
  return load(low);
}

struct Trials {
  // Each column's target until it is rounded, and then its error.
  alignas(kCacheLine) float columns[kRoundedGroup][kTrials][kLanes];
  float scales[kTrials][kLanes];
  float losses[kTrials][kLanes];
};

KAPITSA_INLINE Floats inverse_of(Floats scale) { return scale / fma(scale, scale, splat(1e-30F)); }

// Gives kColumnsAtOnce columns from `start` on the feedback of the group's earlier ones.
void feed_columns(const RoundingTask& task, int first, int start, Trials& trials) {
  multiply_add(MultiplyAdd<float>{.rows = kColumnsAtOnce,
                                  .vectors = kTrials,
                                  .steps = start,
                                  .left = task.feedback + (first + start) * task.columns + first,
                                  .left_stride = task.columns,
                                  .right = trials.columns[0][0],
                                  .right_step = kTrials * kLanes,
                                  .right_vector = kLanes,
                                  .sums = trials.columns[start][0],
                                  .sums_stride = kTrials * kLanes,
                                  .from_zero = false,
                                  .upcoming = trials.columns});
}

// Rounds one vector of a group under each trial scale. `targets` are its weights, with the feedback
// of earlier groups.
void try_scales(const RoundingTask& task, int first, const float* weights, const float* targets,
                Trials& trials) {
  const Floats extreme = extreme_of(targets);
  const auto limit = static_cast<float>(1 << (task.bits - 1));
  Floats inverses[kTrials];
  for (int trial = 0; trial < kTrials; ++trial) {
    Half halves[kLanes];
    store(halves, extreme / splat(-(task.bits == 4 ? kFourBitTrials : kSixBitTrials)[trial]));
    store(trials.scales[trial], load(halves));
    store(trials.losses[trial], splat(0));
    inverses[trial] = inverse_of(load(halves));
  }
  const bool feeds = task.feedback != nullptr;
  for (int column = 0; column < kRoundedGroup; ++column) {
    const int start = column - column % kColumnsAtOnce;
    if (column == start) {
      for (int at = start; at < start + kColumnsAtOnce; ++at) {
        for (float* target : trials.columns[at]) store(target, load(targets + at * kStrip));
      }
      if (feeds && start > 0) feed_columns(task, first, start, trials);
    }
    Floats target[kTrials];
    KAPITSA_UNROLL
    for (int trial = 0; trial < kTrials; ++trial)
      target[trial] = load(trials.columns[column][trial]);
    for (int earlier = start; feeds && earlier < column; ++earlier) {
      const Floats share = splat(task.feedback[(first + column) * task.columns + first + earlier]);
      KAPITSA_UNROLL
      for (int trial = 0; trial < kTrials; ++trial) {
        target[trial] = fma(share, load(trials.columns[earlier][trial]), target[trial]);
      }
    }
    const Floats cost = splat(feeds ? task.costs[first + column] : 1);
    const Floats rounder = splat(0x1.8p23F);
    KAPITSA_UNROLL
    for (int trial = 0; trial < kTrials; ++trial) {
      const Floats code =
          clamp(target[trial] * inverses[trial], -limit, limit - 1) + rounder - rounder;
      const Floats rounded = code * load(trials.scales[trial]);
      const Floats miss = target[trial] - rounded;
      store(trials.columns[column][trial], load(weights + column * kStrip) - rounded);
      store(trials.losses[trial], fma(miss * cost, miss, load(trials.losses[trial])));
    }
  }
}

// Each lane's best trial gives its errors, and the codes follow from those.
void keep_best(const RoundingTask& task, int first, int first_output, const Trials& trials) {
  float* scales = task.scales + first / kRoundedGroup * kStrip + first_output;
  float chosen[kTrials][kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    int best = 0;
    for (int trial = 1; trial < kTrials; ++trial) {
      if (trials.losses[trial][lane] < trials.losses[best][lane]) best = trial;
    }
    chosen[best][lane] = 1;
    scales[lane] = trials.scales[best][lane];
  }
  const Floats inverse = inverse_of(load(scales));
  const Floats centre = splat(static_cast<float>(1 << (task.bits - 1)));
  for (int column = 0; column < kRoundedGroup; ++column) {
    Floats error = splat(0);
    KAPITSA_UNROLL
    for (int trial = 0; trial < kTrials; ++trial)
      error = fma(load(chosen[trial]), load(trials.columns[column][trial]), error);
    const int at = (first + column) * kStrip + first_output;
    store_codes(reinterpret_cast<int8_t*>(task.codes + at),
                fma(load(task.weights + at) - error, inverse, centre));
    store(task.weights + at, error);
  }
}

}  // namespace

void round_strip(const RoundingTask& task) {
  Trials trials;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  alignas(kCacheLine) float targets[kRoundedGroup * kStrip];
  for (int first = 0; first < task.columns; first += kRoundedGroup) {
    const float* weights = task.weights + first * kStrip;
    std::memcpy(targets, weights, sizeof targets);
    // A group at a time, which stays in the first-level cache.
    for (int earlier = 0; task.feedback != nullptr && earlier < first; earlier += kRoundedGroup) {
      const float* errors = task.weights + earlier * kStrip;
      multiply_add(MultiplyAdd<float>{.rows = kRoundedGroup,
                                      .vectors = kStrip / kLanes,
                                      .steps = kRoundedGroup,
                                      .left = task.feedback + first * task.columns + earlier,
                                      .left_stride = task.columns,
                                      .right = errors,
                                      .right_step = kStrip,
                                      .right_vector = kLanes,
                                      .sums = targets,
                                      .sums_stride = kStrip,
                                      .from_zero = false,
                                      .upcoming = errors});
    }
    for (int output = 0; output < kStrip; output += kLanes) {
      try_scales(task, first, weights + output, targets + output, trials);
      keep_best(task, first, output, trials);
    }
  }
}

void add_gram(const GramTask& task) {
  const int stride = task.size + kLanes;  // so that a strip does not fall into a few cache sets
  for (int first = 0; first < task.size; first += kLanes) {
    for (int t = 0; t < task.count; ++t) {
      for (int i = first; i < first + kLanes; ++i) {
        task.transposed[i * task.count + t] = task.values[t * stride + i];
      }
    }
  }
  for (int first = 0; first < task.size; first += kStrip) {
    multiply_add(MultiplyAdd<float>{.rows = first + kStrip,
                                    .vectors = kStrip / kLanes,
                                    .steps = task.count,
                                    .left = task.transposed,
                                    .left_stride = task.count,
                                    .right = task.values + first,
                                    .right_step = stride,
                                    .right_vector = kLanes,
                                    .sums = task.sums + first,
                                    .sums_stride = task.size,
                                    .from_zero = false,
                                    .upcoming = task.transposed});
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
