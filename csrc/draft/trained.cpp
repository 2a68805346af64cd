#include "draft/trained.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "draft/drafter.h"

namespace kapitsa {
namespace {

constexpr int kMostPadding = 1024;
constexpr int kMostTappedLayers = 1 << 10;

}  // namespace

void check_target_sizes(const Model& target, int hidden, int vocabulary) {
  require_fit(hidden == target.spec.hidden, "the drafter is for a hidden size of ", hidden,
              ", but the target's is ", target.spec.hidden);

  const auto [fewer, more] = std::minmax(vocabulary, target.spec.vocabulary);
  const bool padded = more - fewer <= std::min(kMostPadding, fewer / 2) &&
                      (target.vocabulary.size() == 0 || fewer >= target.choosable_tokens());
  require_fit(padded, "the drafter has another vocabulary: ", vocabulary,
              " tokens against the target's ", target.spec.vocabulary);
}

void check_target_depth(const Model& target, int layers) {
  require_fit(layers == 0 || layers == count_of(target.layers), "the drafter is for a target of ",
              layers, " layers, but this one has ", target.layers.size());
}

std::vector<int> take_taps(NamedIntegers& settings, int least) {
  std::vector<int> layers(settings.take("taps", least, kMostTappedLayers));
  for (int index = 0; index < count_of(layers); ++index) {
    layers[index] = settings.take("taps." + std::to_string(index), -1, 1 << 30);
  }
  return layers;
}

void check_taps(const Model& target, std::span<const int> layers) {
  for (const int layer : layers) {
    require_fit(layer >= -1 && layer < count_of(target.layers), "the drafter reads layer ", layer,
                ", but the target has ", target.layers.size(), " layers");
  }
}

std::vector<Token> load_tables(TensorSource& source, Model& model, const Model& target) {
  const Spec& spec = model.spec;
  std::vector<Token> ids;
  if (source.has("target_ids")) {
    const std::string bytes = source.file().read("target_ids");
    ids.resize(bytes.size() / sizeof(Token));
    require(!ids.empty() && source.has("head"), "a reduced vocabulary needs a head of its own");
    std::memcpy(ids.data(), bytes.data(), ids.size() * sizeof(Token));
    check_tokens(ids, spec.vocabulary);
  }
  require_fit(
      spec.hidden == target.spec.hidden || (source.has("head") && source.has("embedding")),
      "a drafter of another width than its target needs an embedding and a head of its own");
  const int scored = ids.empty() ? spec.vocabulary : count_of(ids);
  model.head = source.has("head") ? source.linear("head", scored, spec.hidden) : target.head;
  model.embedding = source.has("embedding")
                        ? source.matrix("embedding", spec.vocabulary, spec.hidden)
                        : target.embedding;
  return ids;
}

}  // namespace kapitsa
