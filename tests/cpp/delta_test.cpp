// The gated delta rule, against a reference that keeps a whole state for each row.
#include "operands.h"

namespace kapitsa::testing {
namespace {

// An exact value, and how far from it the same computation in floats can be.
struct Bounded {
  double value = 0;
  double error = 0;
};
using Values = std::vector<Bounded>;

Bounded rounded(double value, double error, double roundings = 1) {
  return {value, error + roundings * kRounding * (std::abs(value) + error)};
}

Bounded operator+(Bounded a, Bounded b) { return rounded(a.value + b.value, a.error + b.error); }
Bounded operator-(Bounded a, Bounded b) { return rounded(a.value - b.value, a.error + b.error); }
Bounded operator*(Bounded a, Bounded b) {
  return rounded(a.value * b.value,
                 std::abs(a.value) * b.error + (std::abs(b.value) + b.error) * a.error);
}

Bounded through(double (*monotonic)(double), Bounded x, double roundings) {
  const double value = monotonic(x.value);
  const double error = std::max(std::abs(monotonic(x.value - x.error) - value),
                                std::abs(monotonic(x.value + x.error) - value));
  return rounded(value, error, roundings);
}

Bounded sigmoid(Bounded x) {
  return through([](double y) { return 1 / (1 + std::exp(-y)); }, x, kExpRoundings + 2);
}

// Summed in any order.
Bounded inner(const Values& a, const Values& b) {
  Bounded sum;
  for (int i = 0; i < count_of(a); ++i) {
    const Bounded term = a[i] * b[i];
    sum.value += term.value;
    sum.error += rounded(term.value, term.error, count_of(a)).error;
  }
  return sum;
}

// x * factor / sqrt(|x|^2 * share + epsilon)
Values scaled(Values x, double factor, double share, double epsilon) {
  const Bounded squares = inner(x, x) * rounded(share, 0) + rounded(epsilon, 0);
  const Bounded scale =
      through([](double y) { return 1 / std::sqrt(y); }, squares, 2) * rounded(factor, 0, 2);
  for (Bounded& value : x) value = value * scale;
  return x;
}

struct State {
  std::vector<Values> columns;  // of all the value heads
  std::vector<Vector> inputs;   // of the convolution, oldest first
};

struct Inputs {
  Table mixed, gate, time, strength;
};

class DeltaCheck {
 public:
  DeltaCheck(Backend& backend, DeltaShape shape)
      : backend_(backend),
        shape_(shape),
        values_(shape.value_heads * shape.value_size),
        random_(shape.key_size),
        convolution_(random_.floats(shape.taps * channels_of(shape))),
        log_decay_(shape.value_heads),
        time_bias_(random_.floats(shape.value_heads)),
        gain_(random_.floats(shape.value_size, 2)),
        bytes_(backend.delta_bytes(shape)),
        memory_(backend.allocate(2 * bytes_.state)),
        stash_(backend.allocate(2 * bytes_.stash())),
        state_{std::vector(values_, Values(shape.key_size)),
               std::vector(shape.taps, Vector(channels_of(shape)))} {
    for (int head = 0; head < shape.value_heads; ++head)
      log_decay_[head] = random_.between(-1, -0.3F);
    if (shape.value_heads > 2) time_bias_[2] = 100;  // too large for a plain softplus
  }

  void chain(int count) { state_ = pass({{}, 0, nullptr, 0, count}, {}).back(); }

  // Runs a random tree in two passes, and leaves the path to one of its rows pending.
  void tree(int rows) {
    const KfTree tree = random_.tree(rows, 1);
    const int split = random_.below(rows);
    std::vector<State> states;
    if (split > 0) states = pass({{}, 0, &tree, 0, split}, {});
    states = pass({{}, 0, &tree, split, rows - split}, std::move(states));
    const int last = random_.below(rows);
    const KfPath path = path_to(tree, last);
    pending_.assign(path.row, path.row + path.length);
    state_ = states[last];
  }

  // The share of outputs whose bound was too wide to show a fault of 1%.
  double vague_share() const { return static_cast<double>(vague_) / compared_; }

 private:
  std::vector<State> pass(Segment segment, std::vector<State> states) {
    const auto random = [&](int width) { return random_table(random_, segment.count, width, 3); };
    Inputs in = {random(channels_of(shape_)), random(values_), random(shape_.value_heads),
                 random(shape_.value_heads)};
    Table out = random(values_);
    Table decoy = random(channels_of(shape_));
    segment.recurrent = {memory_.get(), stash_.get(), pending_};
    const DeltaWeights weights = {convolution_.data(), log_decay_.data(), time_bias_.data(),
                                  gain_.data(), kEpsilon};
    for (const int layer : {0, 1}) {
      const Rows mixed = layer == 0 ? decoy.rows() : in.mixed.rows();
      const RecurrentLayer share = {layer == 0 ? RecurrentBytes{} : bytes_,
                                    {2 * bytes_.state, 2 * bytes_.record},
                                    {&segment, 1}};
      backend_.delta({share, shape_}, weights,
                     {mixed, in.gate.rows(), in.time.rows(), in.strength.rows()}, out.rows());
    }
    backend_.finish();
    pending_.clear();

    for (int at = 0; at < segment.count; ++at) {
      const int parent =
          segment.tree != nullptr ? segment.tree->parent[segment.first + at] : at - 1;
      State state = parent < 0 ? state_ : states[parent];
      state.inputs.erase(state.inputs.begin());
      state.inputs.push_back(in.mixed.part(at, 0, channels_of(shape_)));
      for (int head = 0; head < shape_.value_heads; ++head) {
        compare(out, at, head, advance(state, in, at, head));
      }
      states.push_back(std::move(state));
    }
    CHECK(out.intact(), "key size ", shape_.key_size);
    return states;
  }

  Values convolved(const State& state, int first, int count) const {
    Values out;
    for (int channel = first; channel < first + count; ++channel) {
      Bounded sum;
      for (int tap = 0; tap < shape_.taps; ++tap) {
        sum = sum + Bounded{convolution_[tap * channels_of(shape_) + channel]} *
                        Bounded{state.inputs[tap][channel]};
      }
      out.push_back(sum * sigmoid(sum));
    }
    return out;
  }

  Values advance(State& state, const Inputs& in, int row, int head) const {
    const int size = shape_.key_size;
    const int keys = shape_.key_heads * size;
    const int first = head * shape_.value_size;
    const int key_head =
        shape_.tiled_heads ? head % shape_.key_heads : head * shape_.key_heads / shape_.value_heads;
    const Values query =
        scaled(convolved(state, key_head * size, size), 1 / std::sqrt(size), 1, 1e-6);
    const Values key = scaled(convolved(state, keys + key_head * size, size), 1, 1, 1e-6);
    const Values value = convolved(state, 2 * keys + first, shape_.value_size);
    const Bounded time =
        through([](double x) { return std::log1p(std::exp(x)); },
                Bounded{in.time.at(row, head)} + Bounded{time_bias_[head]}, 2 * kExpRoundings);
    const Bounded decay = through([](double x) { return std::exp(x); },
                                  time * Bounded{log_decay_[head]}, kExpRoundings);
    const Bounded beta = sigmoid({in.strength.at(row, head)});

    Values out;
    for (int j = 0; j < shape_.value_size; ++j) {
      Values& column = state.columns[first + j];
      for (Bounded& entry : column) entry = entry * decay;
      const Bounded change = beta * (value[j] - inner(column, key));
      for (int i = 0; i < size; ++i) column[i] = column[i] + key[i] * change;
      out.push_back(inner(column, query));
    }
    out = scaled(out, 1, 1.0 / shape_.value_size, kEpsilon);
    for (int j = 0; j < shape_.value_size; ++j) {
      const Bounded gate = {in.gate.at(row, first + j)};
      out[j] = out[j] * Bounded{gain_[j]} * (gate * sigmoid(gate));
    }
    return out;
  }

  void compare(const Table& out, int row, int head, const Values& expected) {
    for (int j = 0; j < count_of(expected); ++j) {
      const auto [value, error] = expected[j];
      CHECK_NEAR(out.at(row, head * shape_.value_size + j), value, error, "key size ",
                 shape_.key_size, " row ", row, " head ", head);
      vague_ += error > 0.01 * std::abs(value) ? 1 : 0;
      ++compared_;
    }
  }

  Backend& backend_;
  DeltaShape shape_;
  int values_;
  Random random_;
  Operand<float> convolution_, log_decay_, time_bias_, gain_;
  RecurrentBytes bytes_;  // of each of the two layers
  Buffer memory_, stash_;
  std::vector<int> pending_;
  State state_;
  int vague_ = 0;
  int compared_ = 0;
};

TEST(the_delta_rule_over_chains_trees_and_pending_paths_matches_the_reference) {
  constexpr DeltaShape kShapes[] = {{2, 6, 5, 3, 4, false},
                                    {2, 4, 7, 18, 4, true},
                                    {1, 1, 33, 16, 2, false},
                                    {1, 2, 16, 2, kMostTaps, false}};
  for_each_backend([&](Backend& backend) {
    for (const DeltaShape& shape : kShapes) {
      DeltaCheck sequence(backend, shape);
      sequence.tree(9);  // without any history
      sequence.chain(1);
      sequence.chain(11);
      sequence.tree(shape.key_size < 16 ? 64 : 5);
      sequence.tree(1);
      sequence.tree(17);
      sequence.chain(2);
      CHECK(sequence.vague_share() < 0.1, sequence.vague_share(), " at key size ", shape.key_size);
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
