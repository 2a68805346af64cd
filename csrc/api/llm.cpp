#include "kapitsa/llm.h"

#include <bit>
#include <map>
#include <utility>

#include "api/setup.h"
#include "backend/metal/metal_backend.h"
#include "base/check.h"
#include "engine/engine.h"
#include "model/builder.h"

namespace kapitsa {
namespace {

Request make_request(std::span<const Token> prompt, const ReplyOptions& options) {
  Request request;
  request.prompt.assign(prompt.begin(), prompt.end());
  request.sampling = {.temperature = options.temperature,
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

FinishReason reason_of(Finish finish) {
  if (finish == Finish::kNotYet) return FinishReason::kNone;
  return finish == Finish::kStop ? FinishReason::kStop : FinishReason::kLength;
}

}  // namespace

struct Llm::State {
  State(const NativeFile& file, const LoadOptions& options)
      : backend(api::open_backend(options)),
        model(load_model(file, *backend)),
        end_tokens(api::read_end_tokens(file)),
        engine(model, backend, api::load_drafters(options, file, model, backend),
               options.max_context != 0 ? options.max_context : model->spec.context) {
    engine.set_cache_capacity(options.cache_bytes);
  }

  Chunk take(ReplyId reply) {
    Output output = engine.take(reply);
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
            .accepted = output.progress.accepted};
  }

  std::shared_ptr<Backend> backend;
  std::shared_ptr<const Model> model;
  std::vector<Token> end_tokens;
  Engine engine;
  std::map<ReplyId, std::string> replies;  // each with the start of a character that it holds back
};

Llm::Llm(const std::string& path, const LoadOptions& options) {
  const NativeFile file(path);
  try {
    state_ = std::make_unique<State>(file, options);
  } catch (const metal::Unfit&) {
    if (options.device != "auto") throw;
    LoadOptions on_cpu = options;
    on_cpu.device = "cpu";
    state_ = std::make_unique<State>(file, on_cpu);
  }
}

Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;
Llm::~Llm() = default;

ReplyId Llm::add(std::span<const Token> prompt, const ReplyOptions& options) {
  require(options.stop.empty() || state_->model->vocabulary.size() > 0,
          "the model came without a tokenizer, which stop strings need");
  Request request = make_request(prompt, options);
  if (!options.ignore_eos) request.end_tokens = state_->end_tokens;
  const ReplyId reply = state_->engine.add(std::move(request));
  state_->replies.emplace(reply, "");
  return reply;
}

std::vector<Chunk> Llm::step() {
  std::vector<Chunk> chunks;
  try {
    state_->engine.step();
  } catch (const std::exception& error) {
    for (const ReplyId reply : state_->engine.failed()) {
      Chunk& chunk = chunks.emplace_back(state_->take(reply));
      chunk.finish = FinishReason::kFailed;
      chunk.error = error.what();
    }
    if (chunks.empty()) throw;
  }
  for (const ReplyId reply : state_->engine.ready()) chunks.push_back(state_->take(reply));
  for (const Chunk& chunk : chunks) {
    if (chunk.finish != FinishReason::kNone) cancel(chunk.reply);
  }
  return chunks;
}

void Llm::cancel(ReplyId reply) {
  state_->engine.cancel(reply);
  state_->replies.erase(reply);
}

bool Llm::busy() const { return !state_->replies.empty(); }

std::string_view Llm::token_bytes(Token token) const {
  check_tokens({&token, 1}, state_->model->spec.vocabulary);
  return state_->model->vocabulary[token];
}

std::string Llm::device() const { return state_->backend->name(); }

}  // namespace kapitsa
