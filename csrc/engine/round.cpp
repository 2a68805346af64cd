#include "engine/round.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kflash/tree.h"

namespace kapitsa {
namespace {

// While other prompts wait, an untried drafter reads a prompt only once in so many tokens.
constexpr int kMostUnreadTokens = 256;
// A drafter reads along with a prompt if its StepValue::profit is above this.
constexpr double kClearProfit = 0.1;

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
      planner_(budget, drafters, work_clock_),
      capture_memory_(drafters.size(), Scratch(decoder.backend())),
      captured_(drafters.size()),
      paths_(decoder.backend()) {}

void Round::Slot::take(int rows) {
  tree = grown->rows().tree(rows);
  expected = grown->rows().expected(rows);
}

const Candidates* Round::Slot::candidates() const {
  if (grown != nullptr) return &grown->candidates();
  return sequence->sampled_chain ? &sequence->sampled_chain->candidates() : nullptr;
}

void Round::run(std::span<Sequence* const> decoding, PrefillChunk chunk) {
  chunk_ = chunk;
  const bool before_reply = chunk.sequence != nullptr && !chunk.sequence->has_reply();
  slots_.clear();
  for (Sequence* sequence : decoding) {
    slots_.push_back(
        {.sequence = sequence, .tree = anchor_of(*sequence), .history = sequence->cache.length()});
  }

  const double started = work_clock_();
  draft();
  draft_ms_ = work_clock_() - started;

  try {
    verify();
  } catch (...) {  // a pass that breaks off may leave recurrent state half changed
    if (chunk.sequence != nullptr) chunk.sequence->state = Sequence::State::kFailed;
    for (Sequence* sequence : decoding) sequence->state = Sequence::State::kFailed;
    throw;
  }
  if (chunk.sequence != nullptr) on_behalf_of(*chunk.sequence, [&] { accept_prefill(); });
  size_t accepted = 0;
  const auto conclude = [&] {
    verify_ms_ = work_clock_() - started - draft_ms_;
    for (const Slot& slot : std::span(slots_).first(accepted)) {
      report(slot);
      learn(slot);
    }
  };
  try {
    for (Slot& slot : slots_) {
      on_behalf_of(*slot.sequence, [&] { accept(slot); });
      ++accepted;
    }
  } catch (...) {  // earlier slots have finished their round, and later ones will repeat theirs
    conclude();
    throw;
  }
  conclude();

  if (chunk.sequence == nullptr) {
    learn_cost();
  } else if (before_reply) {
    chunk.sequence->output.progress.prefill_ms += draft_ms_ + verify_ms_;
  }
}

// The sizes that the budget does not choose are settled first. It then divides the rows that are
// left among the other sequences, unless waiting prompts have a better use for them.
void Round::draft() {
  const PhaseScope phase(decoder_.backend(), slots_.empty() ? Phase::kPrompt : Phase::kDraft);
  const double started = work_clock_();
  Batch prompt;
  if (chunk_.sequence != nullptr) {
    // Each of its rows is as useful as an accepted guess.
    prompt = prompt.with(chunk_.rows, chunk_.sequence->cache.length(), chunk_.rows);
    on_behalf_of(*chunk_.sequence, [&] { show_chunk_to_drafters(); });
  }
  if (slots_.empty()) return;
  budget_.set_batch_size(count_of(slots_));

  draft_chains(prompt);
  grow_trees(true, {});
  const Batch others = settled(prompt);
  const auto anchors = static_cast<int>(std::ranges::count_if(slots_, &Slot::flexible));
  if (anchors > 0 && !chunk_.others_wait && budget_.has_room(others.load.rows + anchors)) {
    grow_trees(false, others);
    allocate_rows(others, work_clock_() - started);
  }
  for (const Slot& slot : slots_) slot.sequence->usual = {slot.tree.rows, slot.expected};
}

// A drafter reads the prompt along with the target if it is known to pay in a batch of the coming
// size. If it is known not to, it reads only when it is first asked to guess. Where nothing is
// known it reads along too, unless other prompts wait. The reply may then end before any drafting,
// so it keeps up only with a long prompt, whose start the waiting prompts may share.
void Round::show_chunk_to_drafters() const {
  const Sequence& sequence = *chunk_.sequence;
  const int start = sequence.cache.length();
  const int end = start + chunk_.rows;
  const bool can_wait = chunk_.others_wait && start / kMostUnreadTokens == end / kMostUnreadTokens;
  const bool shared = chunk_.batch > 1 && sequence.sized_by_budget();
  for (int drafter = 0; drafter < count_of(sequence.sessions); ++drafter) {
    const auto profit = shared ? budget_.profit(drafter, chunk_.batch) : std::nullopt;
    if (profit ? *profit > kClearProfit : !can_wait) {
      sequence.sessions[drafter]->catch_up(sequence.tokens().first(end));
    }
  }
}

// Each chain's length is chosen as if the other sequences kept their trees of the last round.
void Round::draft_chains(const Batch& prompt) {
  std::vector<Sequence*> sequences;
  for (const Slot& slot : slots_) {
    if (!slot.sequence->sampled_chain) continue;
    Batch others = prompt;
    for (const Slot& other : slots_) {
      const TreeOption& usual = other.sequence->usual;
      if (&other != &slot) others = others.with(usual.rows, other.history, usual.expected);
    }
    slot.sequence->sampled_chain->restart(*slot.sequence, budget_, others);
    sequences.push_back(slot.sequence);
  }
  SampledChain::grow(std::move(sequences), drafters_, work_clock_);
  for (Slot& slot : slots_) {
    if (const auto& chain = slot.sequence->sampled_chain) slot.tree = chain->tree();
  }
}

// Grows either the trees whose size is pinned, or the others.
void Round::grow_trees(bool pinned, const Batch& others) {
  grown_.resize(std::max(grown_.size(), slots_.size()));
  growing_.clear();
  for (Slot& slot : slots_) {
    Sequence& sequence = *slot.sequence;
    if (!sequence.drafting() || sequence.sampled_chain || slot.flexible() == pinned) continue;
    slot.grown = growing_.emplace_back(&grown_[&slot - slots_.data()]);
    slot.grown->restart(sequence, budget_.allowed_rows().back());
  }
  planner_.grow(growing_, others);
  for (Slot& slot : slots_) {
    if (pinned && slot.grown != nullptr) slot.take(slot.grown->rows().size());
  }
}

Batch Round::settled(Batch prompt) const {
  for (const Slot& slot : slots_) {
    if (!slot.flexible()) prompt = prompt.with(slot.tree.rows, slot.history, slot.expected);
  }
  return prompt;
}

void Round::allocate_rows(const Batch& others, double spent_ms) {
  trees_.clear();
  for (const Slot& slot : slots_) {
    if (slot.flexible()) trees_.push_back({slot.grown->rows().weights(), slot.history});
  }
  budget_.allocate_rows(trees_, others, spent_ms);
  auto drafted = trees_.begin();
  for (Slot& slot : slots_) {
    if (slot.flexible()) slot.take((drafted++)->rows);
  }
}

// The prompt's chunk goes first, so that all the rows that need logits are the last of the pass.
void Round::verify() {
  const PhaseScope phase(decoder_.backend(),
                         chunk_.sequence != nullptr ? Phase::kPrompt : Phase::kVerify);
  segments_.clear();
  tokens_.clear();
  prompt_end_.sequence = nullptr;
  if (Sequence* prefilling = chunk_.sequence) {
    const auto rest = prefilling->tokens().subspan(prefilling->cache.length());
    tokens_.assign(rest.begin(), rest.begin() + chunk_.rows);
    segments_.push_back(prefilling->cache.chain(chunk_.rows));
    segments_.back().long_rope = prefilling->long_rope();
    if (chunk_.rows == count_of(rest)) {
      prompt_end_ = {
          .sequence = prefilling, .tree = anchor_of(*prefilling), .first_row = chunk_.rows - 1};
    }
  }
  for (Slot& slot : slots_) {
    slot.first_row = count_of(tokens_);
    tokens_.insert(tokens_.end(), slot.tree.token, slot.tree.token + slot.tree.rows);
    segments_.push_back(slot.sequence->cache.tree(slot.tree));
    segments_.back().long_rope = slot.sequence->long_rope();
  }

  const int unwanted = chunk_.rows - (prompt_end_.sequence != nullptr ? 1 : 0);
  const Logits logits = decoder_.start(
      segments_, tokens_,
      {.rows = count_of(tokens_) - unwanted, .captures = plan_captures(count_of(tokens_))});
  KfPath* paths = paths_.items<KfPath>(count_of(slots_) + 1);
  const auto hand_out = [&](Slot& slot) {
    slot.logits = logits.part(slot.first_row - unwanted, slot.tree.rows);
    prepare_walk(slot, paths++);
  };
  if (prompt_end_.sequence != nullptr) hand_out(prompt_end_);
  std::ranges::for_each(slots_, hand_out);
  decoder_.backend().finish();
  walk_on_host();
}

std::span<const Capture> Round::plan_captures(int rows) {
  const auto drafts = [](const Sequence* sequence) {
    return sequence != nullptr && sequence->drafting();
  };
  captures_.clear();
  if (!drafts(chunk_.sequence) && std::ranges::none_of(slots_, drafts, &Slot::sequence)) return {};
  const int hidden = decoder_.model().spec.hidden;
  for (size_t drafter = 0; drafter < drafters_.size(); ++drafter) {
    const std::span<const int> layers = drafters_[drafter]->target_layers();
    captured_[drafter] = capture_memory_[drafter].rows(rows, count_of(layers) * hidden);
    for (int at = 0; at < count_of(layers); ++at) {
      captures_.push_back({layers[at], captured_[drafter], at * hidden});
    }
  }
  return captures_;
}

void Round::prepare_walk(Slot& slot, KfPath* out) {
  const auto draw = slot.sequence->plain_draw(slot.logits.choosable);
  if (!draw) return;
  decoder_.backend().accept(slot.tree, slot.logits.rows, slot.logits.top.data(), *draw, out);
  slot.walked = out;
}

// Samples the paths that the backend has not, each sequence on a thread of its own. A constraint
// may call into the host's program, so its sequence is left for accept() on the calling thread.
void Round::walk_on_host() {
  std::vector<Slot*> slots;
  for (Slot& slot : slots_) {
    if (slot.walked == nullptr && !slot.sequence->request().constraint) slots.push_back(&slot);
  }
  if (slots.empty()) return;
  decoder_.backend().host().for_each(count_of(slots), [&](int at) {
    Slot& slot = *slots[at];
    slot.path = slot.sequence->walk(slot.tree, slot.logits);
    slot.walked = &slot.path;
  });
}

void Round::accept_prefill() {
  Sequence& sequence = *chunk_.sequence;
  const int history = sequence.cache.length();
  sequence.cache.commit_chain(chunk_.rows);
  rows_.resize(chunk_.rows);
  std::iota(rows_.begin(), rows_.end(), 0);
  pass_features(sequence, history);
  if (prompt_end_.sequence == nullptr) return;
  sequence.accept(prompt_end_.tree, prompt_end_.logits, prompt_end_.walked);
  Progress& progress = sequence.output.progress;
  progress.first_token_ms = progress.last_token_ms = clock_() - sequence.added_ms;
}

void Round::accept(Slot& slot) {
  Sequence& sequence = *slot.sequence;
  const KfPath& path = slot.path = sequence.accept(slot.tree, slot.logits, slot.walked);
  sequence.cache.commit_path(path);
  rows_.assign(path.row, path.row + path.length);
  for (int& row : rows_) row += slot.first_row;
  pass_features(sequence, slot.history);
  for (const auto& session : sequence.sessions) {
    session->commit({sequence.tokens(), slot.tree, path, slot.logits.top});
  }

  Progress& progress = sequence.output.progress;
  progress.rounds += 1;
  progress.drafted += slot.tree.rows - 1;
  progress.accepted += path.length - 1;
  progress.last_token_ms = clock_() - sequence.added_ms;
}

void Round::pass_features(const Sequence& sequence, int history) {
  if (!sequence.drafting()) return;
  for (size_t drafter = 0; drafter < drafters_.size(); ++drafter) {
    if (captured_[drafter].width == 0) continue;
    sequence.sessions[drafter]->observe(
        {sequence.tokens().subspan(history, rows_.size()), captured_[drafter], rows_});
  }
}

void Round::report(const Slot& slot) const {
  Output& output = slot.sequence->output;
  output.progress.draft_ms += draft_ms_;
  output.progress.verify_ms += verify_ms_;
  const Candidates* candidates = slot.candidates();
  if (candidates != nullptr) output.progress.count_guesses(*candidates, slot.choices());
  if (!slot.sequence->request().trace) return;

  RoundTrace& trace = output.rounds.emplace_back(slot.tree, slot.path, draft_ms_ + verify_ms_);
  if (candidates != nullptr) trace.describe(*candidates);
  if (slot.grown != nullptr && budget_.cost().measured()) {
    const DraftedTree drafted = {slot.grown->rows().weights(), slot.history};
    const RowAllocation sizes = budget_.sizes({&drafted, 1}, {}, draft_ms_);
    trace.sizes.assign(sizes.options().begin(), sizes.options().end());
  }
}

void Round::learn(const Slot& slot) {
  if (slot.grown != nullptr) {
    budget_.observe_tree(slot.grown->candidates(), slot.choices());
  } else if (auto& chain = slot.sequence->sampled_chain) {
    chain->observe(slot.path.length);
  }
}

void Round::learn_cost() {
  PassOutcome outcome = {.load = {}, .draft_ms = draft_ms_, .verify_ms = verify_ms_};
  bool speculating = false;
  for (const Slot& slot : slots_) {
    outcome.load = outcome.load.with(slot.tree.rows, slot.history);
    outcome.tokens += slot.path.length;
    outcome.expected += slot.expected;
    if (!slot.sequence->drafting()) continue;
    speculating = true;
    outcome.pinned = outcome.pinned || !slot.flexible();
  }
  if (speculating) budget_.observe_pass(outcome);
}

}  // namespace kapitsa
