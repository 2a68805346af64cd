#pragma once

#include <functional>
#include <memory>
#include <span>

#include "model/model.h"

namespace kapitsa::api {

// What 8-bit keys and values cost this model: the mean KL divergence from its predictions with
// halves, in nats, over the last three quarters of a fixed text. It depends on the weights and the
// kernels alone, and is not a number if any logit is not finite. `start` goes before the text, and
// `poll` is called between passes.
//
// Against quantised weights activations are rounded, and any change at all makes them round in
// other ways, no worse than before. That alone gives a KL of up to 0.004. So the KL that a
// negligible change gives with halves is taken off.
double measure_kv_loss(const Model& model, const std::shared_ptr<Backend>& backend,
                       std::span<const Token> start, const std::function<void()>& poll);

}  // namespace kapitsa::api
