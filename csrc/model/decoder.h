#pragma once

#include <memory>
#include <span>

#include "model/model.h"

namespace kapitsa {

// The result of a pass, valid until the decoder's next one.
struct Logits {
  Rows rows = {};
  std::span<const TopChoices> top;

  std::span<const float> operator[](int row) const {
    return {rows.data + static_cast<ptrdiff_t>(row) * rows.width, static_cast<size_t>(rows.width)};
  }
};

// The one forward path. A batch is a list of segments; plain decoding is a tree of one row, and a
// piece of a prompt is a chain. It owns the activations, which grow to the largest pass and stay.
class Decoder {
 public:
  Decoder(std::shared_ptr<const Model> model, std::shared_ptr<Backend> backend);

  // `tokens` has one for each row of the segments, all within the vocabulary. Stores every row's
  // keys and values, and gives logits for the last `wanted` rows only.
  Logits forward(std::span<const Segment> segments, std::span<const Token> tokens, int wanted);

  Logits forward(const Segment& segment, std::span<const Token> tokens, int wanted) {
    return forward({&segment, 1}, tokens, wanted);
  }

  // A tree's new rows.
  Logits forward(const Segment& segment, int wanted) {
    return forward(segment, std::span(segment.tree->token).subspan(segment.first, segment.count),
                   wanted);
  }

  const Model& model() const { return *model_; }

 private:
  class Scratch {
   public:
    Rows rows(Backend& backend, int count, int width);

   private:
    Buffer buffer_;
    size_t floats_ = 0;
  };

  Rows write_turns(std::span<const Segment> segments, int rows);
  void mix(const Layer& layer, const KvLayer& cache, Rows turns, Rows state, bool output_needed);
  void feed_forward(const Layer& layer, Rows state);
  Logits read_out(Rows state);
  Rows normed(Rows state, const float* gain);

  std::shared_ptr<const Model> model_;
  std::shared_ptr<Backend> backend_;
  Scratch state_, normed_, turns_, queries_, keys_, values_, mixed_, gate_, up_, logits_, top_;
};

}  // namespace kapitsa
