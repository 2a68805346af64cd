#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace kapitsa {

Engine::Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
               std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock)
    : clock_(std::move(clock)),
      context_(context),
      pool_(backend, model->kv_shape()),
      decoder_(std::move(model), backend),
      drafters_(std::move(drafters)),
      planner_(budget_, clock_) {
  const int most = decoder_.model().spec.context;
  require(context >= 2 && context <= most, "max_context must be from 2 to the model's ", most,
          ", not ", context);
  require(drafters_.size() <= kMaxDrafters, "at most ", kMaxDrafters,
          " drafters can feed one tree, not ", drafters_.size());
  const RowCounts rows = backend->row_counts(decoder_.model().spec.experts > 0);
  budget_.set_rows(rows.counts);
  budget_.set_wide(rows.wide);
}

Engine::Id Engine::add(Request request) {
  const Model& model = decoder_.model();
  request.check(model.spec.vocabulary, context_, !drafters_.empty());
  const bool speculating = request.speculate && request.rows != 1;
  Sequence sequence(std::move(request), model.vocabulary, context_, {pool_, model.delta_shape()});
  if (speculating) {
    for (const auto& drafter : drafters_) sequence.sessions.push_back(drafter->open());
  }
  sequence.added_ms = clock_();
  sequences_.emplace(next_id_, std::move(sequence));
  return next_id_++;
}

void Engine::step() {
  for (auto& [id, sequence] : sequences_) {
    if (sequence.finished()) continue;
    last_stepped_ = id;
    if (sequence.reading_prompt()) {
      read_prompt(sequence);
    } else {
      run_round(sequence);
    }
  }
}

Output Engine::take(Id id) {
  const auto found = sequences_.find(id);
  require(found != sequences_.end(), "there is no sequence ", id);
  return found->second.take_output();
}

bool Engine::busy() const {
  return std::ranges::any_of(sequences_, [](const auto& item) { return !item.second.finished(); });
}

void Engine::read_prompt(Sequence& sequence) {
  const double started = clock_();
  const auto unread = sequence.tokens().subspan(sequence.cache.length());
  const int count = std::min(pacer_.rows(), count_of(unread));
  const bool last = count == count_of(unread);
  for (const auto& session : sequence.sessions) {
    session->catch_up(sequence.tokens().first(sequence.cache.length() + count));
  }
  const Logits logits =
      decoder_.forward(sequence.cache.chain(count), unread.first(count), last ? 1 : 0);
  if (last) sequence.emit(logits[0], logits.top[0]);
  sequence.cache.commit_chain(count);

  const double ended = clock_();
  pacer_.record(count, ended - started);
  Progress& progress = sequence.output.progress;
  progress.prefill_ms += ended - started;
  if (last) progress.first_token_ms = progress.last_token_ms = ended - sequence.added_ms;
}

KfTree Engine::draft(const Sequence& sequence) {
  return planner_.plan({.tokens = sequence.tokens(),
                        .sessions = sequence.sessions,
                        .steering = sequence.steering(),
                        .rows = sequence.sessions.empty() ? 1 : sequence.request().rows,
                        .max_depth = sequence.tokens_left() - 1,
                        .first_round = sequence.output.progress.rounds == 0});
}

// Draft, verify, accept, commit, learn. Plain decoding is the same round with a tree of one row.
void Engine::run_round(Sequence& sequence) {
  const double started = clock_();
  const int history = sequence.cache.length();
  const KfTree tree = draft(sequence);
  const double drafted = clock_();

  const Logits logits = decoder_.forward(sequence.cache.tree(tree), tree.rows);
  const KfPath path = kf_accept(tree, [&](int row) {
    const Token token = sequence.emit(logits[row], logits.top[row]);
    return sequence.finished() ? kNoToken : token;
  });
  sequence.cache.commit_path(path);
  const double verified = clock_();

  Progress& progress = sequence.output.progress;
  progress.rounds += 1;
  progress.drafted += tree.rows - 1;
  progress.accepted += path.length - 1;
  progress.draft_ms += drafted - started;
  progress.verify_ms += verified - drafted;
  progress.last_token_ms = verified - sequence.added_ms;
  if (sequence.request().trace) {
    std::vector<float> probabilities(tree.rows);
    for (int row = 0; row < tree.rows; ++row) probabilities[row] = planner_.draft_probability(row);
    sequence.output.rounds.push_back({tree, std::move(probabilities), path, verified - started});
  }

  if (sequence.sessions.empty()) return;
  budget_.observe(planner_.candidates(), {.choices = sequence.tokens().last(path.length),
                                          .rows = tree.rows,
                                          .context = history,
                                          .draft_ms = drafted - started,
                                          .verify_ms = verified - drafted,
                                          .pinned = sequence.request().rows.has_value(),
                                          .expected = planner_.expected(tree.rows)});
  for (const auto& session : sequence.sessions) {
    session->commit({sequence.tokens(), tree, path, logits.top});
  }
  progress.draft_ms += clock_() - verified;
}

}  // namespace kapitsa
