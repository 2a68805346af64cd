#pragma once

#include <functional>
#include <memory>

#include "draft/feature_drafter.h"
#include "model/native_file.h"

namespace kapitsa {

// EAGLE-3. Its state starts as a projection of a few target layers. Its first layer attends from
// the token's embedding and that state side by side, and adds to the state alone.
struct EagleModel : FeatureModel {
  const float* features_gain = nullptr;  // of one norm over all target layers, if it has that
  std::vector<const float*> tap_gains;   // or of a norm for each
  Linear context;
  const float* state_gain = nullptr;  // the first layer's own norm is the embedding's
  bool normed_residual = false;       // that layer adds to the normed state
  bool normed_output = false;         // children get their state after the final norm
};

// Throws, naming both values, if the drafter does not fit the target.
std::shared_ptr<EagleModel> load_eagle_model(const NativeFile& file,
                                             std::shared_ptr<const Model> target, Backend& backend,
                                             const std::function<void()>& poll = {});

std::shared_ptr<Drafter> make_eagle_drafter(const std::shared_ptr<const EagleModel>& model,
                                            const std::shared_ptr<Backend>& backend,
                                            bool frequent_only);

}  // namespace kapitsa
