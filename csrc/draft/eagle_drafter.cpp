#include "draft/eagle_drafter.h"

#include <algorithm>
#include <string>
#include <utility>

#include "draft/trained.h"
#include "model/builder.h"

namespace kapitsa {
namespace {

class EagleNetwork final : public FeatureNetwork {
 public:
  EagleNetwork(const EagleModel& eagle, Backend& backend)
      : eagle_(eagle), model_(eagle.model), backend_(backend), sublayers_(model_, backend) {}

  Rows states_of(Rows features) override {
    if (eagle_.features_gain != nullptr) features = normed(features, eagle_.features_gain);
    if (!eagle_.tap_gains.empty()) features = normed_by_tap(features);
    return states_.project(eagle_.context, features);
  }

  Logits start(std::span<const Segment> segments, Rows states, std::span<const Token> tokens,
               Wanted wanted) override {
    const Pass pass = sublayers_.begin(segments, turns_);
    const Rows pairs = pairs_.rows(states.count, 2 * states.width);
    const Rows embedded = embedded_.embedded(*model_.embedding, tokens);
    backend_.combine(Combine::kCopy, normed(embedded, model_.layers[0].mixer_gain), {}, pairs, 0);
    const Rows normed_states = normed(states, eagle_.state_gain);
    backend_.combine(Combine::kCopy, normed_states, {}, pairs, states.width);
    if (eagle_.normed_residual) backend_.combine(Combine::kCopy, normed_states, {}, states, 0);

    for (const Layer& layer : model_.layers) {
      const bool keys_only = &layer == &model_.layers.back() && wanted.rows == 0;
      const Rows in = &layer == model_.layers.data() ? pairs : normed(states, layer.mixer_gain);
      sublayers_.run(std::get<Attention>(layer.mixer), in, pass, {keys_only ? Rows{} : states});
      if (keys_only) return {};
      sublayers_.run(std::get<FeedForward>(layer.feed_forward),
                     normed(states, layer.feed_forward_gain), {states});
    }
    return read_out(wanted.pick(states, embedded_), wanted.tokens);
  }

 private:
  Rows normed(Rows in, const float* gain) { return normed_.normed(in, gain, model_.norm_epsilon); }

  Rows normed_by_tap(Rows features) {
    const int taps = count_of(eagle_.tap_gains);
    const Rows out = pairs_.rows(features.count, features.width);
    const Rows one = embedded_.rows(features.count, features.width / taps);
    std::vector<int> picked(features.count);
    for (int tap = 0; tap < taps; ++tap) {
      for (int row = 0; row < features.count; ++row) picked[row] = row * taps + tap;
      backend_.combine(Combine::kCopy, in_pieces(features, one.width), picked, one, 0);
      backend_.rms_norm(one, eagle_.tap_gains[tap], model_.norm_epsilon, one);
      backend_.combine(Combine::kCopy, one, {}, out, tap * one.width);
    }
    return out;
  }

  Logits read_out(Rows states, int tokens) {
    const int all = model_.head.matrix->shape().rows;
    const Rows logits = logits_.rows(states.count, tokens > 0 ? std::min(tokens, all) : all);
    auto* top = top_.items<TopChoices>(states.count);
    const Rows hidden = normed(states, model_.final_gain);
    project(backend_, model_.head, hidden, logits, false);
    backend_.top_choices(logits, logits.width, top);
    return {logits, std::span(top, states.count), logits.width,
            eagle_.normed_output ? hidden : states};
  }

  const EagleModel& eagle_;
  const Model& model_;
  Backend& backend_;
  Sublayers sublayers_;
  Scratch states_{backend_}, embedded_{backend_}, normed_{backend_}, pairs_{backend_};
  Scratch turns_{backend_}, logits_{backend_}, top_{backend_};
};

// Some configs give no layers, and some do not say whether they count the embedding.
std::vector<int> eagle_taps(NamedIntegers& settings, const Model& target) {
  const int layers = count_of(target.layers);
  std::vector<int> taps = take_taps(settings, 0);
  if (taps.empty()) taps = {1, layers / 2 - 1, layers - 4};
  if (settings.take("taps_may_count_embedding", 0, 1) != 0 && std::ranges::max(taps) == layers) {
    for (int& tap : taps) --tap;
  }
  return taps;
}

}  // namespace

std::shared_ptr<EagleModel> load_eagle_model(const NativeFile& file,
                                             std::shared_ptr<const Model> target, Backend& backend,
                                             const std::function<void()>& poll) {
  auto eagle = std::make_shared<EagleModel>();
  Model& model = eagle->model;
  TensorSource source(file, backend, model, poll);
  load_constants(source, model);
  const int hidden = model.spec.hidden;

  NamedIntegers settings(file.read(kDrafterEntry));
  const int tap_width = settings.take("target_hidden", 1, 1 << 20, hidden);
  check_target_sizes(*target, tap_width, model.spec.vocabulary);
  eagle->target_layers = eagle_taps(settings, *target);
  check_taps(*target, eagle->target_layers);
  eagle->normed_residual = settings.take("normed_residual", 0, 1) != 0;
  eagle->normed_output = settings.take("normed_output", 0, 1) != 0;
  settings.check_none_left();

  const int taps = count_of(eagle->target_layers);
  eagle->features_gain = source.optional("features_norm", int64_t{taps} * tap_width);
  for (int tap = 0; tap < taps && source.has("tap_norm.0"); ++tap) {
    eagle->tap_gains.push_back(source.vector("tap_norm." + std::to_string(tap), tap_width));
  }
  eagle->context = source.linear("context", hidden, taps * tap_width);
  eagle->state_gain = source.vector("state_norm", hidden);
  for (int index = 0; index < count_of(model.spec.layers); ++index) {
    const std::string prefix = "layers." + std::to_string(index) + ".";
    const Layer& layer =
        load_layer(source, model, prefix, index == 0 ? LayerKind::kDoubleInput : LayerKind::kUsual);
    require(std::holds_alternative<Attention>(layer.mixer) &&
                std::holds_alternative<FeedForward>(layer.feed_forward),
            "an EAGLE-3 drafter's layers must be attention and a dense feed-forward");
  }
  model.final_gain = source.vector("final_norm", hidden);
  eagle->target_ids = load_tables(source, model, *target);
  source.check_all_used();
  kv_bytes(backend, model.kv_groups, 1);  // throws if the backend has no kernel for the sizes
  eagle->target = std::move(target);
  return eagle;
}

std::shared_ptr<Drafter> make_eagle_drafter(const std::shared_ptr<const EagleModel>& model,
                                            const std::shared_ptr<Backend>& backend,
                                            bool frequent_only) {
  return make_feature_drafter(model, std::make_unique<EagleNetwork>(*model, *backend), backend,
                              frequent_only);
}

}  // namespace kapitsa
