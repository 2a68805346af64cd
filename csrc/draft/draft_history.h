#pragma once

#include <span>
#include <vector>

#include "cache/sequence_cache.h"
#include "model/decoder.h"

namespace kapitsa {

// What a draft model has read of a text, in its own tokens. Of a text that outgrows its window it
// keeps the opening, which holds the attention sinks and the start of the template, and the most
// recent part. The text's last token is never in the cache: each round starts by running it.
class DraftHistory {
 public:
  DraftHistory(Decoder& decoder, KvPool& pool);

  // The most that a history takes for a text of so many tokens.
  static int64_t bytes(const Model& model, const KvPool& pool, int64_t tokens);

  std::span<const Token> tokens() const { return visible_; }  // those in the window
  std::span<const Token> unread() const { return tokens().subspan(cache_.length()); }

  // The text is now this one, which may have grown or be another. What still holds of the cache is
  // kept. An id beyond the model's tables, as from a target's padding, is read as 0.
  void show(std::span<const Token> text);

  // Reads the window in chunks, except for the last few tokens, which cost less as part of the
  // round's first pass. If the target has `seen` only a part of its prompt, this reads the same
  // fraction of its own.
  void catch_up(int seen, int prompt_length);

  // A pass over the rows of `tree` from `first_row`. The tree must start with unread().
  Segment pass(const KfTree& tree, int first_row);

  // Shows the text after a round, and keeps the rows of the round's tree that it leads through.
  void commit(std::span<const Token> text, const KfTree& tree);

  DraftHistory fork();
  void list(MemoryRegions& regions) const { cache_.list(regions); }
  void save(ArchiveWriter& archive) const;
  void load(ArchiveReader& archive);

 private:
  Decoder* decoder_;
  KvPool* pool_;
  SequenceCache cache_;
  std::vector<Token> visible_;
  bool pending_ = false;  // the cache holds a tree's rows that follow visible_ as it is
};

}  // namespace kapitsa
