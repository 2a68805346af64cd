// Mixers that remember a sequence as a state of fixed size. Each kind is one file, which loads its
// weights and issues its operations. To everything else its state is only bytes.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>

#include "backend/backend.h"

namespace kapitsa {

struct LayerSpec;
struct Model;
class Scratch;
class Streams;
class TensorSource;

// Where a sublayer's output goes. With no rows, a mixer only updates its cache.
struct Sink {
  Rows rows = {};
  bool accumulate = true;
};

// What a mixer may use until it returns.
struct Workspace {
  Backend& backend;
  std::array<Scratch, 4>& projected;
  Scratch& mixed;
  Streams& streams;
  std::span<const Token> tokens;  // of the pass's rows
};

class RecurrentMixer {
 public:
  virtual ~RecurrentMixer() = default;

  // What it keeps for a sequence. Throws if the backend cannot run its sizes.
  virtual RecurrentBytes bytes(const Backend& backend) const = 0;

  // For each segment, it first replays the pending path from the stash. A chain then changes the
  // state. A tree does not: each row continues from its parent, and is stashed.
  virtual void run(const RecurrentLayer& layer, Rows in, Sink sink, Workspace workspace) const = 0;

  // Called before a pass's first layer, if the mixer comes before a layer's own, with the tokens
  // finished.
  virtual void look_ahead(const RecurrentLayer& /*layer*/, std::span<const Token> /*tokens*/,
                          Backend& /*backend*/) const {}

  // The replay alone, for segments without rows.
  virtual void replay(const RecurrentLayer& layer, Backend& backend) const = 0;
};

// Each gives null if the layer under this prefix is of another kind.
using MixerLoader = std::unique_ptr<RecurrentMixer>(TensorSource& source, const std::string& prefix,
                                                    const Model& model, const LayerSpec& sizes);
MixerLoader load_delta_net, load_short_convolution;
MixerLoader load_ngram_layer;  // which comes before a layer's mixer, and not in its place
inline constexpr std::array kMixerLoaders = {load_delta_net, load_short_convolution};

}  // namespace kapitsa
