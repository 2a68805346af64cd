#include "engine/engine.h"

#include <algorithm>
#include <new>
#include <utility>

#include "base/check.h"

namespace kapitsa {
namespace {

constexpr int kMostRunning = 32;
constexpr int kMostPinnedRows = 128;  // in one pass, each with its logits

Drafter::Memory most_demanding(std::span<const std::shared_ptr<Drafter>> drafters) {
  Drafter::Memory most = Drafter::Memory::kNone;
  for (const auto& drafter : drafters) most = std::max(most, drafter->memory());
  return most;
}

void restore(Sequence& sequence, const Snapshot& snapshot, int length) {
  sequence.cache = snapshot.cache.fork(length);
  for (size_t at = 0; at < std::min(sequence.sessions.size(), snapshot.sessions.size()); ++at) {
    if (snapshot.sessions[at]) sequence.sessions[at] = snapshot.sessions[at]->fork(length);
  }
}

}  // namespace

Engine::Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
               std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock)
    : clock_(std::move(clock)),
      context_(context),
      pool_(backend, model->kv_shape),
      decoder_(std::move(model), backend),
      drafters_(std::move(drafters)),
      round_(decoder_, budget_, drafters_, clock_),
      prefixes_(most_demanding(drafters_)) {
  const int most = decoder_.model().spec.context;
  require(context >= 2 && context <= most, "max_context must be from 2 to the model's ", most,
          ", not ", context);
  require(drafters_.size() <= kMaxDrafters, "at most ", kMaxDrafters,
          " drafters can feed one tree, not ", drafters_.size());
  const RowCounts rows = backend->row_counts(decoder_.model().has_experts());
  budget_.set_rows(rows.counts);
  budget_.set_wide(rows.wide);
}

void Engine::set_cache_capacity(size_t bytes) {
  cache_capacity_ = bytes;
  fit_cache();
}

Engine::Id Engine::add(Request request) {
  const Model& model = decoder_.model();
  request.check(model.spec.vocabulary, context_, !drafters_.empty());
  Sequence sequence(std::move(request), model.vocabulary, context_, {pool_, model.delta_shape()});
  open_sessions(sequence);
  if (sequence.drafting() && sequence.request().sampling.by_ratio())
    sequence.sampled_chain.emplace();
  sequence.added_ms = clock_();
  sequences_.emplace(next_id_, std::move(sequence));
  return next_id_++;
}

void Engine::open_sessions(Sequence& sequence) {
  if (!sequence.request().speculate || sequence.request().rows == 1) return;
  for (const auto& drafter : drafters_) sequence.sessions.push_back(drafter->open());
}

void Engine::step() {
  make_room();
  replying_.clear();
  for (auto& [id, sequence] : sequences_) {
    if (sequence.active() && !sequence.reading()) replying_.push_back(&sequence);
  }
  Pacer& pacer = replying_.empty() ? pacer_ : shared_pacer_;
  const int rows = pacer.rows();
  Sequence* reader = next_reader(rows);
  if (reader != nullptr && !reader->running) start(*reader);
  fit_cache();
  if (reader == nullptr) {
    run_rounds({});
  } else {
    const int count = std::min(rows, reader->next_pause() - reader->cache.length());
    const bool pausing = reader->cache.length() + count == reader->next_pause();
    const double started = clock_();
    run_rounds({reader, count});
    pacer.record(count, clock_() - started);
    if (pausing && reader->reading()) park(*reader);
  }
  for (auto& [id, sequence] : sequences_) {
    if (sequence.finished()) retire(sequence);
  }
}

void Engine::run_rounds(PromptPiece piece) {
  std::span<Sequence* const> rest = replying_;
  while (!rest.empty() || piece.sequence != nullptr) {
    size_t count = 0;
    for (int pinned = 0; count < rest.size() && pinned < kMostPinnedRows; ++count) {
      pinned += rest[count]->request().rows.value_or(0);
    }
    round_.run(rest.first(count), std::exchange(piece, {}));
    rest = rest.subspan(count);
  }
}

int64_t Engine::bytes_of(const Sequence& sequence) const {
  const int64_t blocks = ceil_div(count_of(sequence.tokens()), kBlockTokens);
  return static_cast<int64_t>(blocks * pool_.block_bytes() +
                              sequence.cache.recurrent().footprint());
}

Engine::Usage Engine::usage() const {
  Usage usage;
  for (const auto& [id, sequence] : sequences_) {
    if (!sequence.running) continue;
    usage.sequences += 1;
    usage.bytes += bytes_of(sequence);
  }
  return usage;
}

// By the exactness contract, a reply that is read again goes on as it would have.
void Engine::make_room() {
  for (auto at = sequences_.end(); at != sequences_.begin();) {
    if (const Usage used = usage(); used.sequences <= 1 || used.bytes <= room_) return;
    Sequence& sequence = (--at)->second;  // the youngest first
    if (!sequence.running || !sequence.active()) continue;
    retire(sequence);
    sequence.plan_rereading();
    on_behalf_of(sequence, [&] { open_sessions(sequence); });
  }
}

void Engine::fit_cache() {
  const int64_t left = std::max<int64_t>(0, room_ - usage().bytes);
  prefixes_.set_capacity(std::min(cache_capacity_, static_cast<size_t>(left)));
}

// Prompts start in the order of their arrival, so that short ones cannot keep a long one out.
void Engine::find_readers() {
  Usage used = usage();
  readers_.clear();
  bool full = false;
  for (auto& [id, sequence] : sequences_) {
    if (!sequence.active() || !sequence.reading()) continue;
    if (!sequence.running && !full) {
      used.sequences += 1;
      used.bytes += bytes_of(sequence);
      full = used.sequences > 1 && (used.sequences > kMostRunning || used.bytes > room_);
    }
    if (sequence.running || !full) readers_.push_back(&sequence);
  }
}

// The oldest prompt, so that later ones with the same start find it in the cache. But in every
// other step, one that a single piece would finish may overtake it.
Sequence* Engine::next_reader(int rows) {
  const bool may_overtake = !std::exchange(overtaken_, false);
  find_readers();
  if (readers_.empty()) return nullptr;
  if (!may_overtake || !readers_[0]->running) return readers_[0];
  for (Sequence* sequence : std::span(readers_).subspan(1)) {
    const int known = sequence->running
                          ? sequence->cache.length()
                          : prefixes_.find(sequence->to_read(), sequence->drafting()).length;
    if (count_of(sequence->to_read()) - known <= rows) {
      overtaken_ = true;
      return sequence;
    }
  }
  return readers_[0];
}

void Engine::start(Sequence& sequence) {
  const std::span<const Token> prompt = sequence.to_read();
  for (auto& [id, other] : sequences_) {
    const bool useful = other.running && prefixes_.rewinds(other.cache, other.drafting()) &&
                        common_start(other.tokens(), prompt) >= kBlockTokens;
    if (useful) park(other);
  }

  const PrefixCache::Match match = prefixes_.find(prompt, sequence.drafting());
  prefixes_.touch(prompt, sequence.request().boundaries, sequence.drafting());
  if (const Snapshot* snapshot = match.snapshot) {
    on_behalf_of(sequence, [&] { restore(sequence, *snapshot, match.length); });
  }
  if (!sequence.resumed()) sequence.output.progress.cached = match.length;
  if (cache_capacity_ > 0 && !prefixes_.rewinds(sequence.cache, sequence.drafting())) {
    sequence.plan_pauses(match.shared);
  }
  sequence.running = true;
}

// A snapshot that is too large is cut short if it can be.
void Engine::park(Sequence& sequence) {
  fit_cache();
  if (sequence.failed || prefixes_.capacity() == 0) return;
  for (int length = sequence.cache.length(); length > 0; length = length * 3 / 4) {
    const std::span<const Token> tokens = sequence.tokens().first(length);
    if (prefixes_.covers(tokens, sequence.drafting())) return;
    sequence.failed = true;  // flushing is part of a pass
    decoder_.flush(sequence.cache);
    Snapshot snapshot = {{tokens.begin(), tokens.end()}, sequence.cache.fork(length), {}};
    for (const auto& session : sequence.sessions)
      snapshot.sessions.push_back(session->fork(length));
    sequence.failed = false;
    if (prefixes_.store(std::move(snapshot))) return;
    if (!prefixes_.rewinds(sequence.cache, sequence.drafting())) return;
  }
}

void Engine::retire(Sequence& sequence) {
  if (!std::exchange(sequence.running, false)) return;
  try {  // its tokens are safe whatever happens, and only the cache can lose something
    park(sequence);
  } catch (const Error&) {
    sequence.failed = false;
  } catch (const std::bad_alloc&) {
    sequence.failed = false;
  }
  sequence.sessions.clear();
  sequence.cache = {pool_, decoder_.model().delta_shape()};
}

void Engine::cancel(Id id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  retire(found->second);
  sequences_.erase(found);
}

std::vector<Engine::Id> Engine::failed() const {
  std::vector<Id> ids;
  for (const auto& [id, sequence] : sequences_) {
    if (sequence.failed) ids.push_back(id);
  }
  return ids;
}

std::vector<Engine::Id> Engine::ready() const {
  std::vector<Id> ids;
  for (const auto& [id, sequence] : sequences_) {
    if (!sequence.output.tokens.empty() && !sequence.failed) ids.push_back(id);
  }
  return ids;
}

Output Engine::take(Id id) {
  const auto found = sequences_.find(id);
  require(found != sequences_.end(), "there is no sequence ", id);
  return found->second.take_output();
}

bool Engine::busy() const {
  return std::ranges::any_of(sequences_, [](const auto& item) { return item.second.active(); });
}

}  // namespace kapitsa
