// Adds to the residual streams what a hashed table holds for a row's last few tokens.
//
// The rows that the hashes pick give a value, and a key for each stream. A stream takes the value
// as far as it agrees with its key, and also a dilated convolution of what it took earlier. The
// host hashes, reads the table, and works out where each row's earlier inputs lie.
#include <algorithm>

#include "backend/stream_ops.h"
#include "model/disk_table.h"
#include "model/streams.h"
#include "model/tensor_source.h"

namespace kapitsa {
namespace {

// The file has each 64-bit constant of the hashes as four digits of 16 bits, the lowest first.
constexpr int kDigits = 4;
constexpr int kHeader = 16;  // floats before a record's values, which keeps those aligned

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

// The records on the paths of a segment's rows. A record starts with its token plus one, which only
// the host touches, and goes on with what the row gives to the convolution. The state is a ring of
// the last few, by position; zeros stand for what lies before the start.
class Records {
 public:
  // `ring` has only the sizes. `first` is the segment's first row in the pass.
  Records(const RecurrentLayer& layer, const Segment& segment, const StreamOps& ops, Rows ring,
          int first)
      : layer_(layer),
        segment_(segment),
        ops_(ops),
        ring_{layer.state(segment), ring.count, ring.width},
        first_(first) {}

  // These two give what lies `back` positions before the segment's row `at`. They are for the time
  // before the replay, and after it.
  Token token(int at, int back, std::span<const Token> tokens) const {
    const int row = ancestor(at, back);
    if (row >= segment_.first) return std::max(tokens[input(row)], 0);
    const std::span<const int> path = segment_.recurrent.pending;
    const float* record = row >= 0                 ? stashed(row)
                          : -row <= count_of(path) ? stashed(path[path.size() + row])
                                                   : in_ring(row);
    return static_cast<Token>(*record) - 1;
  }
  const float* values(int at, int back, Rows own) const {
    const int row = ancestor(at, back);
    if (row >= segment_.first) return row_of(own, input(row));
    return (row >= 0 ? stashed(row) : in_ring(row)) + kHeader;
  }

  // These two write the tokens, and leave the values to be copied.
  void replay(std::vector<RowCopy>& copies) const {
    const std::span<const int> path = segment_.recurrent.pending;
    for (int row = -std::min(count_of(path), ring_.count); row < 0; ++row) {
      const float* record = stashed(path[path.size() + row]);
      *in_ring(row) = *record;
      copies.push_back({record + kHeader, in_ring(row) + kHeader});
    }
  }
  void keep(std::span<const Token> tokens, Rows own, std::vector<RowCopy>& copies) const {
    const bool chain = segment_.tree == nullptr;
    const int end = segment_.first + segment_.count;
    for (int row = chain ? std::max(0, end - ring_.count) : segment_.first; row < end; ++row) {
      float* record = chain ? in_ring(row) : stashed(row);
      *record = static_cast<float>(std::max(tokens[input(row)], 0) + 1);
      copies.push_back({row_of(own, input(row)), record + kHeader});
    }
  }

  int count() const { return segment_.count; }

 private:
  // A row of the tree or chain. The history's last position is row -1.
  int ancestor(int at, int back) const {
    int row = segment_.first + at;
    for (; segment_.tree != nullptr && back > 0 && row > 0; --back)
      row = segment_.tree->parent[row];
    return row - back;
  }
  int input(int row) const { return first_ + row - segment_.first; }
  float* in_ring(int row) const {
    return row_of(ring_, (segment_.history + row + ring_.count) % ring_.count);
  }
  float* stashed(int row) const { return ops_.record(layer_, segment_, row, ring_.width); }

  const RecurrentLayer& layer_;
  const Segment& segment_;
  const StreamOps& ops_;
  Rows ring_;
  int first_;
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
        table_(source.file(), prefix + "table", sizes.ngram_width),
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

  RecurrentBytes bytes(const Backend& /*backend*/) const override {
    const size_t record = sizeof(float) * (kHeader + width_);
    return {.state = kept_ * record, .record = record};
  }

  void look_ahead(const RecurrentLayer& layer, std::span<const Token> tokens,
                  Backend& backend) const override {
    table_.expect(table_rows(records_of(layer, backend.stream_ops()), tokens));
  }

  // `in` is the streams, and so is the sink.
  void run(const RecurrentLayer& layer, Rows in, Sink sink, Workspace workspace) const override {
    auto& [backend, projected, mixed, streams, tokens] = workspace;
    StreamOps& ops = backend.stream_ops();
    const std::vector<Records> segments = records_of(layer, ops);
    const Rows embeddings = ops.host_rows(in.count, heads_ * sizes_.ngram_width);
    table_.read(table_rows(segments, tokens), embeddings.data);
    replay(layer, backend);
    const std::array projections = {projected[0].holding(key_, in.count),
                                    projected[1].holding(value_, in.count)};
    backend.project(embeddings, projections);

    const Rows taken = projections[0].out;  // the keys, until then
    const Rows normed = mixed.rows(in.count, width_);
    streams.norm(taken, key_gain_, taken);
    streams.norm(in, query_gain_, normed);
    ops.take_values(taken, normed, projections[1].out);
    streams.norm(taken, convolution_gain_, normed);

    std::vector<const float*> inputs;
    std::vector<RowCopy> copies;
    for (const Records& records : segments) {
      for (int at = 0; at < records.count(); ++at) {
        for (int tap = sizes_.ngram_taps - 1; tap >= 0; --tap) {
          inputs.push_back(records.values(at, tap * sizes_.ngram_size, normed));
        }
      }
      records.keep(tokens, normed, copies);
    }
    ops.add_convolution(taps_, inputs, taken, sink.rows);
    ops.copy_rows(copies, width_);
  }

  void replay(const RecurrentLayer& layer, Backend& backend) const override {
    std::vector<RowCopy> copies;
    for (const Records& records : records_of(layer, backend.stream_ops())) records.replay(copies);
    backend.stream_ops().copy_rows(copies, width_);
  }

 private:
  std::vector<Records> records_of(const RecurrentLayer& layer, const StreamOps& ops) const {
    std::vector<Records> all;
    all.reserve(layer.segments.size());
    int first = 0;
    for (const Segment& segment : layer.segments) {
      all.emplace_back(layer, segment, ops, Rows{nullptr, kept_, kHeader + width_}, first);
      first += segment.count;
    }
    return all;
  }

  std::vector<int64_t> table_rows(std::span<const Records> segments,
                                  std::span<const Token> tokens) const {
    std::vector<int64_t> rows;
    for (const Records& records : segments) {
      for (int at = 0; at < records.count(); ++at) pick_rows(records, at, tokens, rows);
    }
    return rows;
  }

  // An n-gram reaches neither before the start nor across an end token, which stands in for both.
  void pick_rows(const Records& records, int at, std::span<const Token> tokens,
                 std::vector<int64_t>& rows) const {
    uint64_t hash = 0;
    bool ended = false;
    for (int back = 0, head = 0; back < sizes_.ngram_size; ++back) {
      const Token token = records.token(at, back, tokens);
      ended = ended || token < 0 || (back > 0 && token == sizes_.ngram_end);
      hash ^= multipliers_[back] * (ended ? sizes_.ngram_end : token);
      for (; head < back * sizes_.ngram_heads; ++head) {
        const auto size = static_cast<int64_t>(head_rows_[head]);
        const int64_t rest = (static_cast<int64_t>(hash) % size + size) % size;
        rows.push_back(static_cast<int64_t>(head_starts_[head]) + rest);
      }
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
