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

// Top is const for rankings that the kernel only reads, so that the stream records no write.
template <typename Top>
shader::RankingView view_of(Stream& stream, Top* top, int rows) {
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

shader::PenaltiesView view_of(Stream& stream, const Penalties& penalties) {
  static_assert(sizeof(Penalties::Used) == sizeof(shader::UsedToken));
  return {.used = {stream.upload(std::span(penalties.used)).address},
          .count = count_of(penalties.used),
          .repetition = static_cast<float>(penalties.repetition),
          .presence = static_cast<float>(penalties.presence),
          .frequency = static_cast<float>(penalties.frequency)};
}

float temperature_of(const Draw& draw) {
  using Floats = std::numeric_limits<float>;
  return static_cast<float>(std::clamp<double>(draw.temperature, Floats::min(), Floats::max()));
}

// A copy, in scratch memory: the host may still read the logits themselves.
Rows penalized(Stream& stream, Rows logits, Pointer<const KfTree> tree,
               const Penalties& penalties) {
  const Rows out = {stream.scratch_memory<float>(static_cast<size_t>(logits.count) * logits.width),
                    logits.count, logits.width};
  const shader::PenaltyArguments args = {.logits = stream.input(logits),
                                         .out = stream.view(out),
                                         .tree = tree,
                                         .penalties = view_of(stream, penalties)};
  stream.dispatch("penalize", args, {ceil_div(out.width, shader::kPenaltySlice), out.count});
  return out;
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
  const int slice_size = slice_size_for(draw.choices);
  const bool greedy = draw.temperature == 0;
  const bool filtered = !greedy && draw.top_k > 0;
  const auto slices = static_cast<int>(greedy     ? 0
                                       : filtered ? 1
                                                  : ceil_div(draw.choices, slice_size));
  const Pointer<const KfTree> own_tree = stream.upload(std::span(&tree, 1));
  logits = slice(logits, 0, tree.rows);
  if (draw.penalties.any()) logits = penalized(stream, logits, own_tree, draw.penalties);
  shader::RankingView best = view_of(stream, top, tree.rows);
  if (filtered || draw.penalties.any()) {
    const int count = filtered ? draw.top_k : 1;
    const size_t places = static_cast<size_t>(tree.rows) * count;
    best = view_of(stream,
                   {stream.scratch_memory<Token>(places), stream.scratch_memory<float>(places),
                    stream.scratch_memory<float>(tree.rows), count},
                   tree.rows);
    rank_into(stream, logits, draw.choices, draw.choices, best);
  }
  const shader::AcceptArguments args = {
      .logits = stream.input(logits),
      .top = best,
      .tree = own_tree,
      .candidates = stream.scratch<shader::Candidate>(tree.rows * slices),
      .path = stream.pointer(out),
      .seed = draw.seed,
      .temperature = temperature_of(draw),
      .position = draw.position,
      .choices = draw.choices,
      .slices = slices,
      .slice_size = slice_size,
      .top_p = static_cast<float>(draw.top_p),
      .min_p = static_cast<float>(draw.min_p)};
  if (filtered) {
    stream.dispatch("draw_filtered", args, {groups_for_simdgroups(tree.rows)});
  } else {
    stream.dispatch("draw_slices", args, {groups_for_simdgroups(slices), tree.rows});
  }
  stream.dispatch("accept_path", args, {});
}

void guess(Stream& stream, const TopChoices* top, const Draw& draw, Token* out) {
  stream.begin();
  const shader::GuessArguments args = {.top = view_of(stream, top, 1),
                                       .penalties = view_of(stream, draw.penalties),
                                       .out = stream.pointer(out),
                                       .seed = draw.seed,
                                       .temperature = temperature_of(draw),
                                       .position = draw.position,
                                       .top_k = draw.top_k,
                                       .top_p = static_cast<float>(draw.top_p),
                                       .min_p = static_cast<float>(draw.min_p),
                                       .filtered_out = draw.temperature > 0 ? kFilteredOut : 0};
  stream.dispatch("guess", args, {.simdgroups = 1});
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
