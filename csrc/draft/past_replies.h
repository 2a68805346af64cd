#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "draft/suffix_index.h"

namespace kapitsa {

// The latest replies of an engine, searchable by how a text ends, as in SuffixDecoding (Oliaro et
// al.). A reply is found only in the scope that wrote it. The oldest tokens give way, so it never
// takes more than 7 MB, and a search takes the same time however full it is.
class PastReplies {
 public:
  PastReplies();

  // The reply is the end of `tokens` from `start`. A match may reach back into its prompt.
  // It allocates nothing.
  void add(uint64_t scope, std::span<const Token> tokens, int start);

  // Appends the most recent matches.
  void find(uint64_t scope, std::span<const Token> ending,
            std::vector<SuffixIndex::Match>& matches) const;

 private:
  // Positions count all tokens ever added, from 1, and name a slot of the ring while they last.
  struct Slot {
    uint64_t scope;
    int64_t earlier;  // the previous position in its bucket
    Token token;
    int behind;  // how many tokens of its own text precede it, up to the longest match
  };

  const Slot& slot(int64_t position) const;
  int64_t oldest() const;

  std::vector<Slot> slots_;
  std::vector<int64_t> newest_;  // by the hash of the scope and of the tokens before a position
  int64_t next_ = 1;
};

}  // namespace kapitsa
