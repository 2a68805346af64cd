// The gated delta net; see Backend::delta.
#include "model/recurrent_mixer.h"
#include "model/scratch.h"
#include "model/tensor_source.h"

namespace kapitsa {
namespace {

// The recurrent state grows with key size times values, and the weights with hidden times values.
constexpr int kMostKeySizePerHidden = 8;

class DeltaNet final : public RecurrentMixer {
 public:
  DeltaNet(TensorSource& source, const std::string& prefix, DeltaShape shape, int hidden,
           float epsilon, bool sigmoid_gate)
      : shape_(shape),
        mixed_(source.linear(prefix + "mixed", channels_of(shape), hidden)),
        gate_(source.linear(prefix + "gate", values(), hidden)),
        time_(source.linear(prefix + "time", shape.value_heads, hidden)),
        strength_(source.linear(prefix + "strength", shape.value_heads, hidden)),
        out_(source.linear(prefix + "out", hidden, values())),
        weights_{
            .convolution = source.vector(prefix + "convolution", shape.taps * channels_of(shape)),
            .log_decay = source.vector(prefix + "log_decay", shape.value_heads),
            .time_bias = source.vector(prefix + "time_bias", shape.value_heads),
            .gain = source.vector(prefix + "norm", shape.value_size),
            .epsilon = epsilon,
            .sigmoid_gate = sigmoid_gate} {}

  RecurrentBytes bytes(const Backend& backend) const override {
    return backend.delta_bytes(shape_);
  }

  void run(const RecurrentLayer& layer, Rows in, Sink sink, Workspace workspace) const override {
    auto& [backend, projected, output, streams, tokens] = workspace;
    const std::array projections = {
        projected[0].holding(mixed_, in.count), projected[1].holding(gate_, in.count),
        projected[2].holding(time_, in.count), projected[3].holding(strength_, in.count)};
    const auto& [channels, gate, time, strength] = projections;
    backend.project(in, projections);

    const Rows mixed = output.rows(in.count, values());
    backend.delta({layer, shape_}, weights_, {channels.out, gate.out, time.out, strength.out},
                  mixed);
    if (sink.rows.count > 0) project(backend, out_, mixed, sink.rows, sink.accumulate);
  }

  void replay(const RecurrentLayer& layer, Backend& backend) const override {
    backend.delta({layer, shape_}, weights_, {}, {});
  }

 private:
  int values() const { return shape_.value_heads * shape_.value_size; }

  DeltaShape shape_;
  Linear mixed_, gate_, time_, strength_, out_;
  DeltaWeights weights_;
};

}  // namespace

std::unique_ptr<RecurrentMixer> load_delta_net(TensorSource& source, const std::string& prefix,
                                               const Model& model, const LayerSpec& sizes) {
  const std::string own = prefix + "delta.";
  if (!source.has(own + "mixed")) return nullptr;
  const DeltaShape shape = {sizes.delta_key_heads, sizes.delta_value_heads,
                            sizes.delta_key_size,  sizes.delta_value_size,
                            sizes.delta_taps,      sizes.tiled_heads != 0};
  const int hidden = model.spec.hidden;
  require(shape.key_heads > 0 && shape.key_size > 0, source.file().path(), " has no sizes for ",
          own);
  require(shape.key_size <= kMostKeySizePerHidden * hidden, source.file().path(), ": keys of ",
          shape.key_size, " for a hidden size of ", hidden,
          " would make the recurrent state far larger than the weights");
  return std::make_unique<DeltaNet>(source, own, shape, hidden, model.norm_epsilon,
                                    sizes.delta_sigmoid_gate != 0);
}

}  // namespace kapitsa
