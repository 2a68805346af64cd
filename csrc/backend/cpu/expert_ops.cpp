#include "backend/cpu/expert_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/cpu/for_each_row.h"

namespace kapitsa::cpu {
namespace {

Rows rows_in(std::vector<float>& memory, int count, int width) {
  memory.resize(std::max(memory.size(), static_cast<size_t>(count) * width));
  return {memory.data(), count, width};
}

}  // namespace

void ExpertOps::run(const Experts& experts, Rows in, Rows scores, Rows out) {
  route(experts, scores);
  sort_uses(scores.width);
  const Rows wide = rows_in(wide_, count_of(uses_), in.width);
  const Rows gate = rows_in(gate_, wide.count, experts.gate->part_rows());
  for_each_row(pool_, wide, [&](int use) {
    std::copy_n(row_of(in, use / experts.used), in.width, row_of(wide, uses_[use].place));
  });

  multiply(wide,
           std::array{Projection{experts.gate, experts.gate_bias, gate},
                      Projection{experts.up, experts.up_bias, gate}},
           &experts.activation);
  multiply(gate, std::array{Projection{experts.down, experts.down_bias, wide}});

  for_each_row(pool_, out, [&](int row) {
    for (const Use& use : std::span(uses_).subspan(row * experts.used, experts.used)) {
      kernels_.add_scaled(row_of(wide, use.place), use.weight, out.width, row_of(out, row));
    }
  });
}

void ExpertOps::route(const Experts& experts, Rows scores) {
  uses_.resize(static_cast<size_t>(scores.count) * experts.used);
  const bool by_sigmoid = experts.choice_bias != nullptr;
  const Rows ranked = by_sigmoid ? rows_in(ranked_, scores.count, scores.width) : scores;
  for_each_row(pool_, scores, [&](int row) {
    const auto sigmoid = [&](int expert) {
      return 1 / (1 + std::exp(-row_of(scores, row)[expert]));
    };
    float* score = row_of(ranked, row);
    for (int expert = 0; by_sigmoid && expert < scores.width; ++expert) {
      score[expert] = sigmoid(expert) + experts.choice_bias[expert];
    }
    const std::span<Use> best = std::span(uses_).subspan(row * experts.used, experts.used);
    // An insertion sort. Only a greater score moves up, so a tie goes to the lower index.
    for (int expert = 0; expert < scores.width; ++expert) {
      int place = std::min(expert, experts.used);
      for (; place > 0 && score[expert] > score[best[place - 1].expert]; --place) {
        if (place < experts.used) best[place] = best[place - 1];
      }
      if (place < experts.used) best[place].expert = expert;
    }

    const auto weight = [&](int expert) {
      return by_sigmoid ? sigmoid(expert) : std::exp(score[expert] - score[best[0].expert]);
    };
    float total = 0;
    if (experts.renormalize) {
      for (const Use& use : best) total += weight(use.expert);
      if (by_sigmoid) total += kSigmoidEpsilon;
    } else if (by_sigmoid) {
      total = 1;
    } else {
      for (int expert = 0; expert < scores.width; ++expert) total += weight(expert);
    }
    for (Use& use : best) {
      use.weight = weight(use.expert) / total;
      if (experts.scales != nullptr) use.weight *= experts.scales[use.expert];
    }
  });
}

// A counting sort.
void ExpertOps::sort_uses(int experts) {
  starts_.assign(experts + 1, 0);
  for (Use& use : uses_) use.place = starts_[use.expert + 1]++;
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (Use& use : uses_) use.place += starts_[use.expert];
}

void ExpertOps::multiply(Rows in, std::span<const Projection> projections,
                         const Activation* activation) {
  jobs_.clear();
  for (const Projection& projection : projections) {
    for (int expert = 0; expert + 1 < count_of(starts_); ++expert) {
      const int rows = starts_[expert + 1] - starts_[expert];
      if (rows == 0) continue;
      Projection own = projection;
      if (own.bias != nullptr) own.bias += expert * own.out.width;
      jobs_.push_back({own, expert, starts_[expert], rows});
    }
  }
  products_.run(in, jobs_, {.activation = activation});
}

}  // namespace kapitsa::cpu
