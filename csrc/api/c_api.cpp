#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <deque>
#include <initializer_list>
#include <iterator>
#include <new>
#include <utility>

#include "base/check.h"
#include "kapitsa/kapitsa.h"
#include "kapitsa/llm.h"

struct kapitsa_llm {
  kapitsa::Llm llm;
  std::string device = llm.device();
  std::deque<kapitsa::Chunk> waiting = {};
  kapitsa::Chunk current = {};
  kapitsa_chunk view = {};  // of the current chunk
};

namespace kapitsa {
namespace {

static_assert(KAPITSA_FINISH_NONE == static_cast<int>(FinishReason::kNone) &&
              KAPITSA_FINISH_STOP == static_cast<int>(FinishReason::kStop) &&
              KAPITSA_FINISH_LENGTH == static_cast<int>(FinishReason::kLength) &&
              KAPITSA_FINISH_FAILED == static_cast<int>(FinishReason::kFailed));

// Of fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error = {};

kapitsa_status report(std::string_view message) noexcept {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return KAPITSA_ERROR;
}

template <typename Body>
kapitsa_status guarded(const Body& body) noexcept {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return report("out of memory");
  } catch (const std::exception& error) {
    return report(error.what());
  } catch (...) {
    return report("an unknown exception");
  }
}

template <typename T>
T* given(T* pointer, const char* name) {
  require(pointer != nullptr, name, " must not be NULL");
  return pointer;
}

// A host may have been built with an earlier header. The fields that were added since stay zero.
template <typename Options>
Options or_defaults(const Options* options, std::initializer_list<size_t> earlier_sizes = {}) {
  Options known = {};
  if (options == nullptr) return known;
  size_t size = 0;
  std::memcpy(&size, options, sizeof(size));
  require(size == sizeof(Options) || std::ranges::count(earlier_sizes, size) > 0,
          "options.size must be ", sizeof(Options), ", not ", size,
          ": set it to the struct's sizeof, from this library's header");
  std::memcpy(&known, options, size);
  return known;
}

std::vector<std::string> strings(const char* const* items, size_t count, const char* name) {
  std::vector<std::string> copies;
  copies.reserve(count);
  for (size_t at = 0; at < count; ++at) copies.emplace_back(given(given(items, name)[at], name));
  return copies;
}

LoadOptions converted(const kapitsa_load_options& options) {
  return {.drafters = strings(options.drafters, options.drafter_count, "drafters"),
          .context_drafter = !options.no_context_drafter,
          .mtp_head = !options.no_mtp_head,
          .device = options.device != nullptr ? options.device : "auto",
          .threads = options.threads,
          .max_context = options.max_context,
          .cache_bytes = options.cache_bytes,
          .kv = options.kv != nullptr ? options.kv : "auto",
          .device_notes = options.device_notes != nullptr ? options.device_notes : ""};
}

ReplyOptions converted(const kapitsa_reply_options& options) {
  return {
      .max_tokens = options.max_tokens,
      .temperature = options.temperature != 0 ? std::optional(options.temperature) : std::nullopt,
      .top_k = options.top_k,
      .top_p = options.top_p != 0 ? options.top_p : 1,
      .min_p = options.min_p,
      .seed = options.seed,
      .repetition_penalty = options.repetition_penalty != 0 ? options.repetition_penalty : 1,
      .presence_penalty = options.presence_penalty,
      .frequency_penalty = options.frequency_penalty,
      .stop = strings(options.stop, options.stop_count, "stop"),
      .ignore_eos = options.ignore_eos,
      .speculate = !options.no_speculation,
      .rows = options.rows,
      .prediction = options.prediction != nullptr ? options.prediction : "",
      .cache_salt = options.cache_salt != nullptr ? options.cache_salt : "",
      .cache_prompt = !options.no_prompt_cache};
}

kapitsa_chunk view_of(const Chunk& chunk) {
  return {.reply = chunk.reply,
          .tokens = chunk.tokens.data(),
          .token_count = chunk.tokens.size(),
          .text = chunk.text.c_str(),
          .text_size = chunk.text.size(),
          .finish = static_cast<kapitsa_finish>(chunk.finish),
          .error = chunk.error.c_str(),
          .drafted = chunk.drafted,
          .accepted = chunk.accepted,
          .accepted_prediction_tokens = chunk.accepted_prediction_tokens,
          .rejected_prediction_tokens = chunk.rejected_prediction_tokens};
}

kapitsa_status hand_out(std::string_view bytes, const char** data, size_t* size) {
  *given(data, "data") = bytes.data();
  *given(size, "size") = bytes.size();
  return KAPITSA_OK;
}

}  // namespace
}  // namespace kapitsa

using kapitsa::converted, kapitsa::given, kapitsa::guarded, kapitsa::hand_out, kapitsa::or_defaults;

kapitsa_status kapitsa_open(const char* path, const kapitsa_load_options* options,
                            kapitsa_llm** llm) {
  return guarded([&] {
    *given(llm, "llm") = nullptr;
    const auto known = or_defaults(options, {offsetof(kapitsa_load_options, kv),
                                             offsetof(kapitsa_load_options, device_notes)});
    *llm = new kapitsa_llm{kapitsa::Llm(given(path, "path"), converted(known))};
    return KAPITSA_OK;
  });
}

kapitsa_status kapitsa_add(kapitsa_llm* llm, const int32_t* prompt, size_t count,
                           const kapitsa_reply_options* options, int64_t* reply) {
  return guarded([&] {
    const std::span tokens(count > 0 ? given(prompt, "prompt") : prompt, count);
    const auto known = or_defaults(options, {offsetof(kapitsa_reply_options, prediction),
                                             offsetof(kapitsa_reply_options, cache_salt)});
    const int64_t id = given(llm, "llm")->llm.add(tokens, converted(known));
    if (reply != nullptr) *reply = id;
    return KAPITSA_OK;
  });
}

kapitsa_status kapitsa_step(kapitsa_llm* llm, const kapitsa_chunk** chunk) {
  return guarded([&] {
    *given(chunk, "chunk") = nullptr;
    if (given(llm, "llm")->waiting.empty()) {
      if (!llm->llm.busy()) return KAPITSA_IDLE;
      std::ranges::move(llm->llm.step(), std::back_inserter(llm->waiting));
      if (llm->waiting.empty()) return KAPITSA_OK;
    }
    llm->current = std::move(llm->waiting.front());
    llm->waiting.pop_front();
    llm->view = kapitsa::view_of(llm->current);
    *chunk = &llm->view;
    return KAPITSA_OK;
  });
}

kapitsa_status kapitsa_cancel(kapitsa_llm* llm, int64_t reply) {
  return guarded([&] {
    given(llm, "llm")->llm.cancel(reply);
    std::erase_if(llm->waiting, [&](const kapitsa::Chunk& chunk) { return chunk.reply == reply; });
    return KAPITSA_OK;
  });
}

kapitsa_status kapitsa_tokenizer_zlib(const kapitsa_llm* llm, const char** data, size_t* size) {
  return guarded([&] { return hand_out(given(llm, "llm")->llm.tokenizer_zlib(), data, size); });
}

kapitsa_status kapitsa_settings_json(const kapitsa_llm* llm, const char** data, size_t* size) {
  return guarded([&] { return hand_out(given(llm, "llm")->llm.settings_json(), data, size); });
}

kapitsa_status kapitsa_kv(const kapitsa_llm* llm, const char** data, size_t* size) {
  return guarded([&] { return hand_out(given(llm, "llm")->llm.kv(), data, size); });
}

kapitsa_status kapitsa_device(const kapitsa_llm* llm, const char** data, size_t* size) {
  return guarded([&] { return hand_out(given(llm, "llm")->device, data, size); });
}

kapitsa_status kapitsa_device_reason(const kapitsa_llm* llm, const char** data, size_t* size) {
  return guarded([&] { return hand_out(given(llm, "llm")->llm.device_reason(), data, size); });
}

void kapitsa_close(kapitsa_llm* llm) { delete llm; }

const char* kapitsa_last_error() { return kapitsa::last_error.data(); }
