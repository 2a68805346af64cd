#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "draft/drafter.h"
#include "draft/text/scored_tree.h"
#include "draft/text/text_encoder.h"

namespace kapitsa {

// The two vocabularies. It never changes, so engines share it.
struct VocabularyPair {
  VocabularyPair(const Model& target_model, const Model& draft_model)
      : target(target_model.vocabulary, target_model.choosable_tokens()),
        own(draft_model.vocabulary, draft_model.choosable_tokens()),
        own_by_prefix(draft_model.vocabulary, draft_model.choosable_tokens()) {}

  TextEncoder target;
  TextEncoder own;
  PrefixIndex own_by_prefix;
};

// Turns a drafter's scores for its own tokens into scores for the target's next token.
//
// Each branch of the drafter's tree is a guess at the next bytes. The target token that those bytes
// would start with gets the branch's probability. Branches that were run further tell more: "." and
// then two newlines may be one token of the target's.
class Translator {
 public:
  explicit Translator(const VocabularyPair& vocabularies) : vocabularies_(vocabularies) {}

  // The rows at which a text ends. Some tokenizers split a run of blanks in another way once a word
  // follows it, so the drafter reads it both ways.
  struct Ends {
    int before_word = -1;
    int alone = -1;  // often the same
  };

  // For a text that ends with `last` in the target's tokens. Valid until the next call.
  Scores scores(const ScoredTree& rows, Ends ends, Token last);

  // Notes that the target has used this token.
  void count(Token token);

 private:
  struct Share {
    Token token;
    float weight;
  };
  struct Split {
    Token token = kNoToken;  // the target's first after the known text
    bool natural = false;    // it would end a token where the known text ends
    bool open = false;       // further bytes could change that token
  };

  Split split();
  Split split(std::string_view text);
  void follow(int row, Token token, float weight);
  float follow_children(int row, float weight);
  void heal(int row, float weight);
  void credit(const Split& split, float weight, bool complete);
  void add(Token token, float weight);

  const VocabularyPair& vocabularies_;
  // For the bytes of some of the drafter's tokens: the target tokens that have started with them.
  std::unordered_map<std::string, std::vector<Share>> completions_;

  const ScoredTree* rows_ = nullptr;  // during scores()
  std::string text_;                  // the target's last token, and then the guess
  size_t known_ = 0;
  float total_ = 0;
  std::vector<Share> shares_;
  std::vector<Token> pieces_;
  std::vector<Token> tokens_;
  std::vector<float> logits_;
};

}  // namespace kapitsa
