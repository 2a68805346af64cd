#include "engine/scorer.h"

#include <cmath>
#include <utility>

#include "base/check.h"
#include "base/clock.h"
#include "engine/sampler.h"

namespace kapitsa {

Scorer::Scorer(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
               int length)
    : pool_(backend, model->kv_groups),
      decoder_(std::move(model), backend),
      cache_(pool_, decoder_.model().recurrent_bytes),
      long_rope_(length > decoder_.model().short_context()) {}

Segment Scorer::with_rope(Segment segment) const {
  segment.long_rope = long_rope_;
  return segment;
}

Logits Scorer::read(std::span<const Token> tokens, int wanted) {
  require(!tokens.empty() && wanted >= 0 && wanted <= count_of(tokens), "cannot give ", wanted,
          " rows of logits for ", tokens.size(), " tokens");
  check_tokens(tokens, decoder_.model().spec.vocabulary);
  tree_.rows = 0;
  const PhaseScope phase(decoder_.backend(), Phase::kPrompt);
  const double started = steady_ms();
  const Logits logits = decoder_.forward(with_rope(cache_.chain(count_of(tokens))), tokens, wanted);
  cache_.commit_chain(count_of(tokens));
  chunk_sizer_.record(count_of(tokens), steady_ms() - started);
  return logits;
}

std::vector<TokenLogprob> Scorer::score(std::span<const Token> tokens, int alternatives) {
  const int rows = count_of(tokens) - 1;
  require(rows > 0 && alternatives >= 0, "cannot score ", tokens.size(), " tokens with ",
          alternatives, " alternatives");
  check_tokens(tokens.subspan(1), decoder_.model().choosable_tokens());
  const Logits logits = read(tokens.first(rows), rows);
  Sampler sampler(Request{});
  std::vector<TokenLogprob> scores;
  for (int row = 0; row < rows; ++row) {
    require(std::isfinite(logits.top[row].log_total), "the model's logits are not finite");
    scores.push_back(sampler.report(logits[row], logits.top[row], tokens[row + 1], alternatives));
  }
  return scores;
}

Logits Scorer::branch(const KfTree& tree) {
  check_tokens(std::span(tree.token).first(tree.rows), decoder_.model().spec.vocabulary);
  tree_ = tree;
  return decoder_.forward(with_rope(cache_.tree(tree_)), tree_.rows);
}

void Scorer::commit(int row) {
  require(row >= 0 && row < tree_.rows, "there is no tree row ", row, " to commit");
  KfPath path = {};
  path.length = tree_.depth[row] + 1;
  for (; row >= 0; row = tree_.parent[row]) path.row[tree_.depth[row]] = row;
  cache_.commit_path(path);
  tree_.rows = 0;
}

std::string Scorer::snapshot() {
  decoder_.flush(cache_);
  const std::vector<uint16_t> halves = cache_.kv().contents();
  std::string bytes;
  for (const auto part : {std::as_bytes(std::span(halves)), cache_.recurrent().bytes()}) {
    bytes.append(reinterpret_cast<const char*>(part.data()), part.size());
  }
  return bytes;
}

}  // namespace kapitsa
