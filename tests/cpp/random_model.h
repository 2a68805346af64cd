#pragma once

#include <string>
#include <vector>

#include "harness.h"
#include "model/native_writer.h"

namespace kapitsa::testing {

// A temporary native file with biases, head norms, shared KV heads and partial RoPE.
class RandomModelFile {
 public:
  static constexpr int kVocabulary = 29;

  struct Recipe {
    // Matrices take these in turn. One whose rows are no whole spans of its type is q4.
    std::vector<DType> types;
    bool hybrid = false;  // adds delta layers, experts and an attention gate
    int hidden = 36;
    int delta_key_size = 5;
  };

  explicit RandomModelFile(Recipe recipe);
  RandomModelFile(const RandomModelFile&) = delete;
  RandomModelFile& operator=(const RandomModelFile&) = delete;
  ~RandomModelFile();

  const std::string& path() const { return path_; }
  std::string name() const;

 private:
  void add_layer(int index);
  void add_attention(const std::string& prefix);
  void add_delta(const std::string& prefix);
  void add_feed_forward(const std::string& prefix, int parts);
  void add_vector(const std::string& name, std::vector<float> values);
  void add_matrix(const std::string& name, int rows, int cols);

  Recipe recipe_;
  Random random_{7};
  size_t matrices_ = 0;
  std::string path_;
  NativeWriter writer_;
};

}  // namespace kapitsa::testing
