// DSpark: a Markov head adds a bias to a row's logits for the parent's token, and a confidence head
// says how often that depth will be accepted. Each step needs the one before it, so they run on the
// host.
#include <algorithm>
#include <cmath>
#include <vector>

#include "draft/block/read_out.h"

namespace kapitsa {
namespace {

constexpr int kMarkovChildren = 8;

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// With e the parent's row of `table` and h the block's row, the bias is `out` times e itself, or
// e * sigmoid(gate [h; e]), or the output of a recurrent cell over [state; e; h].
struct Heads final : ReadOutWeights {
  int rank = 0;  // 0 without a Markov head
  Linear table, gate, cell, out;
  Linear confidence;  // over h, or over [h; e]

  std::unique_ptr<ReadOut> open(Backend& backend) const override;
};

class DSpark final : public ReadOut {
 public:
  DSpark(const Heads& heads, Backend& host) : heads_(heads), host_(host) {}

  void begin(const Block& /*block*/) override { states_.clear(); }

  void expand(const Block& block, const Expansion& expansion) override {
    depths_.clear();
    tokens_.clear();
    for (const int node : expansion.nodes) {
      const Candidate& parent = expansion.candidates[node];
      const bool known = heads_.rank > 0 && parent.token < heads_.table.matrix->shape().rows;
      depths_.push_back(parent.depth);
      tokens_.push_back(known ? parent.token : 0);
    }
    const int count = count_of(depths_);
    const Rows logits = logits_.rows(count, block.logits.width);
    const Rows joined = joined_.rows(count, block.hidden.width + heads_.rank);  // [h; e]
    host_.combine(Combine::kCopy, block.logits, depths_, logits, 0);
    host_.combine(Combine::kCopy, block.hidden, depths_, joined, 0);
    if (heads_.rank > 0) {
      const Rows parents = parents_.embedded(*heads_.table.matrix, tokens_);
      host_.combine(Combine::kCopy, parents, {}, joined, block.hidden.width);
      if (heads_.gate.matrix) host_.sigmoid_gate(parents, small_.project(heads_.gate, joined));
      if (heads_.cell.matrix) run_cell(block, expansion, parents);
      project(host_, heads_.out, parents, logits, true);
    }
    shortlist_.rank(logits);
    for (int at = 0; at < count; ++at) {
      offer_scores(block, expansion, expansion.nodes[at], shortlist_[at], confidence(joined, at));
    }
  }

 private:
  float confidence(Rows joined, int row) {
    if (!heads_.confidence.matrix) return 1;
    const Rows in = {row_of(joined, row), 1, heads_.confidence.matrix->shape().cols};
    const float value = sigmoid(*small_.project(heads_.confidence, in).data);
    return std::isnan(value) ? 0 : value;
  }

  // Replaces each parent's row by the cell's output. One at a time, since a node's own parent may
  // be among them.
  void run_cell(const Block& block, const Expansion& expansion, Rows parents) {
    const int rank = heads_.rank;
    states_.resize(static_cast<size_t>(expansion.candidates.size() + 1) * rank);
    const auto state_after = [&](int node) {
      return &states_[static_cast<size_t>(node + 1) * rank];
    };
    const Rows in = cell_input_.rows(1, 2 * rank + block.hidden.width);
    for (int at = 0; at < parents.count; ++at) {
      const int node = expansion.nodes[at];
      const float* before = state_after(expansion.candidates[node].parent);
      float* next = std::copy_n(before, rank, in.data);
      next = std::copy_n(row_of(parents, at), rank, next);
      std::copy_n(row_of(block.hidden, depths_[at]), block.hidden.width, next);
      const float* gates = small_.project(heads_.cell, in).data;
      for (int i = 0; i < rank; ++i) {
        const float keep = sigmoid(gates[i]);
        state_after(node)[i] = keep * before[i] + (1 - keep) * std::tanh(gates[rank + i]);
        row_of(parents, at)[i] = std::tanh(gates[2 * rank + i]);
      }
    }
  }

  const Heads& heads_;
  Backend& host_;
  Shortlist shortlist_{host_, kMarkovChildren};
  Scratch logits_{host_}, joined_{host_}, parents_{host_}, small_{host_}, cell_input_{host_};
  std::vector<int> depths_;
  std::vector<Token> tokens_;
  std::vector<float> states_;  // zeros, and then the cell's state after each node
};

std::unique_ptr<ReadOut> Heads::open(Backend& backend) const {
  return std::make_unique<DSpark>(*this, backend.host());
}

}  // namespace

std::unique_ptr<ReadOutWeights> load_dspark(TensorSource& source, NamedIntegers& settings,
                                            const BlockShape& shape) {
  auto heads = std::make_unique<Heads>();
  const int rank = heads->rank = settings.take("rank", 0, 1 << 14);
  const auto optional = [&](const char* name, int rows, int cols) {
    return source.has(name) ? source.host_linear(name, rows, cols) : Linear{};
  };
  if (rank > 0) {
    heads->table = source.host_linear("markov.table", shape.vocabulary, rank);
    heads->gate = optional("markov.gate", rank, shape.hidden + rank);
    heads->cell = optional("markov.cell", 3 * rank, 2 * rank + shape.hidden);
    heads->out = source.host_linear("markov.out", shape.scored, rank);
  }
  const bool sees_parent = settings.take("confidence_sees_parent", 0, 1) != 0;
  heads->confidence = optional("confidence", 1, shape.hidden + (sees_parent ? rank : 0));
  return heads;
}

}  // namespace kapitsa
