#pragma once

#include <functional>
#include <memory>

#include "draft/drafter.h"
#include "model/model.h"
#include "model/native_file.h"

namespace kapitsa {

// A multi-token prediction head, which lies in the target's own file. It is one more layer,
// which reads the target's final state at one position with the token at the next, and predicts the
// token after that. Deeper guesses feed its own output back in.
struct MtpHead {
  std::shared_ptr<const Model> target;
  Model model;  // with the target's embedding and head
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
