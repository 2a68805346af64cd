#include "engine/engine.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/check.h"

namespace kapitsa {
namespace {

constexpr int kMostPinnedRows = 128;  // in one pass, each with its logits

}  // namespace

Engine::Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
               std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock)
    : clock_(std::move(clock)),
      context_(context),
      pool_(backend, model->kv_groups),
      decoder_(std::move(model), backend),
      drafters_(std::move(drafters)),
      round_(decoder_, budget_, drafters_, clock_),
      scheduler_(decoder_, pool_, drafters_) {
  const int most = decoder_.model().spec.context;
  require(context >= 2 && context <= most, "max_context must be from 2 to the model's ", most,
          ", not ", context);
  require(drafters_.size() <= kMaxDrafters, "at most ", kMaxDrafters,
          " drafters can feed one tree, not ", drafters_.size());
  const RowCounts rows = backend->row_counts(decoder_.model().has_experts());
  budget_.set_rows(rows.counts);
  budget_.set_wide(rows.wide);
}

Engine::Id Engine::add(Request request) {
  request.check(decoder_.model().spec.vocabulary, context_, !drafters_.empty());
  request.full_draws = decoder_.backend().deferred();
  return scheduler_.add(std::move(request), context_, clock_());
}

void Engine::step() {
  const Schedule schedule = scheduler_.schedule();
  const bool timed = schedule.chunk.sequence != nullptr;
  const double started = timed ? clock_() : 0;
  std::exception_ptr error;
  try {
    run_rounds(schedule);
  } catch (...) {
    error = std::current_exception();
  }
  scheduler_.update(schedule, timed ? clock_() - started : 0);
  if (error) std::rethrow_exception(error);
}

// Runs one round, or several if trees of a fixed size exceed kMostPinnedRows, which bounds the
// logits.
void Engine::run_rounds(const Schedule& schedule) {
  auto [rest, chunk] = schedule;
  while (!rest.empty() || chunk.sequence != nullptr) {
    size_t count = 0;
    for (int pinned = 0; count < rest.size() && pinned < kMostPinnedRows; ++count) {
      pinned += rest[count]->request().rows.value_or(0);
    }
    round_.run(rest.first(count), std::exchange(chunk, {}));
    rest = rest.subspan(count);
  }
}

std::vector<Engine::Id> Engine::failed() const {
  std::vector<Id> ids;
  for (const auto& [id, sequence] : scheduler_.sequences()) {
    if (sequence.state == Sequence::State::kFailed) ids.push_back(id);
  }
  return ids;
}

std::vector<Engine::Id> Engine::ready() const {
  std::vector<Id> ids;
  for (const auto& [id, sequence] : scheduler_.sequences()) {
    const bool failed = sequence.state == Sequence::State::kFailed;
    if (!sequence.output.tokens.empty() && !failed) ids.push_back(id);
  }
  return ids;
}

Output Engine::take(Id id) {
  const auto found = scheduler_.sequences().find(id);
  require(found != scheduler_.sequences().end(), "there is no sequence ", id);
  return found->second.take_output();
}

bool Engine::busy() const {
  return std::ranges::any_of(scheduler_.sequences(), [](const auto& item) {
    return item.second.queued() || item.second.running();
  });
}

}  // namespace kapitsa
