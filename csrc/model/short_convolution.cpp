// The gated short convolution; see Backend::short_convolution.
#include "model/recurrent_mixer.h"
#include "model/scratch.h"
#include "model/tensor_source.h"

namespace kapitsa {
namespace {

class ShortConvolutionMixer final : public RecurrentMixer {
 public:
  ShortConvolutionMixer(TensorSource& source, const std::string& prefix, int channels, int taps)
      : in_(source.linear(prefix + "in", 3 * channels, channels)),
        out_(source.linear(prefix + "out", channels, channels)),
        convolution_{.weights = source.vector(prefix + "taps", int64_t{taps} * channels),
                     .bias = source.optional(prefix + "taps.bias", channels),
                     .channels = channels,
                     .taps = taps} {}

  RecurrentBytes bytes(const Backend& /*backend*/) const override { return convolution_.bytes(); }

  void run(const RecurrentLayer& layer, Rows in, Sink sink, Workspace workspace) const override {
    const Rows mixed = workspace.mixed.rows(in.count, convolution_.channels);
    workspace.backend.short_convolution(layer, convolution_,
                                        workspace.projected[0].project(in_, in), mixed);
    if (sink.rows.count > 0) project(workspace.backend, out_, mixed, sink.rows, sink.accumulate);
  }

  void replay(const RecurrentLayer& layer, Backend& backend) const override {
    backend.short_convolution(layer, convolution_, {}, {});
  }

 private:
  Linear in_, out_;
  ShortConvolution convolution_;
};

}  // namespace

std::unique_ptr<RecurrentMixer> load_short_convolution(TensorSource& source,
                                                       const std::string& prefix,
                                                       const Model& model, const LayerSpec& sizes) {
  const std::string own = prefix + "convolution.";
  if (!source.has(own + "in")) return nullptr;
  require(sizes.convolution_taps > 1, source.file().path(), ": ", own, " needs two taps or more");
  return std::make_unique<ShortConvolutionMixer>(source, own, model.spec.hidden,
                                                 sizes.convolution_taps);
}

}  // namespace kapitsa
