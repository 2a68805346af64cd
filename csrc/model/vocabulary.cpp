#include "model/vocabulary.h"

#include "base/bytes.h"

namespace kapitsa {

Vocabulary::Vocabulary(std::string_view stored) {
  for (ByteReader in(stored); !in.done();) {
    bytes_.append(in.get_text());
    starts_.push_back(bytes_.size());
  }
}

std::string Vocabulary::store(std::span<const std::string> tokens) {
  ByteWriter out;
  for (const std::string& token : tokens) out.put_text(token);
  return out.bytes();
}

std::string_view Vocabulary::operator[](Token token) const {
  if (token < 0 || token >= size()) return {};
  return std::string_view(bytes_).substr(starts_[token], starts_[token + 1] - starts_[token]);
}

void check_tokens(std::span<const Token> tokens, int vocabulary) {
  for (const Token token : tokens) {
    require(token >= 0 && token < vocabulary, "token id ", token,
            " is out of range: the vocabulary has ", vocabulary, " ids");
  }
}

}  // namespace kapitsa
