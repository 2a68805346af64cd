// Valid files for the fuzzer to start from, and the loading that it shares with its mutator.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "draft/mtp_drafter.h"
#include "image.h"

namespace kapitsa::fuzz {

struct Loaded {
  std::shared_ptr<const Model> target;  // for a trained drafter, the first seed
  std::shared_ptr<const MtpHead> head;
  std::function<std::shared_ptr<Drafter>(std::shared_ptr<Backend>)> trained;  // from its own file
};

Loaded load(std::string_view file, Backend& backend);

// Adds, reshapes and removes tensors as the loader's messages ask, so that a file with changed
// settings loads. Returns whether it does in the end.
bool heal(Image& image, Random& random);

// A dense model, a hybrid with experts and an MTP head, and a trained drafter of each kind.
const std::vector<Image>& seeds();

}  // namespace kapitsa::fuzz
