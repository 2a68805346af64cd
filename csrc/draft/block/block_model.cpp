#include "draft/block/block_model.h"

#include <string>
#include <utility>

#include "base/check.h"
#include "draft/trained.h"
#include "model/builder.h"

namespace kapitsa {
namespace {

// The setting "read_out" of a native file is an index into this, so the order is fixed.
constexpr std::array kReadOuts = {load_dflash, load_dflash2, load_dspark, load_lilicorr};

void load_layers(TensorSource& source, NamedIntegers& settings, BlockModel& drafter) {
  Model& model = drafter.backbone;
  const int hidden = model.spec.hidden;
  const int taps = drafter.convolution_taps = settings.take("convolution_taps", 0, kMaxTreeRows);
  const int group = drafter.convolution_group =
      settings.take("convolution_group", taps > 0 ? 1 : 0, hidden);
  require(taps == 0 || hidden % group == 0, "convolution groups of ", group,
          " do not divide the hidden size of ", hidden);
  const auto convolution = [&](const std::string& name) {
    if (taps == 0) return Convolution{};
    return Convolution{source.vector(name + ".base", 2 * taps * hidden),
                       source.linear(name, 2 * taps * hidden / group, hidden)};
  };
  for (int index = 0; index < count_of(model.spec.layers); ++index) {
    const std::string at = "layers." + std::to_string(index) + ".";
    Layer& layer = load_layer(source, model, at);
    auto* attention = std::get_if<Attention>(&layer.mixer);
    require(attention != nullptr && std::holds_alternative<FeedForward>(layer.feed_forward) &&
                layer.residual_scale == 1,
            "a block drafter's layers must be attention and a dense feed-forward, unscaled");
    attention->visibility = {.window = settings.take(at + "window", 0, kLongestContext),
                             .bidirectional = settings.take(at + "bidirectional", 0, 1) != 0};
    drafter.convolutions.push_back(
        {convolution(at + "mixer_convolution"), convolution(at + "feed_forward_convolution")});
  }
}

}  // namespace

std::shared_ptr<BlockModel> load_block_model(const NativeFile& file,
                                             std::shared_ptr<const Model> target, Backend& backend,
                                             const std::function<void()>& poll) {
  auto owner = std::make_shared<BlockModel>();
  BlockModel& drafter = *owner;
  Model& model = drafter.backbone;
  drafter.target = std::move(target);
  TensorSource source(file, backend, model, poll);
  load_constants(source, model);
  const int hidden = model.spec.hidden;

  NamedIntegers settings(file.read(kDrafterEntry));
  drafter.block = settings.take("block", 1, kMaxTreeRows);
  drafter.mask = settings.take("mask_token", 0, 1 << 22);
  drafter.shape = {.hidden = hidden,
                   .slots = settings.take("slots", 1, drafter.block),
                   .vocabulary = model.spec.vocabulary};
  drafter.target_layers = take_taps(settings, 1);
  const Model& fitted = *drafter.target;
  check_target_sizes(fitted, hidden, model.spec.vocabulary);
  check_taps(fitted, drafter.target_layers);
  check_target_depth(fitted, settings.take("target_layers", 0, 1 << 30));

  drafter.context = source.linear("context", hidden, count_of(drafter.target_layers) * hidden);
  drafter.context_gain = source.vector("context_norm", hidden);
  drafter.embedding_scale = source.optional("embedding_scale", hidden);
  load_layers(source, settings, drafter);
  model.final_gain = source.vector("final_norm", hidden);
  drafter.head_gain = source.optional("head_norm", hidden);
  drafter.target_ids = load_tables(source, model, fitted);
  drafter.shape.scored =
      drafter.target_ids.empty() ? model.spec.vocabulary : count_of(drafter.target_ids);
  require(drafter.mask < model.embedding->shape().rows, "the drafter's mask token is ",
          drafter.mask, ", but the embedding has ", model.embedding->shape().rows, " tokens");
  const int kind = settings.take("read_out", 0, count_of(kReadOuts) - 1);
  drafter.read_out = kReadOuts[kind](source, settings, drafter.shape);
  settings.check_none_left();
  source.check_all_used();
  return owner;
}

}  // namespace kapitsa
