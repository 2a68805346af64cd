#include "engine/round.h"

#include <algorithm>
#include <numeric>

#include "kflash/tree.h"

namespace kapitsa {
namespace {

KfTree anchor_of(const Sequence& sequence) {
  KfTree tree = {};
  add_row(tree, sequence.tokens().back(), -1);
  return tree;
}

}  // namespace

Round::Round(Decoder& decoder, KfBudget& budget, std::span<const std::shared_ptr<Drafter>> drafters,
             const Clock& clock)
    : decoder_(decoder),
      budget_(budget),
      drafters_(drafters),
      clock_(clock),
      work_clock_([this] { return clock_() - decoder_.backend().queued_ms(); }),
      tap_memory_(drafters.size(), Scratch(decoder.backend())),
      tapped_(drafters.size()),
      paths_(decoder.backend()) {}

void Round::Member::take(int rows) {
  tree = planner->tree(rows);
  expected = planner->expected(rows);
  sequence->usual = {tree.rows, expected};
}

const Candidates* Round::Member::candidates() const {
  if (planner != nullptr) return &planner->candidates();
  return sequence->sampled_chain ? &sequence->sampled_chain->candidates() : nullptr;
}

void Round::run(std::span<Sequence* const> replying, PromptPiece piece) {
  piece_ = piece;
  members_.clear();
  for (Sequence* sequence : replying) {
    members_.push_back(
        {.sequence = sequence, .tree = anchor_of(*sequence), .history = sequence->cache.length()});
  }

  const double started = work_clock_();
  draft();
  draft_ms_ = work_clock_() - started;

  verify();
  if (piece.sequence != nullptr) on_behalf_of(*piece.sequence, [&] { accept_prompt(); });
  size_t accepted = 0;
  const auto conclude = [&] {
    verify_ms_ = work_clock_() - started - draft_ms_;
    for (const Member& member : std::span(members_).first(accepted)) {
      report(member);
      learn(member);
    }
  };
  try {
    for (Member& member : members_) {
      on_behalf_of(*member.sequence, [&] { accept(member); });
      ++accepted;
    }
  } catch (...) {  // those before it have had their round, and those after it will repeat theirs
    conclude();
    throw;
  }
  conclude();

  if (piece.sequence == nullptr) {
    learn_cost();
  } else if (!piece.sequence->rereads_reply()) {
    piece.sequence->output.progress.prefill_ms += draft_ms_ + verify_ms_;
  }
}

// Each sequence drafts beside the others' trees as they stand, or as they were in the last round.
// Then one budget divides the rows among all that are not pinned.
void Round::draft() {
  const double started = work_clock_();
  Company fixed;
  if (Sequence* reader = piece_.sequence) {
    const int length = reader->cache.length();
    fixed = fixed.with(piece_.rows, length, 0);
    on_behalf_of(*reader, [&] {
      for (const auto& session : reader->sessions) {
        session->catch_up(reader->tokens().first(length + piece_.rows));
      }
    });
  }
  if (members_.empty()) return;
  budget_.set_members(count_of(members_));

  for (Member& member : members_) {
    if (!member.sequence->drafting()) continue;
    Company others = fixed;
    for (const Member& other : members_) {
      if (&other == &member) continue;
      others =
          others.with(other.sequence->usual.rows, other.history, other.sequence->usual.expected);
    }
    on_behalf_of(*member.sequence, [&] { draft_member(member, others); });
  }

  divide_rows(fixed, work_clock_() - started);
}

void Round::divide_rows(Company fixed, double spent_ms) {
  shares_.clear();
  for (const Member& member : members_) {
    if (member.flexible()) {
      shares_.push_back({member.planner->weights(), member.history});
    } else {
      fixed = fixed.with(member.tree.rows, member.history, member.expected);
      member.sequence->usual = {member.tree.rows, member.expected};
    }
  }
  if (shares_.empty()) return;
  budget_.divide(shares_, fixed, spent_ms);
  auto share = shares_.begin();
  for (Member& member : members_) {
    if (member.flexible()) member.take((share++)->rows);
  }
}

void Round::draft_member(Member& member, const Company& others) {
  Sequence& sequence = *member.sequence;
  const Request& request = sequence.request();
  const PlanRequest plan = {.tokens = sequence.tokens(),
                            .sessions = sequence.sessions,
                            .steering = sequence.steering(),
                            .rows = request.rows,
                            .max_depth = sequence.tokens_left() - 1,
                            .first_round = sequence.output.progress.rounds == 0,
                            .chain = request.chain};
  if (sequence.sampled_chain) {
    member.tree =
        sequence.sampled_chain->draft(plan, budget_, others, request.sampling.seed, work_clock_);
    return;
  }
  while (planners_.size() < members_.size()) planners_.emplace_back(budget_, work_clock_);
  member.planner = &planners_[&member - members_.data()];
  member.take(member.planner->grow(plan, others));
}

// The prompt's piece goes first, so that all the rows that need logits are the last of the pass.
void Round::verify() {
  const auto mark_all = [this](bool failed) {
    if (piece_.sequence != nullptr) piece_.sequence->failed = failed;
    for (const Member& member : members_) member.sequence->failed = failed;
  };
  mark_all(true);  // a pass that breaks off may leave recurrent state half changed
  segments_.clear();
  tokens_.clear();
  reader_.sequence = nullptr;
  if (Sequence* reader = piece_.sequence) {
    const auto unread = reader->tokens().subspan(reader->cache.length());
    tokens_.assign(unread.begin(), unread.begin() + piece_.rows);
    segments_.push_back(reader->cache.chain(piece_.rows));
    if (piece_.rows == count_of(unread)) {
      reader_ = {.sequence = reader, .tree = anchor_of(*reader), .first_row = piece_.rows - 1};
    }
  }
  for (Member& member : members_) {
    member.first_row = count_of(tokens_);
    tokens_.insert(tokens_.end(), member.tree.token, member.tree.token + member.tree.rows);
    segments_.push_back(member.sequence->cache.tree(member.tree));
  }

  const int unwanted = piece_.rows - (reader_.sequence != nullptr ? 1 : 0);
  const Logits logits =
      decoder_.start(segments_, tokens_,
                     {.rows = count_of(tokens_) - unwanted, .taps = plan_taps(count_of(tokens_))});
  KfPath* paths = paths_.items<KfPath>(count_of(members_) + 1);
  const auto hand_out = [&](Member& member) {
    member.logits = logits.part(member.first_row - unwanted, member.tree.rows);
    prepare_walk(member, paths++);
  };
  if (reader_.sequence != nullptr) hand_out(reader_);
  std::ranges::for_each(members_, hand_out);
  decoder_.backend().finish();
  mark_all(false);
}

std::span<const Tap> Round::plan_taps(int rows) {
  const auto drafts = [](const Sequence* sequence) {
    return sequence != nullptr && sequence->drafting();
  };
  taps_.clear();
  if (!drafts(piece_.sequence) && std::ranges::none_of(members_, drafts, &Member::sequence))
    return {};
  const int hidden = decoder_.model().spec.hidden;
  for (size_t drafter = 0; drafter < drafters_.size(); ++drafter) {
    const std::span<const int> layers = drafters_[drafter]->taps();
    tapped_[drafter] = tap_memory_[drafter].rows(rows, count_of(layers) * hidden);
    for (int at = 0; at < count_of(layers); ++at) {
      taps_.push_back({layers[at], tapped_[drafter], at * hidden});
    }
  }
  return taps_;
}

void Round::prepare_walk(Member& member, KfPath* out) {
  const auto draw = member.sequence->plain_draw(member.logits.choosable);
  if (!draw) return;
  decoder_.backend().accept(member.tree, member.logits.rows, member.logits.top.data(), *draw, out);
  member.walked = out;
}

void Round::accept_prompt() {
  Sequence& sequence = *piece_.sequence;
  const int history = sequence.cache.length();
  sequence.cache.commit_chain(piece_.rows);
  rows_.resize(piece_.rows);
  std::iota(rows_.begin(), rows_.end(), 0);
  share_features(sequence, history);
  if (reader_.sequence == nullptr) return;
  sequence.accept(reader_.tree, reader_.logits, reader_.walked);
  Progress& progress = sequence.output.progress;
  progress.first_token_ms = progress.last_token_ms = clock_() - sequence.added_ms;
}

void Round::accept(Member& member) {
  Sequence& sequence = *member.sequence;
  const KfPath& path = member.path = sequence.accept(member.tree, member.logits, member.walked);
  sequence.cache.commit_path(path);
  rows_.assign(path.row, path.row + path.length);
  for (int& row : rows_) row += member.first_row;
  share_features(sequence, member.history);
  for (const auto& session : sequence.sessions) {
    session->commit({sequence.tokens(), member.tree, path, member.logits.top});
  }

  Progress& progress = sequence.output.progress;
  progress.rounds += 1;
  progress.drafted += member.tree.rows - 1;
  progress.accepted += path.length - 1;
  progress.last_token_ms = clock_() - sequence.added_ms;
}

void Round::share_features(const Sequence& sequence, int history) {
  for (size_t drafter = 0; drafter < sequence.sessions.size(); ++drafter) {
    if (tapped_[drafter].width == 0) continue;
    sequence.sessions[drafter]->observe(
        {sequence.tokens().subspan(history, rows_.size()), tapped_[drafter], rows_});
  }
}

void Round::report(const Member& member) const {
  Output& output = member.sequence->output;
  output.progress.draft_ms += draft_ms_;
  output.progress.verify_ms += verify_ms_;
  const Candidates* candidates = member.candidates();
  if (candidates != nullptr) output.progress.count_guesses(*candidates, member.choices());
  if (!member.sequence->request().trace) return;

  RoundTrace& trace = output.rounds.emplace_back(member.tree, member.path, draft_ms_ + verify_ms_);
  if (candidates != nullptr) trace.describe(*candidates);
  if (member.planner != nullptr && budget_.cost().measured()) {
    const Share share = {member.planner->weights(), member.history};
    const Division sizes = budget_.sizes({&share, 1}, {}, draft_ms_);
    trace.sizes.assign(sizes.options().begin(), sizes.options().end());
  }
}

void Round::learn(const Member& member) {
  if (member.planner != nullptr) {
    budget_.observe_tree(member.planner->candidates(), member.choices());
  } else if (auto& chain = member.sequence->sampled_chain) {
    chain->observe(member.path.length);
  }
}

void Round::learn_cost() {
  PassOutcome outcome = {.load = {}, .draft_ms = draft_ms_, .verify_ms = verify_ms_};
  bool speculating = false;
  for (const Member& member : members_) {
    outcome.load = outcome.load.with(member.tree.rows, member.history);
    outcome.tokens += member.path.length;
    outcome.expected += member.expected;
    if (!member.sequence->drafting()) continue;
    speculating = true;
    outcome.pinned = outcome.pinned || !member.flexible();
  }
  if (speculating) budget_.observe_pass(outcome);
}

}  // namespace kapitsa
