// How a block drafter turns its backbone's rows into children. Each kind has a file.
#pragma once

#include <memory>

#include "draft/drafter.h"
#include "model/named_integers.h"
#include "model/scratch.h"
#include "model/tensor_source.h"

namespace kapitsa {

struct BlockShape {
  int hidden = 0;
  int slots = 0;       // how deep it guesses
  int vocabulary = 0;  // of the tokens that it reads
  int scored = 0;      // the rows of its head
};

// One pass of the backbone. Row d of `hidden` and `logits` predicts the children of depth d.
struct Block {
  Rows hidden;
  Rows logits;   // may cover only the first of the head's rows
  Rows context;  // the feature of the position before the anchor
  const Matrix* embedding;
  std::span<const Token> target_ids;  // for each row of the head, if it has a vocabulary of its own
  int choosable;                      // by the target

  Token target_id(Token token) const {
    return target_ids.empty() || token == kNoToken ? token : target_ids[token];
  }
};

// The working state for one sequence's block.
class ReadOut {
 public:
  virtual ~ReadOut() = default;

  // Issues what needs the device. It is finished together with the backbone's pass.
  virtual void begin(const Block& block) = 0;

  // Offers the children of nodes that are less deep than the block. It never waits for the device.
  virtual void expand(const Block& block, const Expansion& expansion) = 0;
};

class ReadOutWeights {
 public:
  virtual ~ReadOutWeights() = default;
  virtual std::unique_ptr<ReadOut> open(Backend& backend) const = 0;
};

using ReadOutLoader = std::unique_ptr<ReadOutWeights>(TensorSource& source, NamedIntegers& settings,
                                                      const BlockShape& shape);
ReadOutLoader load_dflash, load_dflash2, load_dspark, load_lilicorr;

// The best tokens at each depth.
class Shortlist {
 public:
  Shortlist(Backend& backend, int count)
      : backend_(backend), count_(count), tokens_(backend), logits_(backend), totals_(backend) {}

  const Ranking& rank(Rows logits) {
    ranking_ = {tokens_.items<Token>(logits.count, count_),
                logits_.items<float>(logits.count, count_), totals_.items<float>(logits.count),
                count_};
    backend_.rank(logits, logits.width, ranking_);
    return ranking_;
  }

  Scores operator[](int row) const {
    const auto count = static_cast<size_t>(count_);
    return {{ranking_.tokens + row * count, count},
            {ranking_.logits + row * count, count},
            ranking_.log_totals[row]};
  }

 private:
  Backend& backend_;
  int count_;
  Scratch tokens_, logits_, totals_;
  Ranking ranking_ = {};
};

// Offers scores over the head's rows, which it first turns into the target's ids.
void offer_scores(const Block& block, const Expansion& expansion, int node, const Scores& scores,
                  float trust = 1);

// The same where the softmax is over these tokens alone.
void offer_among(const Block& block, const Expansion& expansion, int node,
                 std::span<const Token> tokens, std::span<const float> logits);

}  // namespace kapitsa
