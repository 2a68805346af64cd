#include "backend/metal/sampling.h"

#include <algorithm>
#include <cstddef>
#include <limits>

namespace kapitsa::metal {
namespace {

static_assert(shader::kFeatures == kRankFeatures);

// It depends on the width alone, so a row's total is summed alike in every pass.
int slice_size_for(int width) {
  return static_cast<int>(std::max<int64_t>(1024, ceil_div(width, shader::kMostSlices)));
}

shader::RankingView view_of(Stream& stream, const TopChoices* top, int rows) {
  const uint64_t address = stream.pointer(top, rows).address;
  constexpr int kStride = sizeof(TopChoices) / sizeof(float);
  return {.tokens = {address + offsetof(TopChoices, token)},
          .logits = {address + offsetof(TopChoices, logit)},
          .log_totals = {address + offsetof(TopChoices, log_total)},
          .count = kTopChoices,
          .stride = kStride,
          .total_stride = kStride};
}

shader::RankingView view_of(Stream& stream, const Ranking& ranking, int rows) {
  return {.tokens = stream.pointer(ranking.tokens, rows * ranking.count),
          .logits = stream.pointer(ranking.logits, rows * ranking.count),
          .log_totals = stream.pointer(ranking.log_totals, rows),
          .count = ranking.count,
          .stride = ranking.count,
          .total_stride = 1};
}

void rank_into(Stream& stream, Rows logits, int choices, int summed, shader::RankingView out) {
  const int slice_size = slice_size_for(summed);
  const auto slices = static_cast<int>(ceil_div(summed, slice_size));
  const size_t lists = static_cast<size_t>(logits.count) * slices;
  const shader::RankArguments args = {
      .logits = stream.view(logits),
      .out = out,
      .candidates = stream.scratch<shader::Candidate>(lists * out.count),
      .totals = stream.scratch<shader::SliceTotal>(lists),
      .choices = choices,
      .summed = summed,
      .slices = slices,
      .slice_size = slice_size};
  stream.dispatch("rank_slices", args, {groups_for_simdgroups(slices), logits.count});
  stream.dispatch("merge_ranks", args, {groups_for_simdgroups(logits.count)});
}

}  // namespace

void top_choices(Stream& stream, Rows logits, int choices, TopChoices* out) {
  stream.begin();
  rank_into(stream, logits, choices, logits.width, view_of(stream, out, logits.count));
}

void rank(Stream& stream, Rows logits, int choices, const Ranking& out) {
  stream.begin();
  rank_into(stream, logits, choices, choices, view_of(stream, out, logits.count));
}

// Every row is drawn from at once. Following the path would take a dispatch for each of its rows.
void accept(Stream& stream, const KfTree& tree, Rows logits, const TopChoices* top,
            const Draw& draw, KfPath* out) {
  stream.begin();
  using Floats = std::numeric_limits<float>;
  const int slice_size = slice_size_for(draw.choices);
  const int slices =
      draw.temperature == 0 ? 0 : static_cast<int>(ceil_div(draw.choices, slice_size));
  const shader::AcceptArguments args = {
      .logits = stream.view(logits),
      .top = view_of(stream, top, tree.rows),
      .tree = stream.upload(std::span(&tree, 1)),
      .candidates = stream.scratch<shader::Candidate>(tree.rows * slices),
      .path = stream.pointer(out),
      .seed = draw.seed,
      .temperature =
          static_cast<float>(std::clamp<double>(draw.temperature, Floats::min(), Floats::max())),
      .position = draw.position,
      .choices = draw.choices,
      .slices = slices,
      .slice_size = slice_size};
  stream.dispatch("draw_slices", args, {groups_for_simdgroups(slices), tree.rows});
  stream.dispatch("accept_path", args, {});
}

void describe_ranks(Stream& stream, const Ranking& ranking, const float* gain, const float* bias,
                    Rows out) {
  stream.begin();
  const shader::DescribeArguments args = {
      .ranking = view_of(stream, ranking, out.count / ranking.count),
      .out = stream.view(out),
      .gain = stream.pointer(gain, kRankFeatures),
      .bias = stream.pointer(bias, kRankFeatures),
      .epsilon = kRankEpsilon};
  stream.dispatch("describe_ranks", args, {groups_for_threads(out.count)});
}

}  // namespace kapitsa::metal
