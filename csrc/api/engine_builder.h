#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "engine/engine.h"
#include "model/native_file.h"

namespace kapitsa::api {

// The tokens in an entry of the file, or none if it lacks that.
std::vector<Token> read_tokens(const NativeFile& file, std::string_view entry);

// Loads a target and its drafters, and sizes engines for the memory that they leave. The engines
// share the weights and the backend, so they must run one at a time.
class EngineBuilder {
 public:
  using Poll = std::function<void()>;  // called between tensors; may throw to abandon the load

  // `memory` is what the process may use, in bytes.
  EngineBuilder(const NativeFile& file, std::shared_ptr<Backend> backend, int64_t memory,
                const Poll& poll = {});

  std::shared_ptr<const Model> model() const { return model_; }
  const std::shared_ptr<Backend>& backend() const { return backend_; }

  // The weights that the target reads for one token, which decide how long that takes.
  int64_t bytes_per_token() const;

  // Sets how keys and values are kept, by the target and by the drafters that are added later:
  // "f16", "q8", or "auto". That is "q8" if the weights are quantised and kv_loss() is small.
  void choose_kv(std::string_view name, const Poll& poll = {});
  std::string_view kv() const { return kv_ == KvType::kQ8 ? "q8" : "f16"; }
  double kv_loss(const Poll& poll = {}) const;  // see api/kv_loss.h

  // Unless they are `exact`, drafters score only the frequent tokens. An add that throws changes
  // nothing.
  void add_context_drafter();
  void add_mtp_head(const NativeFile& target_file, bool exact, const Poll& poll = {});
  // A trained drafter or a model. Returns whether it has a vocabulary of its own.
  bool add_drafter(const NativeFile& file, bool exact, const Poll& poll = {});
  void add_stateless_drafter(std::shared_ptr<Drafter> drafter);  // which all engines share

  // By default the context is the model's, or as many tokens as fit the engine's memory limit.
  std::unique_ptr<Engine> build(std::optional<int> context, size_t cache_bytes,
                                Clock clock = steady_ms) const;

 private:
  bool load_drafter(const NativeFile& file, bool exact, const Poll& poll);
  void add_trained_drafter(const NativeFile& file, bool exact, const Poll& poll);

  std::shared_ptr<Backend> backend_;
  int64_t memory_;
  int64_t weight_bytes_ = 0;  // the target's and the drafters'
  std::shared_ptr<Model> model_;
  std::vector<Token> start_tokens_;
  KvType kv_ = KvType::kF16;
  std::vector<std::function<std::shared_ptr<Drafter>()>> drafters_;
};

}  // namespace kapitsa::api
