#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "model/tensor_source.h"

namespace kapitsa {

inline constexpr std::string_view kDrafterEntry = "drafter";  // marks a trained drafter's file
inline constexpr std::string_view kMtpPrefix = "mtp.";

// Builds a model on a backend. Throws if a tensor is missing, misshapen, damaged or left over.
// `poll` is called between tensors, and may throw to abandon the load.
std::shared_ptr<Model> load_model(const NativeFile& file, Backend& backend,
                                  const std::function<void()>& poll = {},
                                  const MatrixLoader& loader = {});

// What a drafter's attention layer may have in place of the usual.
enum class LayerKind : uint8_t {
  kUsual,
  kDoubleInput,  // its projections read two rows of the hidden size, side by side
  kQueriesOnly,  // the caller gives it another model's cache
};

// The pieces that trained drafters share with it. load_layer appends the model's next layer.
void load_constants(TensorSource& source, Model& model);
Layer& load_layer(TensorSource& source, Model& model, const std::string& prefix,
                  LayerKind kind = LayerKind::kUsual);

}  // namespace kapitsa
