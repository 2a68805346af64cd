#include "draft/draft_history.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "draft/draft_tree.h"
#include "kflash/step_value.h"

namespace kapitsa {
namespace {

constexpr int kWindowsPerOpening = 32;
constexpr int kChunkRows = 128;

int window_of(const Model& model) { return std::clamp(model.spec.context, 1, kLongestDraftWindow); }

}  // namespace

DraftHistory::DraftHistory(Decoder& decoder, KvPool& pool)
    : decoder_(&decoder), pool_(&pool), cache_(pool, decoder.model().recurrent_bytes) {}

int64_t DraftHistory::bytes(const Model& model, const KvPool& pool, int64_t tokens) {
  return sequence_bytes(pool, model.recurrent_bytes, std::min<int64_t>(tokens, window_of(model)));
}

// Moving the window means reading all that stays in it again, so it moves seldom, by half its size.
void DraftHistory::show(std::span<const Token> text) {
  const Model& model = decoder_->model();
  const int window = window_of(model);
  const int half = (window + 1) / 2;
  const auto dropped = static_cast<int>(round_up(std::max(0, count_of(text) - window), half));
  const int opening = dropped > 0 ? window / kWindowsPerOpening : 0;
  std::vector<Token> visible(text.begin(), text.begin() + opening);
  visible.insert(visible.end(), text.begin() + opening + dropped, text.end());
  std::ranges::replace_if(visible, [&](Token token) { return token >= model.spec.vocabulary; }, 0);

  const auto common = std::ranges::mismatch(visible_, visible).in1;
  pending_ = pending_ && common == visible_.end();
  const int kept =
      std::clamp<int>(common - visible_.begin(), 0, std::max(count_of(visible) - 1, 0));
  visible_ = std::move(visible);
  if (kept >= cache_.length()) return;
  decoder_->flush(cache_);
  cache_ = kept >= cache_.shortest_fork() ? cache_.fork(kept)
                                          : SequenceCache(*pool_, model.recurrent_bytes);
}

void DraftHistory::catch_up(int seen, int prompt_length) {
  pending_ = false;
  const auto wanted =
      static_cast<int>(int64_t{count_of(visible_)} * std::min(seen, prompt_length) / prompt_length);
  while (wanted - cache_.length() > kLongestTrunk) {
    const int count = std::min(kChunkRows, wanted - cache_.length() - 1);
    decoder_->forward(cache_.chain(count), unread().first(count), 0);
    cache_.commit_chain(count);
  }
}

Segment DraftHistory::pass(const KfTree& tree, int first_row) {
  pending_ = true;
  return cache_.tree(tree, first_row);
}

void DraftHistory::commit(std::span<const Token> text, const KfTree& tree) {
  show(text);
  const std::span<const Token> tokens = unread();
  if (!std::exchange(pending_, false) || tokens.size() < 2) return;
  cache_.commit_path(kf_accept(tree, [&](int row) {
    const int next = tree.depth[row] + 1;
    return next + 1 < count_of(tokens) ? tokens[next] : kNoToken;
  }));
}

DraftHistory DraftHistory::fork() {
  decoder_->flush(cache_);
  DraftHistory copy(*decoder_, *pool_);
  copy.cache_ = cache_.fork(cache_.length());
  copy.visible_ = visible_;
  return copy;
}

void DraftHistory::save(ArchiveWriter& archive) const {
  cache_.save(archive);
  archive.put_list<Token>(visible_);
}

void DraftHistory::load(ArchiveReader& archive) {
  cache_.load(archive);
  visible_ = archive.get_list<Token>();
}

}  // namespace kapitsa
