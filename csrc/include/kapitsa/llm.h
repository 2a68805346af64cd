// Running a model from C++, with speculation inside. docs/c-api.md has an example.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kapitsa/error.h"
#include "kapitsa/tree.h"

namespace kapitsa {

// Later releases may add fields at the end of these structs, so set them by name.

struct LoadOptions {
  std::vector<std::string> drafters = {};  // native files of trained drafters or smaller models
  bool context_drafter = true;
  bool mtp_head = true;         // used if the model has one and `drafters` is empty
  std::string device = "auto";  // "cpu" or "metal"; "auto" tests and times a GPU before taking it
  int threads = 0;              // 0 for the physical cores that the process may use
  int max_context = 0;          // most tokens in a prompt and its reply; 0 for all that fit
  size_t cache_bytes = 0;       // for keeping what was read of earlier prompts
  std::string kv = "auto";  // "f16" or "q8"; "auto" measures whether the model suffers from "q8"
  // A folder, made when needed, where Metal's self-test and the device that "auto" chose are
  // remembered for later processes. Without one, each process tests and chooses anew.
  std::string device_notes = {};
};

// Applied in this order: the penalties, the temperature, top_k, top_p, min_p.
struct ReplyOptions {
  int max_tokens = 0;  // 0 goes on to the end of the context
  // 0 is greedy. By default it is 0, or 1 if top_k, top_p or min_p is in use.
  std::optional<double> temperature = {};
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;  // gives one text, whatever the drafters
  double repetition_penalty = 1;
  double presence_penalty = 0;
  double frequency_penalty = 0;
  std::vector<std::string> stop = {};
  bool ignore_eos = false;  // go on past the model's end tokens
  bool speculate = true;
  int rows = 0;                 // pins the tree size, up to 64; 0 lets the budget choose
  std::string prediction = {};  // text that the reply is likely to resemble; it only adds speed
  std::string cache_salt = {};  // only replies with the same one share caches and drafts
  bool cache_prompt = true;     // if not, it shares them with no other reply
};

using ReplyId = int64_t;

enum class FinishReason : uint8_t { kNone, kStop, kLength, kFailed };

// What is new in one reply.
struct Chunk {
  ReplyId reply = 0;
  std::vector<Token> tokens = {};
  // Has no end token or stop string, and may lag behind the tokens: only the last chunk can end
  // inside a character. A model can still write bytes that are not UTF-8.
  std::string text = {};
  FinishReason finish = FinishReason::kNone;  // set in a reply's last chunk
  std::string error = {};                     // why it failed
  int drafted = 0;                            // these two count the whole reply so far
  int accepted = 0;
  int accepted_prediction_tokens = 0;  // the prediction's tokens that have appeared in the reply
  int rejected_prediction_tokens = 0;  // and its others
};

// A model with its drafters, and any number of replies that share its passes. It may be used from
// any thread, but from one at a time. Bad input throws Error, and changes nothing.
class Llm {
 public:
  // `path` is a native file, as `kapitsa convert` writes them.
  explicit Llm(const std::string& path, const LoadOptions& options = {});
  Llm(Llm&&) noexcept;
  Llm& operator=(Llm&&) noexcept;
  ~Llm();

  ReplyId add(std::span<const Token> prompt, const ReplyOptions& options = {});

  // One pass, which takes a fraction of a second. Gives a chunk for each reply that advanced, so
  // none while a long prompt is read. A reply that fails does not harm the others.
  std::vector<Chunk> step();

  // Ends a reply with no further chunk. Does nothing if it has ended already.
  void cancel(ReplyId reply);

  // Whether any reply has yet to give its last chunk.
  bool busy() const;

  // What a token adds to the text, which for a special token is nothing.
  std::string_view token_bytes(Token token) const;

  // The model's tokenizer.json as one zlib stream, for a tokenizer library. Empty if it has none.
  std::string_view tokenizer_zlib() const;

  // A JSON object with the model's `chat_template`, the `special_tokens` that the template reads,
  // and its sampling `defaults`. docs/c-api.md describes them.
  std::string_view settings_json() const;

  // What runs the model, such as "cpu-avx2-8t". It starts with "cpu" or "metal".
  std::string device() const;

  // Why, in words that follow "because". They are for people, and may change between releases.
  std::string_view device_reason() const;

  // "f16" or "q8". As LoadOptions::kv, it saves a later run the measurement.
  std::string_view kv() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kapitsa
