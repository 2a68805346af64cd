#include "api/engine_builder.h"

#include <algorithm>
#include <utility>

#include "api/kv_loss.h"
#include "base/limits.h"
#include "draft/assistant_drafter.h"
#include "draft/block/block_drafter.h"
#include "draft/context_drafter.h"
#include "draft/eagle_drafter.h"
#include "draft/model_drafter.h"
#include "draft/mtp_drafter.h"
#include "draft/text/text_drafter.h"
#include "draft/trained.h"
#include "model/builder.h"

namespace kapitsa::api {
namespace {

constexpr double kMostKvLoss = 0.003;

bool has_quantized_attention(const Model& model) {
  return std::ranges::any_of(model.layers, [](const Layer& layer) {
    const auto* attention = std::get_if<Attention>(&layer.mixer);
    return attention != nullptr && is_quantized(attention->query.matrix->shape().type);
  });
}

Model& layers_of(BlockModel& drafter) { return drafter.backbone; }
Model& layers_of(auto& drafter) { return drafter.model; }

}  // namespace

std::vector<Token> read_tokens(const NativeFile& file, std::string_view entry) {
  const std::string stored = file.has(entry) ? file.read(entry) : "";
  std::vector<Token> tokens;
  for (ByteReader in(stored); !in.done();) tokens.push_back(in.get<Token>());
  return tokens;
}

EngineBuilder::EngineBuilder(const NativeFile& file, std::shared_ptr<Backend> backend,
                             int64_t memory, const Poll& poll)
    : backend_(std::move(backend)), memory_(memory) {
  check_fits(file.path(), file.weight_bytes(), memory_);
  model_ = load_model(file, *backend_, poll);
  weight_bytes_ = model_->weight_bytes;
  start_tokens_ = read_tokens(file, "start_tokens");
}

int64_t EngineBuilder::bytes_per_token() const {
  const auto size = [](const Linear& linear) { return linear.matrix->shape().bytes(); };
  int64_t bytes = model_->weight_bytes;
  if (model_->embedding != model_->head.matrix) bytes -= model_->embedding->shape().bytes();
  if (const auto& table = model_->per_layer.table) bytes -= table->shape().bytes();
  for (const Layer& layer : model_->layers) {
    const auto* both = std::get_if<DenseAndExperts>(&layer.feed_forward);
    if (const auto* mixture =
            both != nullptr ? &both->mixture : std::get_if<Mixture>(&layer.feed_forward)) {
      const FeedForward& all = mixture->experts;
      const int count = mixture->router.matrix->shape().rows;
      bytes -= (size(all.gate) + size(all.up) + size(all.down)) / count * (count - mixture->used);
    }
  }
  return bytes;
}

void EngineBuilder::choose_kv(std::string_view name, const Poll& poll) {
  require(name == "auto" || name == "f16" || name == "q8",
          "kv must be 'auto', 'f16' or 'q8', not '", name, "'");
  const bool rounds = name == "auto"
                          ? has_quantized_attention(*model_) && kv_loss(poll) < kMostKvLoss
                          : name == "q8";
  kv_ = rounds ? KvType::kQ8 : KvType::kF16;
  model_->set_kv_type(kv_);
}

double EngineBuilder::kv_loss(const Poll& poll) const {
  return measure_kv_loss(*model_, backend_, start_tokens_, poll);
}

void EngineBuilder::add_context_drafter() { drafters_.emplace_back(make_context_drafter); }

void EngineBuilder::add_mtp_head(const NativeFile& target_file, bool exact, const Poll& poll) {
  const auto head = load_mtp_head(target_file, model_, *backend_, poll);
  head->model.set_kv_type(kv_);
  drafters_.emplace_back(std::bind_front(make_mtp_drafter, head, backend_, !exact));
  weight_bytes_ += head->model.weight_bytes;
}

void EngineBuilder::add_trained_drafter(const NativeFile& file, bool exact, const Poll& poll) {
  const auto add = [&](auto load, auto make) {
    const auto drafter = load(file, model_, *backend_, poll);
    layers_of(*drafter).set_kv_type(kv_);
    drafters_.emplace_back(std::bind_front(make, drafter, backend_, !exact));
  };
  const std::string kind = file.has(kDrafterKindEntry) ? file.read(kDrafterKindEntry) : "block";
  if (kind == "block") return add(load_block_model, make_block_drafter);
  if (kind == "mtp") return add(load_mtp_head, make_mtp_drafter);
  if (kind == "eagle3") return add(load_eagle_model, make_eagle_drafter);
  if (kind == "assistant") return add(load_assistant, make_assistant_drafter);
  fail(file.path(), " holds a kind of drafter that this release does not know");
}

bool EngineBuilder::add_drafter(const NativeFile& file, bool exact, const Poll& poll) {
  try {
    check_fits(file.path() + ", with the model that it drafts for,",
               weight_bytes_ + file.weight_bytes(), memory_);
  } catch (const Error& error) {
    throw Misfit(error.what());
  }
  const bool own_vocabulary = load_drafter(file, exact, poll);
  weight_bytes_ += file.weight_bytes();
  return own_vocabulary;
}

bool EngineBuilder::load_drafter(const NativeFile& file, bool exact, const Poll& poll) {
  if (file.has(kDrafterEntry)) {
    add_trained_drafter(file, exact, poll);
    return false;
  }
  const auto draft = load_model(file, *backend_, poll);
  draft->set_kv_type(kv_);
  if (same_vocabulary(*model_, *draft)) {
    drafters_.emplace_back(
        std::bind_front(make_model_drafter, std::cref(*model_), draft, backend_, !exact));
    return false;
  }
  const auto vocabularies = std::make_shared<VocabularyPair>(*model_, *draft);
  drafters_.emplace_back(std::bind_front(make_text_drafter, vocabularies, draft, backend_, !exact));
  return true;
}

void EngineBuilder::add_stateless_drafter(std::shared_ptr<Drafter> drafter) {
  drafters_.emplace_back([drafter = std::move(drafter)] { return drafter; });
}

std::unique_ptr<Engine> EngineBuilder::build(std::optional<int> context, size_t cache_bytes,
                                             Clock clock) const {
  const auto device = static_cast<int64_t>(backend_->memory_share().value_or(memory_));
  const int64_t spare = std::min(memory_, device) - weight_bytes_;
  std::vector<std::shared_ptr<Drafter>> drafters(drafters_.size());
  std::ranges::transform(drafters_, drafters.begin(), [](const auto& make) { return make(); });

  const int64_t limit = spare * 3 / 4;  // the rest is for scratch and others
  int fitting = 0;                      // by bisection, since sliding layers stop growing
  for (int step = kLongestContext; step >= kBlockTokens; step /= 2) {
    if (running_bytes(*model_, *backend_, drafters, fitting + step) <= limit) fitting += step;
  }
  fitting = std::min(std::max(fitting, kBlockTokens), model_->spec.context);

  auto engine = std::make_unique<Engine>(model_, backend_, std::move(drafters),
                                         context.value_or(fitting), std::move(clock));
  engine->scheduler().set_memory_limit(limit);
  engine->scheduler().set_cache_capacity(cache_bytes);
  return engine;
}

}  // namespace kapitsa::api
