#include "engine/scheduler.h"

#include <algorithm>
#include <new>
#include <utility>

#include "kapitsa/error.h"

namespace kapitsa {
namespace {

using State = Sequence::State;

constexpr int kTokensWorthASnapshot = 16;
constexpr int kTokensWorthTheDisk = 32;

Drafter::Memory most_demanding(std::span<const std::shared_ptr<Drafter>> drafters) {
  Drafter::Memory most = Drafter::Memory::kNone;
  for (const auto& drafter : drafters) most = std::max(most, drafter->memory());
  return most;
}

Reader reader_of(const Sequence& sequence) { return {sequence.scope().key, sequence.drafting()}; }

// How many of the first tokens of `prompt`, which belongs to `sequence`, could be reused from the
// cache of `other`. Nothing is shared between scopes.
int shared_start(const Sequence& sequence, std::span<const Token> prompt, const Sequence& other) {
  return sequence.scope().key == other.scope().key ? common_start(prompt, other.tokens()) : 0;
}

void restore(Sequence& sequence, const Snapshot& snapshot, int length) {
  sequence.cache = snapshot.cache.fork(length);
  for (size_t at = 0; at < std::min(sequence.sessions.size(), snapshot.sessions.size()); ++at) {
    if (snapshot.sessions[at]) sequence.sessions[at] = snapshot.sessions[at]->fork(length);
  }
}

}  // namespace

int64_t running_bytes(const Model& model, Backend& backend,
                      std::span<const std::shared_ptr<Drafter>> drafters, int tokens) {
  const int64_t slots = round_up(tokens, kBlockTokens);
  int64_t bytes = kv_bytes(backend, model.kv_groups, slots) +
                  static_cast<int64_t>(model.recurrent_bytes.footprint());
  for (const auto& drafter : drafters) bytes += drafter->session_bytes(slots);
  return bytes;
}

Scheduler::Scheduler(Decoder& decoder, KvPool& pool,
                     std::span<const std::shared_ptr<Drafter>> drafters)
    : decoder_(decoder), pool_(pool), drafters_(drafters), prefixes_(most_demanding(drafters)) {}

void Scheduler::set_cache_capacity(size_t bytes) {
  cache_capacity_ = bytes;
  fit_prefix_cache();
}

Scheduler::Id Scheduler::add(Request request, int context, double now_ms) {
  Sequence sequence(std::move(request), decoder_.model(), context, empty_cache());
  sequence.open_sessions(drafters_);
  if (sequence.drafting() && sequence.request().sampling.by_ratio()) {
    sequence.sampled_chain = std::make_unique<SampledChain>();
  }
  sequence.added_ms = now_ms;
  sequences_.emplace(next_id_, std::move(sequence));
  return next_id_++;
}

void Scheduler::remove(Id id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  if (found->second.running()) release(found->second, State::kFinished);
  sequences_.erase(found);
}

Schedule Scheduler::schedule() {
  preempt_outgrown();
  preempt_over_limit();
  decoding_.clear();
  for (auto& [id, sequence] : sequences_) {
    if (sequence.state == State::kDecode) decoding_.push_back(&sequence);
  }
  const int rows = chunk_sizer().rows();
  const std::vector<Sequence*> prompts = admissible_prompts();
  Sequence* prompt = next_prompt(prompts, rows);
  if (prompt != nullptr && prompt->queued()) start_prefill(*prompt);
  fit_prefix_cache();
  if (prompt == nullptr) return {decoding_, {}};
  const int to_checkpoint = prompt->next_checkpoint() - prompt->cache.length();
  at_checkpoint_ = to_checkpoint <= rows;
  const bool others_wait = std::ranges::any_of(sequences_, [&](const auto& item) {
    return &item.second != prompt && (item.second.queued() || item.second.state == State::kPrefill);
  });
  const int batch = count_of(decoding_) + count_of(prompts);
  return {decoding_, {prompt, std::min(rows, to_checkpoint), others_wait, batch}};
}

void Scheduler::update(const Schedule& done, double pass_ms) {
  for (auto& [id, sequence] : sequences_) {
    if (sequence.running() && sequence.reached_end()) release(sequence, State::kFinished);
  }
  Sequence* prompt = done.chunk.sequence;
  if (prompt == nullptr) return;
  chunk_sizer().record(done.chunk.rows, pass_ms);
  if (prompt->state != State::kPrefill) return;
  if (prompt->cache.length() >= count_of(prompt->prefill_tokens())) {
    prompt->state = State::kDecode;
  } else if (at_checkpoint_) {
    cache_prefix(*prompt);
  }
}

int64_t Scheduler::bytes_of(const Sequence& sequence) const {
  return running_bytes(decoder_.model(), pool_.backend(),
                       drafters_.first(sequence.drafting() ? drafters_.size() : 0),
                       count_of(sequence.tokens()));
}

Scheduler::Usage Scheduler::usage() const {
  Usage usage;
  for (const auto& [id, sequence] : sequences_) {
    if (!sequence.running()) continue;
    usage.sequences += 1;
    usage.bytes += bytes_of(sequence);
  }
  return usage;
}

// By the exactness contract, a reply that is prefilled again goes on as it would have.
void Scheduler::preempt_over_limit() {
  for (auto at = sequences_.end(); at != sequences_.begin();) {
    if (const Usage used = usage(); used.sequences <= 1 || used.bytes <= memory_limit_) return;
    Sequence& sequence = (--at)->second;  // the youngest first
    if (sequence.running()) preempt(sequence);
  }
}

// A text that passes the short context is read again, with LongRoPE's long table.
void Scheduler::preempt_outgrown() {
  for (auto& [id, sequence] : sequences_) {
    if (!sequence.running() || !sequence.outgrown()) continue;
    preempt(sequence);
  }
}

void Scheduler::preempt(Sequence& sequence) {
  release(sequence, State::kPreempted);
  sequence.choose_rope();
  on_behalf_of(sequence, [&] { sequence.open_sessions(drafters_); });
}

void Scheduler::fit_prefix_cache() {
  const int64_t left = std::max<int64_t>(0, memory_limit_ - usage().bytes);
  prefixes_.set_capacity(std::min(cache_capacity_, static_cast<size_t>(left)));
}

// The prompts that are in prefill, and the waiting ones that fit beside the running sequences.
// Prompts start in the order of their arrival, so that short ones cannot keep a long one out.
std::vector<Sequence*> Scheduler::admissible_prompts() {
  Usage used = usage();
  std::vector<Sequence*> prompts;
  bool full = false;
  for (auto& [id, sequence] : sequences_) {
    if (sequence.queued() && !full) {
      used.sequences += 1;
      used.bytes += bytes_of(sequence);
      full = used.sequences > 1 && (used.sequences > kMostRunning || used.bytes > memory_limit_);
      if (!full) prompts.push_back(&sequence);
    }
    if (sequence.state == State::kPrefill) prompts.push_back(&sequence);
  }
  return prompts;
}

// The oldest prompt, so that later ones with the same start find it in the cache. But in every
// other pass, one that a single chunk would finish may overtake it, unless it would read
// what the oldest is about to.
Sequence* Scheduler::next_prompt(std::span<Sequence* const> prompts, int rows) {
  const bool may_overtake = !std::exchange(overtaken_, false);
  if (prompts.empty()) return nullptr;
  if (!may_overtake || prompts[0]->queued()) return prompts[0];
  for (Sequence* sequence : prompts.subspan(1)) {
    const std::span<const Token> tokens = sequence->prefill_tokens();
    const int known = sequence->queued() ? prefixes_.find(tokens, reader_of(*sequence)).length
                                         : sequence->cache.length();
    if (count_of(tokens) - known <= rows && !gains_by_waiting(*sequence, known, *prompts[0])) {
      overtaken_ = true;
      return sequence;
    }
  }
  return prompts[0];
}

// Whether the oldest prompt is about to cache more of this one's start than the `known` tokens.
bool Scheduler::gains_by_waiting(const Sequence& sequence, int known,
                                 const Sequence& oldest) const {
  const int common = shared_start(sequence, sequence.prefill_tokens(), oldest);
  if (!prefixes_.rewinds(oldest.cache, oldest.drafting())) {
    return oldest.next_checkpoint() <= common && common > known;
  }
  return common - std::max(known, oldest.cache.length()) >= kTokensWorthASnapshot;
}

// Takes a snapshot of each running sequence that starts as this prompt does, so that the prompt can
// resume from it. A snapshot forces that sequence to copy its last KV block, so one is taken only
// if it gives the prompt more than the cache does already.
void Scheduler::share_running_prefix(const Sequence& sequence) {
  const std::span<const Token> prompt = sequence.prefill_tokens();
  int cached = prefixes_.find(prompt, reader_of(sequence)).length;
  for (auto& [id, other] : sequences_) {
    if (!other.running() || other.cache.recurrent().exists()) continue;
    const int common = shared_start(sequence, prompt, other);
    const int gain = std::min({common, other.cache.length(), count_of(prompt) - 1}) - cached;
    const bool worthwhile = gain >= (common == count_of(prompt) ? 1 : kTokensWorthASnapshot);
    if (worthwhile && prefixes_.can_cut(other.cache, other.drafting(), common)) {
      cache_prefix(other);
      cached = prefixes_.find(prompt, reader_of(sequence)).length;
    }
  }
}

void Scheduler::start_prefill(Sequence& sequence) {
  const std::span<const Token> prompt = sequence.prefill_tokens();
  share_running_prefix(sequence);

  const PrefixCache::Match match = prefixes_.find(prompt, reader_of(sequence));
  prefixes_.touch(prompt, sequence.request().boundaries, reader_of(sequence));
  const bool keeps = sequence.scope().shared && (cache_capacity_ > 0 || disk_);
  on_behalf_of(sequence, [&] {
    restore_prefix(sequence, match);
    sequence.begin_sessions(keeps);
  });
  if (sequence.state == State::kWaiting) sequence.output.progress.cached = sequence.cache.length();
  if (keeps && !prefixes_.rewinds(sequence.cache, sequence.drafting())) {
    std::vector<int> branch_points = starts_shared_with_queue(sequence);
    branch_points.push_back(match.shared);
    sequence.plan_checkpoints(std::move(branch_points));
  }
  sequence.state = State::kPrefill;
}

std::vector<int> Scheduler::starts_shared_with_queue(const Sequence& sequence) const {
  std::vector<int> lengths;
  for (const auto& [id, other] : sequences_) {
    if (&other == &sequence || !other.queued()) continue;
    const std::span<const Token> prompt = other.prefill_tokens();
    lengths.push_back(shared_start(other, prompt.first(prompt.size() - 1), sequence));
  }
  return lengths;
}

void Scheduler::restore_prefix(Sequence& sequence, const PrefixCache::Match& match) {
  if (disk_) {
    const std::span<const Token> prompt = sequence.prefill_tokens();
    DiskCache& disk = *disk_;
    const auto stored = disk.load(prompt.first(prompt.size() - 1), reader_of(sequence),
                                  match.length + kTokensWorthTheDisk, empty_cache(), drafters_);
    disk.touch(prompt, sequence.request().boundaries, reader_of(sequence));
    if (stored) return restore(sequence, *stored, count_of(stored->tokens));
  }
  if (match.snapshot != nullptr) restore(sequence, *match.snapshot, match.length);
}

// A snapshot that is too large is cut short if it can be.
template <typename Store>
void Scheduler::keep_in(Store& store, Sequence& sequence, int shortest) {
  for (int length = sequence.cache.length(); length >= shortest; length = length * 3 / 4) {
    const std::span<const Token> tokens = sequence.tokens().first(length);
    if (store.covers(tokens, reader_of(sequence))) return;
    bool stored = false;
    on_behalf_of(sequence, [&] {  // flushing is part of a pass
      decoder_.flush(sequence.cache);
      Snapshot snapshot = {
          sequence.scope().key, {tokens.begin(), tokens.end()}, sequence.cache.fork(length), {}};
      for (const auto& own : sequence.sessions) snapshot.sessions.push_back(own->fork(length));
      stored = store.store(std::move(snapshot));
    });
    if (stored || !prefixes_.can_cut(sequence.cache, sequence.drafting(), length * 3 / 4)) return;
  }
}

void Scheduler::cache_prefix(Sequence& sequence) {
  if (!sequence.scope().shared) return;
  fit_prefix_cache();
  // Many replies may end at once, and must not push out what the next prompt starts from.
  const auto next = std::ranges::find_if(sequences_, [&](const auto& item) {
    return &item.second != &sequence && item.second.queued();
  });
  if (next != sequences_.end()) {
    prefixes_.touch(next->second.prefill_tokens(), {}, reader_of(next->second));
  }
  if (prefixes_.capacity() > 0) keep_in(prefixes_, sequence, 1);
  if (disk_) keep_in(*disk_, sequence, kTokensWorthTheDisk);
}

void Scheduler::release(Sequence& sequence, State next) {
  sequence.state = next;  // so that its memory counts as the prefix cache's
  // A failure here loses only the snapshot, so the catches undo the mark of kFailed.
  try {
    cache_prefix(sequence);
  } catch (const Error&) {
    sequence.state = next;
  } catch (const std::bad_alloc&) {
    sequence.state = next;
  }
  sequence.sessions.clear();
  sequence.cache = empty_cache();
}

}  // namespace kapitsa
