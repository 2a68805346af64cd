#include "backend/metal/stream_ops.h"

namespace kapitsa::metal {
namespace {

static_assert(shader::kLeastAgreement == kLeastAgreement);

class MetalStreamOps final : public StreamOps {
 public:
  explicit MetalStreamOps(Stream& stream) : stream_(stream) {}

  void norm(Rows state, int streams, const float* gain, float epsilon, Rows out) override {
    stream_.begin();
    const shader::StreamNormArguments args = {.state = stream_.input(state),
                                              .out = stream_.view(out),
                                              .gain = stream_.pointer(gain, state.width),
                                              .hidden = state.width / streams,
                                              .epsilon = epsilon};
    stream_.dispatch("norm_streams", args, {streams, state.count});
  }

  void gated_sum(Rows values, Rows gates, Rows out) override {
    stream_.begin();
    const shader::StreamArguments args = {
        .wide = stream_.input(values), .gates = stream_.input(gates), .narrow = stream_.view(out)};
    stream_.dispatch("gated_sum", args, thread_for_each(out));
  }

  void add_shares(Rows branch, Rows shares, Rows state) override {
    stream_.begin();
    const shader::StreamArguments args = {.wide = stream_.view(state),
                                          .gates = stream_.input(shares),
                                          .narrow = stream_.input(branch)};
    stream_.dispatch("add_shares", args, thread_for_each(state));
  }

  void take_values(Rows keys, Rows queries, Rows values) override {
    stream_.begin();
    const shader::StreamArguments args = {.wide = stream_.view(keys),
                                          .gates = stream_.input(queries),
                                          .narrow = stream_.input(values)};
    stream_.dispatch("take_values", args,
                     {groups_for_simdgroups(keys.width / values.width), keys.count});
  }

  void copy_rows(std::span<const RowCopy> copies, int width) override {
    stream_.begin();
    std::vector<shader::RowCopy> listed;
    listed.reserve(copies.size());
    for (const auto& [from, to] : copies) {
      listed.push_back({stream_.pointer(from, width), stream_.pointer(to, width)});
    }
    stream_.dispatch("copy_rows",
                     shader::CopyArguments{stream_.upload<shader::RowCopy>(listed), width},
                     {groups_for_threads(width), count_of(copies)});
  }

  void add_convolution(const float* weights, std::span<const float* const> inputs, Rows taken,
                       Rows state) override {
    stream_.begin();
    std::vector<shader::TapInput> listed;
    listed.reserve(inputs.size());
    for (const float* input : inputs) listed.push_back({stream_.pointer(input, state.width)});
    const int taps = count_of(inputs) / state.count;
    const shader::TapArguments args = {.weights = stream_.pointer(weights, taps * state.width),
                                       .inputs = stream_.upload<shader::TapInput>(listed),
                                       .taken = stream_.input(taken),
                                       .state = stream_.view(state),
                                       .taps = taps};
    stream_.dispatch("add_convolution", args, thread_for_each(state));
  }

  float* record(const RecurrentLayer& layer, const Segment& segment, int row,
                int floats) const override {
    return layer.records_by_layer(segment) + static_cast<ptrdiff_t>(row) * floats;
  }

  Rows host_rows(int count, int width) override {
    return {stream_.staging<float>(static_cast<size_t>(count) * width).data(), count, width};
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<StreamOps> make_stream_ops(Stream& stream) {
  return std::make_unique<MetalStreamOps>(stream);
}

}  // namespace kapitsa::metal
