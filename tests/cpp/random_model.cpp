#include "random_model.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "backend/backend.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

// No size is a whole number of vectors, groups or panels.
constexpr int kHeadSize = 6;
constexpr int kFeedForward = 27;
constexpr int kExperts = 5;

int layers_of(const RandomModelFile::Recipe& recipe) { return recipe.hybrid ? 3 : 2; }

DeltaShape delta_of(const RandomModelFile::Recipe& recipe) {
  return {2, 4, recipe.delta_key_size, 7, 4, false};
}

std::string temporary_file() {
  const char* folder = std::getenv("TMPDIR");
  std::string path = std::string(folder != nullptr ? folder : "/tmp") + "/kapitsa-XXXXXX";
  const int descriptor = ::mkstemp(path.data());
  require(descriptor >= 0, "cannot create ", path);
  ::close(descriptor);
  return path;
}

std::string spec_of(const RandomModelFile::Recipe& recipe) {
  std::string text = "heads=4\nkv_heads=2\nrotary_size=4\ncontext=512\n";
  const auto set = [&](const std::string& name, int value) {
    text += name + "=" + std::to_string(value) + "\n";
  };
  set("layers", layers_of(recipe));
  set("hidden", recipe.hidden);
  set("head_size", kHeadSize);
  set("feed_forward", kFeedForward);
  set("vocabulary", RandomModelFile::kVocabulary);
  if (!recipe.hybrid) return text;
  const DeltaShape delta = delta_of(recipe);
  set("delta_key_heads", delta.key_heads);
  set("delta_value_heads", delta.value_heads);
  set("delta_key_size", delta.key_size);
  set("delta_value_size", delta.value_size);
  set("delta_taps", delta.taps);
  set("experts", kExperts);
  set("experts_used", 3);
  set("expert_size", kFeedForward);
  set("shared_expert_size", kFeedForward);
  return text;
}

}  // namespace

RandomModelFile::RandomModelFile(Recipe recipe)
    : recipe_(std::move(recipe)), path_(temporary_file()), writer_(path_) {
  writer_.add_bytes("spec", spec_of(recipe_));
  add_vector("norm_epsilon", {1e-5F});
  add_vector("rope_frequencies", {1.0F, 0.03F});
  add_vector("final_norm", random_.floats(recipe_.hidden));
  add_matrix("embedding", kVocabulary, recipe_.hidden);
  for (int index = 0; index < layers_of(recipe_); ++index) add_layer(index);
  writer_.finish();
}

RandomModelFile::~RandomModelFile() { ::unlink(path_.c_str()); }

std::string RandomModelFile::name() const {
  return (recipe_.hybrid ? "hybrid " : "dense ") +
         (recipe_.types.size() > 1 ? "mixed" : dtype_name(recipe_.types[0]));
}

void RandomModelFile::add_layer(int index) {
  const std::string layer = "layers." + std::to_string(index) + ".";
  add_vector(layer + "mixer_norm", random_.floats(recipe_.hidden));
  add_vector(layer + "feed_forward_norm", random_.floats(recipe_.hidden));
  if (recipe_.hybrid && index != 1) {
    add_delta(layer + "delta.");
  } else {
    add_attention(layer + "attention.");
  }
  if (recipe_.hybrid && index == 0) {
    add_matrix(layer + "router", kExperts, recipe_.hidden);
    add_matrix(layer + "shared_gate", 1, recipe_.hidden);
    add_feed_forward(layer + "shared.", 1);
    add_feed_forward(layer + "experts.", kExperts);
  } else {
    add_feed_forward(layer + "feed_forward.", 1);
  }
}

void RandomModelFile::add_attention(const std::string& prefix) {
  add_vector(prefix + "query_norm", random_.floats(kHeadSize, 2));
  add_vector(prefix + "key_norm", random_.floats(kHeadSize, 2));
  add_vector(prefix + "value.bias", random_.floats(2 * kHeadSize));
  add_matrix(prefix + "query", 4 * kHeadSize, recipe_.hidden);
  add_matrix(prefix + "key", 2 * kHeadSize, recipe_.hidden);
  add_matrix(prefix + "value", 2 * kHeadSize, recipe_.hidden);
  if (recipe_.hybrid) add_matrix(prefix + "gate", 4 * kHeadSize, recipe_.hidden);
  add_matrix(prefix + "out", recipe_.hidden, 4 * kHeadSize);
}

void RandomModelFile::add_delta(const std::string& prefix) {
  const DeltaShape delta = delta_of(recipe_);
  const int values = delta.value_heads * delta.value_size;
  add_vector(prefix + "convolution", random_.floats(delta.taps * channels_of(delta)));
  add_vector(prefix + "log_decay", {-0.01F, -0.1F, -0.3F, -1.0F});
  add_vector(prefix + "time_bias", random_.floats(delta.value_heads));
  add_vector(prefix + "norm", random_.floats(delta.value_size, 2));
  add_matrix(prefix + "mixed", channels_of(delta), recipe_.hidden);
  add_matrix(prefix + "gate", values, recipe_.hidden);
  add_matrix(prefix + "time", delta.value_heads, recipe_.hidden);
  add_matrix(prefix + "strength", delta.value_heads, recipe_.hidden);
  add_matrix(prefix + "out", recipe_.hidden, values);
}

void RandomModelFile::add_feed_forward(const std::string& prefix, int parts) {
  add_matrix(prefix + "gate", parts * kFeedForward, recipe_.hidden);
  add_matrix(prefix + "up", parts * kFeedForward, recipe_.hidden);
  add_matrix(prefix + "down", parts * recipe_.hidden, kFeedForward);
}

void RandomModelFile::add_vector(const std::string& name, std::vector<float> values) {
  writer_.write_rows(writer_.add_tensor(name, {DType::kF32, 1, count_of(values)}), 0, DType::kF32,
                     std::as_bytes(std::span(values)));
}

void RandomModelFile::add_matrix(const std::string& name, int rows, int cols) {
  DType type = recipe_.types[matrices_ % recipe_.types.size()];
  if (type > DType::kQ4 && cols % format_of(type).span != 0) {
    type = DType::kQ4;
  } else {
    ++matrices_;
  }
  const int tensor = writer_.add_tensor(name, {type, rows, cols});
  const float limit = 2.4F / std::sqrt(static_cast<float>(cols));
  if (type > DType::kQ4) {
    std::vector<uint8_t> codes(rows * cols);
    for (uint8_t& code : codes) code = random_.below(1 << dtype_bits(type));
    writer_.write_codes(tensor, 0, codes, random_records(random_, {type, rows, cols}, limit));
    return;
  }
  const DType source = is_quantized(type) ? DType::kF32 : type;  // the writer rounds q8 and q4
  writer_.write_rows(tensor, 0, source, random_floats(random_, source, rows * cols, limit));
}

}  // namespace kapitsa::testing
