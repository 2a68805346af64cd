#include "draft/block/block_model.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

#include "base/check.h"
#include "model/builder.h"

namespace kapitsa {
namespace {

// The positions are stored in native files.
constexpr std::array kReadOuts = {load_dflash, load_dflash2, load_dspark, load_lilicorr};
constexpr int kMostPadding = 1024;
constexpr int kMostLayers = 1 << 10;

void check_fit(const BlockModel& drafter, int trained_layers) {
  const Spec& own = drafter.backbone.spec;
  const Model& target = *drafter.target;
  const int layers = count_of(target.layers);
  require_fit(own.hidden == target.spec.hidden, "the drafter is for a hidden size of ", own.hidden,
              ", but the target's is ", target.spec.hidden);
  for (const int layer : drafter.target_layers) {
    require_fit(layer < layers, "the drafter reads layer ", layer, ", but the target has ", layers,
                " layers");
  }
  require_fit(trained_layers == 0 || trained_layers == layers, "the drafter is for a target of ",
              trained_layers, " layers, but this one has ", layers);

  const auto [fewer, more] = std::minmax(own.vocabulary, target.spec.vocabulary);
  const bool padded = more - fewer <= std::min(kMostPadding, fewer / 2) &&
                      (target.vocabulary.size() == 0 || fewer >= target.choosable_tokens());
  require_fit(padded, "the drafter has another vocabulary: ", own.vocabulary,
              " tokens against the target's ", target.spec.vocabulary);
}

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
    attention->visibility = {.window = settings.take(at + "window", 0, 1 << 24),
                             .bidirectional = settings.take(at + "bidirectional", 0, 1) != 0};
    drafter.convolutions.push_back(
        {convolution(at + "mixer_convolution"), convolution(at + "feed_forward_convolution")});
  }
}

void load_tables(TensorSource& source, BlockModel& drafter) {
  Model& model = drafter.backbone;
  const Spec& spec = model.spec;
  int& scored = drafter.shape.scored = spec.vocabulary;
  if (source.has("target_ids")) {
    const std::string bytes = source.file().read("target_ids");
    drafter.target_ids.resize(bytes.size() / sizeof(Token));
    scored = count_of(drafter.target_ids);
    require(scored > 0 && source.has("head"), "a reduced vocabulary needs a head of its own");
    std::memcpy(drafter.target_ids.data(), bytes.data(), scored * sizeof(Token));
    check_tokens(drafter.target_ids, spec.vocabulary);
  }
  model.head =
      source.has("head") ? source.linear("head", scored, spec.hidden) : drafter.target->head;
  model.embedding = source.has("embedding")
                        ? source.matrix("embedding", spec.vocabulary, spec.hidden)
                        : drafter.target->embedding;
  require(drafter.mask < model.embedding->shape().rows, "the drafter's mask token is ",
          drafter.mask, ", but the embedding has ", model.embedding->shape().rows, " tokens");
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
  drafter.target_layers.resize(settings.take("taps", 1, kMostLayers));
  for (int index = 0; index < count_of(drafter.target_layers); ++index) {
    drafter.target_layers[index] = settings.take("taps." + std::to_string(index), -1, 1 << 30);
  }
  check_fit(drafter, settings.take("target_layers", 0, 1 << 30));

  drafter.context = source.linear("context", hidden, count_of(drafter.target_layers) * hidden);
  drafter.context_gain = source.vector("context_norm", hidden);
  drafter.embedding_scale = source.optional("embedding_scale", hidden);
  load_layers(source, settings, drafter);
  model.final_gain = source.vector("final_norm", hidden);
  drafter.head_gain = source.optional("head_norm", hidden);
  load_tables(source, drafter);
  const int kind = settings.take("read_out", 0, count_of(kReadOuts) - 1);
  drafter.read_out = kReadOuts[kind](source, settings, drafter.shape);
  settings.check_none_left();
  source.check_all_used();
  return owner;
}

}  // namespace kapitsa
