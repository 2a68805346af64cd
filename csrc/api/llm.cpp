#include "kapitsa/llm.h"

#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "api/device.h"
#include "api/engine_builder.h"
#include "backend/metal/metal_backend.h"
#include "base/check.h"
#include "base/limits.h"
#include "draft/mtp_drafter.h"
#include "draft/text/text_encoder.h"

namespace kapitsa {
namespace {

Request make_request(std::span<const Token> prompt, const ReplyOptions& options) {
  Request request;
  request.prompt.assign(prompt.begin(), prompt.end());
  const bool filters = options.top_k != 0 || options.top_p != 1 || options.min_p != 0;
  request.sampling = {.temperature = options.temperature.value_or(filters ? 1 : 0),
                      .top_k = options.top_k,
                      .top_p = options.top_p,
                      .min_p = options.min_p,
                      .seed = options.seed,
                      .repetition_penalty = options.repetition_penalty,
                      .presence_penalty = options.presence_penalty,
                      .frequency_penalty = options.frequency_penalty};
  if (options.max_tokens != 0) request.max_tokens = options.max_tokens;
  if (options.rows != 0) request.rows = options.rows;
  request.stop = options.stop;
  request.speculate = options.speculate;
  request.cache_salt = options.cache_salt;
  request.cache_prompt = options.cache_prompt;
  return request;
}

// How many bytes at the end of the text begin a UTF-8 character without completing it.
size_t unfinished_bytes(std::string_view text) {
  for (size_t count = 1; count < 4 && count <= text.size(); ++count) {
    const int length = std::countl_one(static_cast<uint8_t>(text[text.size() - count]));
    if (length != 1) return std::cmp_greater(length, count) ? count : 0;
  }
  return 0;
}

void add_drafters(api::EngineBuilder& builder, const NativeFile& file, const LoadOptions& options) {
  if (options.context_drafter) builder.add_context_drafter();
  for (const std::string& path : options.drafters) {
    try {
      builder.add_drafter(NativeFile(path), /*exact=*/false);
    } catch (const metal::Unfit& error) {
      throw metal::Unfit(path + " cannot draft: " + error.what());
    } catch (const Error& error) {
      fail(path, " cannot draft: ", error.what());
    }
  }
  if (options.mtp_head && options.drafters.empty() && has_mtp_head(file)) {
    builder.add_mtp_head(file, /*exact=*/false);
  }
}

std::string read_optional(const NativeFile& file, std::string_view name) {
  return file.has(name) ? file.read(name) : "";
}

// "auto" takes a while, so the process remembers its outcome. Another would find the same.
void choose_kv(api::EngineBuilder& builder, const NativeFile& file, const std::string& name) {
  if (name != "auto") return builder.choose_kv(name);
  const uint64_t weights = api::contents_digest(file);
  static std::mutex mutex;
  static std::map<std::pair<uint64_t, std::string>, std::string> chosen;
  const std::scoped_lock lock(mutex);
  std::string& known = chosen.try_emplace({weights, builder.backend()->name()}, name).first->second;
  builder.choose_kv(known);
  known = builder.kv();
}

FinishReason reason_of(Finish finish) {
  if (finish == Finish::kNotYet) return FinishReason::kNone;
  return finish == Finish::kStop ? FinishReason::kStop : FinishReason::kLength;
}

}  // namespace

struct Llm::State {
  State(const NativeFile& file, const api::Device& device, const LoadOptions& options)
      : backend(device.backend()),
        device_reason(device.reason()),
        end_tokens(api::read_tokens(file, "end_tokens")),
        tokenizer(read_optional(file, "tokenizer")),
        settings(read_optional(file, "settings")) {
    api::EngineBuilder builder(file, backend, usable_memory());
    choose_kv(builder, file, options.kv);
    kv = builder.kv();
    add_drafters(builder, file, options);
    model = builder.model();
    const int context = options.max_context;
    engine =
        builder.build(context != 0 ? std::optional(context) : std::nullopt, options.cache_bytes);
  }

  Chunk take(ReplyId reply) {
    Output output = engine->take(reply);
    std::string& held = replies.at(reply);
    std::string text = held + output.text;
    const size_t unfinished = output.finish == Finish::kNotYet ? unfinished_bytes(text) : 0;
    held = text.substr(text.size() - unfinished);
    text.resize(text.size() - unfinished);
    return {.reply = reply,
            .tokens = std::move(output.tokens),
            .text = std::move(text),
            .finish = reason_of(output.finish),
            .drafted = output.progress.drafted,
            .accepted = output.progress.accepted,
            .accepted_prediction_tokens = output.progress.prediction_accepted,
            .rejected_prediction_tokens = output.progress.prediction_rejected};
  }

  std::vector<Token> encode_prediction(std::string_view text) {
    require(model->vocabulary.size() > 0,
            "the model came without a tokenizer, which a prediction needs");
    if (!encoder) encoder.emplace(model->vocabulary, model->choosable_tokens());
    std::vector<Token> tokens;
    while (!text.empty()) {
      const size_t length = encoder->word(text);
      encoder->encode(text.substr(0, length), tokens);
      text.remove_prefix(length);
      require(count_of(tokens) <= engine->context(),
              "the prediction is too long: more tokens than the context of ", engine->context());
    }
    return tokens;
  }

  std::shared_ptr<Backend> backend;
  std::string device_reason;
  std::shared_ptr<const Model> model;
  std::vector<Token> end_tokens;
  std::string tokenizer;
  std::string settings;
  std::string kv;
  std::unique_ptr<Engine> engine;
  std::optional<TextEncoder> encoder;
  std::map<ReplyId, std::string> replies;  // each with the start of a character that it holds back
};

Llm::Llm(const std::string& path, const LoadOptions& options) {
  const NativeFile file(path);
  api::Device device(options.device, options.threads, options.device_notes);
  try {
    device.take_cpu_if_faster(file, usable_memory());
    state_ = std::make_unique<State>(file, device, options);
  } catch (const metal::Unfit& error) {
    if (!device.fall_back(error.what())) throw;
    state_ = std::make_unique<State>(file, device, options);
  }
}

Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;
Llm::~Llm() = default;

ReplyId Llm::add(std::span<const Token> prompt, const ReplyOptions& options) {
  require(options.stop.empty() || state_->model->vocabulary.size() > 0,
          "the model came without a tokenizer, which stop strings need");
  Request request = make_request(prompt, options);
  if (!options.prediction.empty())
    request.prediction = state_->encode_prediction(options.prediction);
  if (!options.ignore_eos) request.end_tokens = state_->end_tokens;
  const ReplyId reply = state_->engine->add(std::move(request));
  state_->replies.emplace(reply, "");
  return reply;
}

std::vector<Chunk> Llm::step() {
  std::vector<Chunk> chunks;
  try {
    state_->engine->step();
  } catch (const std::exception& error) {
    for (const ReplyId reply : state_->engine->failed()) {
      Chunk& chunk = chunks.emplace_back(state_->take(reply));
      chunk.finish = FinishReason::kFailed;
      chunk.error = error.what();
    }
    if (chunks.empty()) throw;
  }
  for (const ReplyId reply : state_->engine->ready()) chunks.push_back(state_->take(reply));
  for (const Chunk& chunk : chunks) {
    if (chunk.finish != FinishReason::kNone) cancel(chunk.reply);
  }
  return chunks;
}

void Llm::cancel(ReplyId reply) {
  state_->engine->cancel(reply);
  state_->replies.erase(reply);
}

bool Llm::busy() const { return !state_->replies.empty(); }

std::string_view Llm::token_bytes(Token token) const {
  check_tokens({&token, 1}, state_->model->spec.vocabulary);
  return state_->model->vocabulary[token];
}

std::string_view Llm::tokenizer_zlib() const { return state_->tokenizer; }

std::string_view Llm::settings_json() const { return state_->settings; }

std::string_view Llm::kv() const { return state_->kv; }

std::string Llm::device() const { return state_->backend->name(); }

std::string_view Llm::device_reason() const { return state_->device_reason; }

}  // namespace kapitsa
