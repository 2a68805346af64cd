// The operations that a device must supply. There is no graph: a caller issues operations in order
// and calls finish() before it reads a result. A backend may run each at once or record them.
//
// Every operation keeps the exactness contract: an output row is a function of its own input row
// and, in attention, of the keys and values on its path. The number of rows, their order and the
// number of threads never change a bit of it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/views.h"
#include "base/check.h"
#include "base/dtype.h"
#include "base/file.h"
#include "kflash/tree.h"

namespace kapitsa {

inline float* row_of(Rows rows, int row) {
  return rows.data + static_cast<ptrdiff_t>(row) * rows.width;
}

inline Rows slice(Rows rows, int first, int count) {
  return {row_of(rows, first), count, rows.width};
}

inline Rotary slice(Rotary rotary, int first, int count) {
  if (rotary.turns.count > 0) rotary.turns = slice(rotary.turns, first, count);
  return rotary;
}

// The same values, with each row cut into rows of this width.
inline Rows in_pieces(Rows rows, int width) {
  return {rows.data, rows.count * (rows.width / width), width};
}

// What a delta layer convolves: all queries, then all keys, then all values.
constexpr int channels_of(DeltaShape shape) {
  return 2 * shape.key_heads * shape.key_size + shape.value_heads * shape.value_size;
}

// Zeroed memory that both the host and the device can address. Activations, gains, biases and KV
// blocks all lie in buffers.
using Buffer = std::shared_ptr<std::byte>;

// Weights, in whatever layout suits the kind of backend that loaded them. Immutable, and usable by
// any backend of that kind.
class Matrix {
 public:
  explicit Matrix(MatrixShape shape, int parts = 1) : shape_(shape), parts_(parts) {}
  virtual ~Matrix() = default;
  const MatrixShape& shape() const { return shape_; }
  int parts() const { return parts_; }  // of a stack
  int part_rows() const { return shape_.rows / parts_; }

  // Quantised weights may expect their input rotated. `digest` stands for the factors' values, so
  // that the matrices which share an input can share its rotation.
  void rotate_input(Buffer factors, int block, uint64_t digest) {
    factors_ = std::move(factors);
    block_ = block;
    digest_ = digest;
  }
  Rotation rotation() const { return {reinterpret_cast<const float*>(factors_.get()), block_}; }
  bool rotates_like(const Matrix& other) const {
    return block_ == other.block_ && digest_ == other.digest_;
  }

 private:
  MatrixShape shape_;
  int parts_;
  Buffer factors_;
  int block_ = 0;
  uint64_t digest_ = 0;
};

// Fills in the two canonical planes (base/dtype.h) for a range of rows. A backend asks for each
// row once, from any thread.
using RowReader = std::function<void(int first, int count, std::byte* values, std::byte* scales)>;

// out = matrix * in + bias, or out += the same. If `out` is narrower than the matrix has rows, only
// the first outputs are computed.
struct Projection {
  const Matrix* matrix = nullptr;
  const float* bias = nullptr;
  Rows out = {};
  bool accumulate = false;
};

// If there is a gain, a product's input has yet to be filled with the RMS norm of `from`.
struct Norm {
  Rows from = {};
  const float* gain = nullptr;
  float epsilon = 0;
};

// Stacks with a part for each expert, of which a row uses `used`.
struct Experts {
  const Matrix* gate = nullptr;
  const Matrix* up = nullptr;
  const Matrix* down = nullptr;
  int used = 0;
  bool renormalize = false;  // the softmax is over the chosen experts only
  Activation activation = {};
  const float* gate_bias = nullptr;  // these three are stacks too
  const float* up_bias = nullptr;
  const float* down_bias = nullptr;
  const float* scales = nullptr;  // for each expert, a factor on its weight
  // If there is one, an expert weighs the sigmoid of its score, and is chosen by that plus this
  // bias. Renormalising then divides by the chosen weights' sum plus kSigmoidEpsilon.
  const float* choice_bias = nullptr;
};

// A sequence's memory for all of its recurrent layers; see cache/recurrent_state.h.
struct Recurrent {
  std::byte* state = nullptr;
  std::byte* stash = nullptr;    // a record for each layer and each row of its latest tree
  std::span<const int> pending;  // the rows that this pass applies to the state first
};

// What one or more recurrent layers keep for a sequence.
struct RecurrentBytes {
  size_t state = 0;
  size_t record = 0;  // of one row in the stash

  size_t stash() const { return record * kMaxTreeRows; }
  size_t footprint() const { return state + stash(); }
};

// The rows of one sequence in a pass. Row r keeps its keys and values in slot history + r. No
// other segment of the pass reads or writes those slots, so a backend may take them in any order.
struct Segment {
  // The sequence's KV blocks, enough for every row. Those that a window has left may be null. A
  // cache gives one such table for each of its groups, end to end, and a backend is given just one.
  std::span<std::byte* const> blocks;
  int history = 0;
  const KfTree* tree = nullptr;  // none for a chain, which may have any length
  int first = 0;                 // earlier rows of the tree were stored by an earlier pass
  int count = 0;
  Recurrent recurrent = {};
  bool long_rope = false;  // see Model::short_context

  int position(int row) const { return history + (tree != nullptr ? tree->depth[row] : row); }
  std::span<const Token> tree_tokens() const {
    return std::span(tree->token).subspan(first, count);
  }
};

// What a row attends to, where that is not its whole past.
struct Visibility {
  int window = 0;              // only positions fewer than this many away; 0 for no limit
  bool bidirectional = false;  // a chain's later rows too, for block drafters
};

// The earliest position that a row at this one sees through a window.
constexpr int first_visible(int position, int window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// The layer of the cache that an operation works on. Its input rows are those of the segments, one
// segment after another.
struct KvLayer {
  KvShape shape;
  int layer = 0;
  std::span<const Segment> segments;
  Visibility visibility = {};
  std::optional<float> score_scale = std::nullopt;  // positive; by default 1 / sqrt(head size)
  // For each query head, a score that is not scaled, that joins the softmax and brings no value.
  const float* sinks = nullptr;

  float scale() const {
    return score_scale.value_or(1 / std::sqrt(static_cast<float>(shape.head_size)));
  }
};

// An attention layer's rows, as its products leave them.
struct AttentionInputs {
  Rows keys = {};  // none if the cache has them
  Rows values = {};
  Rotary key_rotary = {};
  Rows queries = {};
  Rotary query_rotary = {};
  Rows gate = {};  // for the output, if it has one
};

// Sparse attention's indexer. Positions form groups. The slot of a group's last position keeps the
// group's key: the mean of its raw keys, normed and turned. Every other slot keeps its raw key, so
// the cache can be cut and compacted like any other.
struct Indexing {
  KvLayer cache = {};      // of KvType::kFloatKeys, with one head
  Rows keys = {};          // raw
  Rotary key_rotary = {};  // for the start of the group that each row would end
  Rows queries = {};       // of several heads
  Rotary query_rotary = {};
  int group_size = 0;
  int groups = 0;  // that a row may choose

  // How many positions a row sees, of so many on its path.
  int seen(int length) const { return std::min(length, groups * group_size + length % group_size); }
  int longest_seen_whole() const { return (groups + 1) * group_size - 1; }
};

// One recurrent layer's share of each segment's memory. Input rows are as in KvLayer.
struct RecurrentLayer {
  RecurrentBytes before;  // what earlier layers take
  RecurrentBytes all;
  std::span<const Segment> segments;

  float* state(const Segment& segment) const {
    return reinterpret_cast<float*>(segment.recurrent.state + before.state);
  }
  // A backend lays out the stash in one of two ways: so that a small tree touches only its start,
  // or so that a layer's records lie together.
  float* record_by_row(const Segment& segment, int row) const {
    return reinterpret_cast<float*>(segment.recurrent.stash + row * all.record + before.record);
  }
  float* records_by_layer(const Segment& segment) const {
    return reinterpret_cast<float*>(segment.recurrent.stash + before.stash());
  }
};

struct DeltaLayer : RecurrentLayer {
  DeltaShape shape = {};
};

// Its state is the last taps - 1 products, oldest first, and a row's record is its own.
struct ShortConvolution {
  const float* weights = nullptr;  // [taps][channels], oldest first
  const float* bias = nullptr;
  int channels = 0;
  int taps = 0;  // from 2 to kMostTaps

  RecurrentBytes bytes() const {
    return {.state = sizeof(float) * channels * (taps - 1), .record = sizeof(float) * channels};
  }
};

struct DeltaInputs {
  Rows mixed;     // the convolution's channels
  Rows gate;      // for each output value
  Rows time;      // for each value head, before its bias and softplus
  Rows strength;  // and before its sigmoid
};

enum class Combine : uint8_t { kCopy, kAdd, kMultiply };

// out[r][c] = the sum over t < taps, t <= r of
//             (base[t][c] + dynamic[r][first + t * width / group + c / group]) * in[r - t][c]
struct RowConvolution {
  const float* base = nullptr;
  Rows dynamic = {};
  int first = 0;
  int taps = 0;
  int group = 0;
  bool accumulate = false;
};

// As in Sampling. A row of a tree also counts the tokens of its path, after row 0.
struct Penalties {
  struct Used {
    Token token;
    int times;  // in the reply; 0 for a token that only the prompt has
  };

  double repetition = 1;
  double presence = 0;
  double frequency = 0;
  std::vector<Used> used = {};  // each token once

  bool any() const { return repetition != 1 || presence != 0 || frequency != 0; }
};

// Sampling with no bias or mask: see base/random.h. A temperature of 0 takes the best token.
struct Draw {
  double temperature = 0;
  uint64_t seed = 0;
  int position = 0;  // of the token that follows row 0
  int choices = 0;   // later tokens are never drawn
  // The rest is for a deferred backend only. In accept(), top_p and min_p need a top_k, of at most
  // kMostRanks.
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  Penalties penalties = {};
};

// What a drafter takes off the logit of a token that its own distribution filters out. The token
// may still pass the target's filters.
inline constexpr float kFilteredOut = 3;

// The tree sizes that a backend runs well; see KfBudget::set_rows and set_wide.
struct RowCounts {
  std::vector<int> counts;
  int wide = 0;

  static RowCounts all_up_to(int most) {
    RowCounts rows = {.counts = std::vector<int>(most), .wide = most};
    std::iota(rows.counts.begin(), rows.counts.end(), 1);
    return rows;
  }
};

// The kinds of work in a round, each of which may run best on another number of threads.
enum class Phase : uint8_t { kPrompt, kVerify, kDraft };
inline constexpr int kPhases = 3;

class StreamOps;

// Holds threads and scratch memory, so it serves one caller at a time.
//
// Rows, gains and results lie in its buffers, which the host must leave alone from the moment an
// operation names them until finish(). Trees, segments and other spans are copied when needed.
class Backend {
 public:
  virtual ~Backend() = default;

  // Names all that speed depends on, such as "cpu-avx2-8t". Learned budgets are filed under it.
  virtual std::string name() const = 0;
  // Each further row brings further experts, so a model with them has no rows that come free.
  virtual RowCounts row_counts(bool has_experts) const = 0;

  // The most that all of its buffers may hold, if the device allows less than the machine has.
  virtual std::optional<size_t> memory_share() const { return std::nullopt; }
  virtual Buffer allocate(size_t bytes) = 0;
  // The rows are a stack of `parts` equal matrices.
  virtual std::unique_ptr<Matrix> load_matrix(MatrixShape shape, int parts,
                                              const RowReader& read) = 0;
  // A backend that computes on the canonical layout calls `map` and shares the file's pages. Any
  // other returns null.
  virtual std::unique_ptr<Matrix> map_matrix(MatrixShape /*shape*/, int /*parts*/,
                                             const std::function<Mapping()>& /*map*/) {
    return nullptr;
  }
  virtual size_t kv_block_bytes(KvShape shape) const = 0;
  virtual Buffer allocate_kv_block(KvShape shape) { return allocate(kv_block_bytes(shape)); }
  virtual RecurrentBytes delta_bytes(DeltaShape shape) const = 0;

  // The tokens may also be an operation's unfinished result. kNoToken reads as token 0.
  // A table with a rotation gives the rows that its product applies to the unrotated input.
  virtual void embed(const Matrix& table, std::span<const Token> tokens, Rows out) = 0;
  virtual void rms_norm(Rows in, const float* gain, float epsilon, Rows out) = 0;

  // Several products of one input, which is first rotated if a matrix asks for that. Against
  // quantised weights, the CPU rounds it to 8 bits, with a scale for each 32 or 1,024 values.
  virtual void project(Rows in, std::span<const Projection> projections) = 0;

  // out = factor * in, or out += the same. The two may be the same rows.
  virtual void scale(Rows in, float factor, Rows out, bool accumulate) = 0;

  // The result replaces `gate`.
  virtual void glu(const Activation& activation, Rows gate, Rows up) = 0;

  // values = cap * tanh(values / cap)
  virtual void soft_cap(Rows values, float cap) = 0;

  // values *= sigmoid(gate). The two may be the same rows.
  virtual void sigmoid_gate(Rows values, Rows gate) = 0;

  // out += sigmoid(gate) * in, with one gate value for each row.
  virtual void add_gated(Rows in, Rows gate, Rows out) = 0;

  // Adds to each row its best experts' feed-forward outputs, weighted by the softmax of `scores`.
  // A tie goes to the lower index, and outputs are added best first.
  virtual void add_experts(const Experts& experts, Rows in, Rows scores, Rows out) = 0;

  // The gated delta rule, token by token, with its convolution, output norm and gate. It first
  // applies each segment's pending path. A chain then changes the state. A tree does not: each row
  // continues from its parent and convolves over its ancestors, and its inputs are stashed.
  virtual void delta(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in,
                     Rows out) = 0;

  // A row of `in` is b, c and z. out = c * (bias + the convolution of b * z over time, summed from
  // the oldest tap on). Pending paths, chains and trees are as in delta().
  virtual void short_convolution(const RecurrentLayer& layer, const ShortConvolution& convolution,
                                 Rows in, Rows out) = 0;

  // Norms and turns the keys, and stores keys and values as the shape's type says.
  virtual void store_kv(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) = 0;

  // Norms and turns the queries. Each row then attends to its history, its ancestors and itself,
  // all read from the cache and summed in the order of their logical positions.
  virtual void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) = 0;

  virtual void store_index(const Indexing& /*indexing*/) { fail(name(), " has no indexer"); }

  // As attend(), for only the rows that are too far on to see their whole path. Each sees its
  // unfinished group and its best whole ones, by the sum over the indexer's heads of
  // max(0, query . key). A tie goes to the earlier group.
  virtual void attend_sparsely(const KvLayer& /*cache*/, const Indexing& /*indexing*/,
                               Rows /*queries*/, const Rotary& /*rotary*/, Rows /*out*/) {
    fail(name(), " has no sparse attention");
  }

  virtual void compact_kv(KvShape shape, std::span<std::byte* const> blocks,
                          const CompactionPlan& plan) = 0;

  // One slot's halves: layer by layer and head by head, the key and then the value. It waits.
  // With 8 bits they need only be numbers that are equal for equal slots.
  virtual void read_kv(KvShape shape, std::span<std::byte* const> blocks, int slot,
                       uint16_t* out) = 0;

  // Only the first `choices` tokens are ranked, but all count in the softmax.
  virtual void top_choices(Rows logits, int choices, TopChoices* out) = 0;

  // The same for any count up to kMostRanks. The softmax is over the first `choices` only.
  virtual void rank(Rows logits, int choices, const Ranking& out) = 0;

  // Draws the target's choices from each row's logits, and walks the tree by kf_accept.
  virtual void accept(const KfTree& tree, Rows logits, const TopChoices* top, const Draw& draw,
                      KfPath* out) = 0;

  // A drafter's favourite among one row's top choices, as Steering::probabilities would find it.
  // Only a deferred backend is asked.
  virtual void guess(const TopChoices* /*top*/, const Draw& /*draw*/, Token* /*out*/) {
    fail(name(), " leaves a drafter's guesses to the host");
  }

  // Row i of `to`, from `column` on, becomes, gains or is multiplied by row rows[i] of `from`, or
  // row i if `rows` is empty.
  virtual void combine(Combine how, Rows from, std::span<const int> rows, Rows to, int column) = 0;

  // The rest serve trained drafters only. `in` and `out` are different rows.
  virtual void convolve_rows(const RowConvolution& convolution, Rows in, Rows out) = 0;

  // Every row attends to every row, with no cache and no RoPE. A row of `in` is its queries, its
  // keys and its values. `bias` is [heads][query][key], and is added to the scaled scores.
  virtual void attend_densely(Rows in, int heads, const float* bias, Rows out) = 0;

  // A row of kRankFeatures for each ranked token, with l its log-probability and j its rank:
  // l, exp(l), l less the best one's, j / max(count - 1, 1), and whether j is 0. Then a layer norm.
  virtual void describe_ranks(const Ranking& ranking, const float* gain, const float* bias,
                              Rows out) = 0;

  // These five are sequences of the operations above. A backend may fuse one, if no bit changes.

  virtual void norm_and_project(const Norm& norm, Rows in,
                                std::span<const Projection> projections) {
    if (norm.gain != nullptr) rms_norm(norm.from, norm.gain, norm.epsilon, in);
    project(in, projections);
  }

  // The same, where the first projection is a router, which is small and on the critical path.
  virtual void norm_and_route(const Norm& norm, Rows in, std::span<const Projection> projections) {
    norm_and_project(norm, in, projections);
  }

  // The first projection's rows get the result, and the second's may be left as they are. Neither
  // accumulates.
  virtual void project_and_glu(const Norm& norm, Rows in,
                               std::span<const Projection, 2> gate_and_up,
                               const Activation& activation) {
    Backend::norm_and_project(norm, in, gate_and_up);
    glu(activation, gate_and_up[0].out, gate_and_up[1].out);
  }

  virtual void store_and_attend(const KvLayer& cache, const AttentionInputs& in, Rows out) {
    if (in.keys.count > 0) store_kv(cache, in.keys, in.values, in.key_rotary);
    attend(cache, in.queries, in.query_rotary, out);
    if (in.gate.count > 0) sigmoid_gate(out, in.gate);
  }

  virtual void attend_and_project(const KvLayer& cache, const AttentionInputs& in, Rows mixed,
                                  const Projection& projection) {
    store_and_attend(cache, in, mixed);
    project(mixed, {&projection, 1});
  }

  // See PhaseScope.
  virtual void start_phase(Phase /*phase*/) {}
  virtual void stop_phase() {}

  virtual StreamOps& stream_ops() { fail(name(), " has no residual streams"); }

  // Calls task(index) for each index below `count`, on the host's threads, and returns when all
  // have ended. The tasks must not use the backend.
  virtual void for_each(int count, const std::function<void(int)>& task) {
    for (int index = 0; index < count; ++index) task(index);
  }

  // Whether operations run apart from the host, so that it pays to call finish() seldom.
  virtual bool deferred() const { return false; }

  // Waits until every operation so far has taken effect.
  virtual void finish() = 0;

  // The total time that finish() has waited beyond what the device spent on our work. It comes from
  // other programs, so the budget leaves it out.
  virtual double queued_ms() const { return 0; }

  // A backend that runs each operation at once, for the small steps that follow one another inside
  // a draft. It can read this one's buffers after finish(), but loads its own matrices.
  virtual Backend& host() { return *this; }
};

// Tells a backend what its operations are for while this lives. Phases do not nest.
class PhaseScope {
 public:
  PhaseScope(Backend& backend, Phase phase) : backend_(backend) { backend_.start_phase(phase); }
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;
  ~PhaseScope() { backend_.stop_phase(); }

 private:
  Backend& backend_;
};

}  // namespace kapitsa
