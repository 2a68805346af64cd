#pragma once

#include <memory>

#include "draft/block/block_model.h"

namespace kapitsa {

// Runs the backbone once in a round, with one wait for the device, and then reads any number of
// nodes out of it. With `frequent_only` it scores the tokens that frequent_tokens() gives.
std::shared_ptr<Drafter> make_block_drafter(std::shared_ptr<const BlockModel> model,
                                            std::shared_ptr<Backend> backend, bool frequent_only);

}  // namespace kapitsa
