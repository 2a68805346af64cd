// Adds to the residual streams what a hashed table holds for a row's last few tokens.
//
// The rows that the hashes pick give a value, and a key for each stream. A stream takes the value
// as far as it agrees with its key, and also a dilated convolution of what it took earlier. The
// host does all but the products and the norms.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/disk_table.h"
#include "model/streams.h"
#include "model/tensor_source.h"

namespace kapitsa {
namespace {

constexpr int kDigits = 4;  // of 16 bits, in which the file has each 64-bit number
constexpr float kLeastAgreement = 1e-6F;

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

std::vector<uint64_t> whole_numbers(TensorSource& source, const std::string& name, int count) {
  std::vector<uint64_t> numbers(count);
  const std::vector<float> digits = source.floats(name, int64_t{kDigits} * count);
  for (int at = 0; at < count_of(digits); ++at) {
    require(digits[at] >= 0 && digits[at] < 0x1p16F, source.file().path(), ": ", name,
            " is damaged");
    numbers[at / kDigits] |= static_cast<uint64_t>(digits[at]) << at % kDigits * 16;
  }
  return numbers;
}

// The records on the path of each row of a segment. A record is the row's token plus one, and then
// what it gives to the convolution. The state is the last few records, oldest first; zeros stand
// for what lies before the start.
class Records {
 public:
  // A chain's records go in `own`, and a tree's in the stash.
  Records(const RecurrentLayer& layer, const Segment& segment, int kept, Rows own)
      : layer_(layer),
        segment_(segment),
        state_{layer.state(segment), kept, own.width},
        own_(own) {}

  float* of(int at) const {
    return segment_.tree != nullptr ? stashed(segment_.first + at) : row_of(own_, at);
  }

  const float* before(int at, int back) const {
    if (segment_.tree == nullptr) {
      return back <= at ? of(at - back) : row_of(state_, state_.count + at - back);
    }
    int row = segment_.first + at;
    for (; back > 0 && row > 0; --back) row = segment_.tree->parent[row];
    return back == 0 ? stashed(row) : row_of(state_, state_.count - back);
  }

  void replay() const {
    const std::span<const int> path = segment_.recurrent.pending;
    append(count_of(path), [&](int at) { return stashed(path[at]); });
  }

  void commit_chain() const {
    if (segment_.tree == nullptr) append(segment_.count, [&](int at) { return of(at); });
  }

 private:
  float* stashed(int row) const { return layer_.record_by_row(segment_, row); }

  template <typename RecordAt>
  void append(int count, const RecordAt& record_at) const {
    for (int place = 0; count > 0 && place < state_.count; ++place) {
      const int from = place + count;
      std::copy_n(from < state_.count ? row_of(state_, from) : record_at(from - state_.count),
                  state_.width, row_of(state_, place));
    }
  }

  const RecurrentLayer& layer_;
  const Segment& segment_;
  Rows state_;
  Rows own_;
};

class NgramLayer final : public RecurrentMixer {
 public:
  NgramLayer(TensorSource& source, const std::string& prefix, const Spec& spec,
             const LayerSpec& sizes)
      : sizes_(sizes),
        hidden_(spec.hidden),
        width_(spec.streams * spec.hidden),
        heads_((sizes.ngram_size - 1) * sizes.ngram_heads),
        kept_(std::max((sizes.ngram_taps - 1) * sizes.ngram_size, sizes.ngram_size - 1)),
        table_(source.file(), kDiskTablePrefix + prefix, sizes.ngram_width),
        multipliers_(whole_numbers(source, prefix + "multipliers", sizes.ngram_size)),
        head_rows_(whole_numbers(source, prefix + "head_rows", heads_)),
        head_starts_(whole_numbers(source, prefix + "head_starts", heads_)),
        key_(source.linear(prefix + "key", width_, heads_ * sizes.ngram_width)),
        value_(source.linear(prefix + "value", hidden_, heads_ * sizes.ngram_width)),
        key_gain_(source.vector(prefix + "key_norm", width_)),
        query_gain_(source.vector(prefix + "query_norm", width_)),
        convolution_gain_(source.vector(prefix + "convolution_norm", width_)),
        taps_(source.vector(prefix + "taps", int64_t{sizes.ngram_taps} * width_)) {
    const auto rows = static_cast<uint64_t>(table_.rows());
    for (int head = 0; head < heads_; ++head) {
      require(head_rows_[head] > 0 && head_rows_[head] <= rows &&
                  head_starts_[head] <= rows - head_rows_[head],
              source.file().path(), ": head ", head, " of ", prefix, " leads outside its table");
    }
  }

  RecurrentBytes bytes(const Backend& backend) const override {
    backend.require_cpu("an n-gram table");
    const size_t record = sizeof(float) * (1 + width_);
    return {.state = kept_ * record, .record = record};
  }

  // `in` is the streams, and so is the sink.
  void run(const RecurrentLayer& layer, Rows in, Sink sink, Workspace workspace) const override {
    auto& [backend, projected, mixed, streams, tokens] = workspace;
    const Rows own = mixed.rows(in.count, 1 + width_);
    std::vector<int64_t> rows;
    each_segment(layer, own, [&](const Records& records, int first, int count) {
      records.replay();
      for (int at = 0; at < count; ++at) {
        *records.of(at) = static_cast<float>(tokens[first + at] + 1);
        pick_rows(records, at, rows);
      }
    });
    const Rows embeddings = projected[2].rows(in.count, heads_ * sizes_.ngram_width);
    table_.read(rows, embeddings.data);
    const std::array projections = {projected[0].holding(key_, in.count),
                                    projected[1].holding(value_, in.count)};
    backend.project(embeddings, projections);

    const Rows taken = projections[0].out;  // the keys, until then
    const Rows normed = projected[3].rows(in.count, width_);
    streams.norm(taken, key_gain_, taken);
    streams.norm(in, query_gain_, normed);
    take_values(in_pieces(taken, hidden_), in_pieces(normed, hidden_), projections[1].out);
    streams.norm(taken, convolution_gain_, normed);
    each_segment(layer, own, [&](const Records& records, int first, int count) {
      for (int at = 0; at < count; ++at) {
        std::copy_n(row_of(normed, first + at), width_, records.of(at) + 1);
        convolve(records, at, row_of(normed, first + at));
      }
      records.commit_chain();
    });
    backend.sigmoid_gate(normed, normed);
    backend.scale(normed, 1, taken, true);
    backend.scale(taken, 1, sink.rows, true);
  }

  void replay(const RecurrentLayer& layer, Backend& /*backend*/) const override {
    each_segment(layer, {nullptr, 0, 1 + width_},
                 [](const Records& records, int /*first*/, int /*count*/) { records.replay(); });
  }

 private:
  template <typename Visit>
  void each_segment(const RecurrentLayer& layer, Rows own, const Visit& visit) const {
    int first = 0;
    for (const Segment& segment : layer.segments) {
      visit(Records(layer, segment, kept_, slice(own, first, segment.count)), first, segment.count);
      first += segment.count;
    }
  }

  // An n-gram reaches neither before the start nor across an end token, which stands in for both.
  void pick_rows(const Records& records, int at, std::vector<int64_t>& rows) const {
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0, head = 0; back < sizes_.ngram_size; ++back) {
      const auto token = static_cast<Token>(*records.before(at, back)) - 1;
      ended = ended || token < 0 || (back > 0 && token == sizes_.ngram_end);
      hash ^= multipliers_[back] * (ended ? sizes_.ngram_end : token);
      for (; head < back * sizes_.ngram_heads; ++head) {
        const auto size = static_cast<int64_t>(head_rows_[head]);
        const int64_t rest = (static_cast<int64_t>(hash) % size + size) % size;
        rows.push_back(static_cast<int64_t>(head_starts_[head]) + rest);
      }
    }
  }

  // Replaces each stream's key.
  void take_values(Rows keys, Rows queries, Rows values) const {
    for (int piece = 0; piece < keys.count; ++piece) {
      float* key = row_of(keys, piece);
      const float agreement = std::inner_product(key, key + hidden_, row_of(queries, piece), 0.0F) /
                              std::sqrt(static_cast<float>(hidden_));
      const float root = std::sqrt(std::max(std::abs(agreement), kLeastAgreement));
      const float share = logistic(agreement == 0 ? 0 : std::copysign(root, agreement));
      const float* value = row_of(values, piece / (width_ / hidden_));
      std::transform(value, value + hidden_, key, [=](float x) { return share * x; });
    }
  }

  void convolve(const Records& records, int at, float* out) const {
    std::fill_n(out, width_, 0.0F);
    for (int tap = 0; tap < sizes_.ngram_taps; ++tap) {
      const float* input =
          records.before(at, (sizes_.ngram_taps - 1 - tap) * sizes_.ngram_size) + 1;
      for (int c = 0; c < width_; ++c) out[c] += taps_[tap * width_ + c] * input[c];
    }
  }

  LayerSpec sizes_;
  int hidden_;
  int width_;  // of all streams
  int heads_;  // of all lengths of n-gram, the shortest first
  int kept_;   // records in the state
  DiskTable table_;
  std::vector<uint64_t> multipliers_, head_rows_, head_starts_;
  Linear key_, value_;
  const float* key_gain_;
  const float* query_gain_;
  const float* convolution_gain_;
  const float* taps_;
};

}  // namespace

std::unique_ptr<RecurrentMixer> load_ngram_layer(TensorSource& source, const std::string& prefix,
                                                 const Model& model, const LayerSpec& sizes) {
  const std::string own = prefix + "ngram.";
  if (!source.has(own + "key")) return nullptr;
  require(model.spec.streams > 0 && sizes.ngram_size > 1 && sizes.ngram_heads > 0 &&
              sizes.ngram_width > 0 && sizes.ngram_taps > 0,
          source.file().path(), " has no sizes for ", own);
  return std::make_unique<NgramLayer>(source, own, model.spec, sizes);
}

}  // namespace kapitsa
