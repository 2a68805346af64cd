#pragma once

#include <functional>
#include <memory>

#include "draft/feature_drafter.h"
#include "model/native_file.h"

namespace kapitsa {

// A multi-token prediction head, in the target's file or one of its own. It is one more layer,
// which starts from the target's final state, and uses the target's embedding and head. With
// several residual streams, a state is all of them, before the gates that the head reads through.
struct MtpHead : FeatureModel {
  const float* embedding_gain = nullptr;
  const float* hidden_gain = nullptr;
  Linear join;
};

bool has_mtp_head(const NativeFile& file);

std::shared_ptr<MtpHead> load_mtp_head(const NativeFile& file, std::shared_ptr<const Model> target,
                                       Backend& backend, const std::function<void()>& poll = {});

// With `frequent_only` it scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_mtp_drafter(const std::shared_ptr<const MtpHead>& head,
                                          const std::shared_ptr<Backend>& backend,
                                          bool frequent_only);

}  // namespace kapitsa
