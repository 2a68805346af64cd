/* The C interface, for C99 and for any language that can call it. It mirrors kapitsa/llm.h.
 *
 * No exception leaves these functions. A handle may be used from any thread, but from one at a
 * time. Nothing that is passed in needs to outlive the call.
 *
 * In the two structs of options, zero always means the default. Clear one, set `size` to its
 * sizeof, and then set what you need: a later release can add fields without breaking that. */
#ifndef KAPITSA_KAPITSA_H
#define KAPITSA_KAPITSA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KAPITSA_API __attribute__((visibility("default")))

/* NOLINTBEGIN(modernize-use-using) */
typedef struct kapitsa_llm kapitsa_llm;

typedef enum kapitsa_status {
  KAPITSA_ERROR = -1, /* see kapitsa_last_error */
  KAPITSA_OK = 0,
  KAPITSA_IDLE = 1 /* from kapitsa_step: every reply has ended */
} kapitsa_status;

typedef enum kapitsa_finish {
  KAPITSA_FINISH_NONE = 0,
  KAPITSA_FINISH_STOP = 1,
  KAPITSA_FINISH_LENGTH = 2,
  KAPITSA_FINISH_FAILED = 3
} kapitsa_finish;

typedef struct kapitsa_load_options {
  size_t size;
  const char* const* drafters; /* native files of trained drafters or smaller models */
  size_t drafter_count;
  bool no_context_drafter;
  bool no_mtp_head;    /* otherwise it is used, if the model has one and there are no drafters */
  const char* device;  /* "auto", "cpu" or "metal" */
  int32_t threads;     /* by default, the physical cores that the process may use */
  int32_t max_context; /* by default, the model's limit or as many tokens as fit in memory */
  size_t cache_bytes;  /* for keeping what was read of earlier prompts */
  const char* kv;      /* how keys and values are kept: "auto", "f16" or "q8" */
  /* A folder, made when needed, where Metal's self-test and the device that "auto" chose are
   * remembered for later processes. By default each process tests and chooses anew. */
  const char* device_notes;
} kapitsa_load_options;

typedef struct kapitsa_reply_options {
  size_t size;
  int32_t max_tokens; /* by default, to the end of the context */
  int32_t top_k;
  double temperature; /* by default greedy, or 1 if top_k, top_p or min_p is in use */
  double top_p;
  double min_p;
  uint64_t seed;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  const char* const* stop;
  size_t stop_count;
  bool ignore_eos;
  bool no_speculation;
  int32_t rows;           /* pins the tree size */
  const char* prediction; /* text that the reply is likely to resemble; it only adds speed */
  const char* cache_salt; /* only replies with the same one share caches and drafts */
  bool no_prompt_cache;   /* it shares them with no other reply */
} kapitsa_reply_options;

/* What is new in one reply. It is valid until the next kapitsa_step or kapitsa_close. */
typedef struct kapitsa_chunk {
  int64_t reply;
  const int32_t* tokens;
  size_t token_count;
  const char* text; /* only a reply's last chunk can end inside a character */
  size_t text_size;
  kapitsa_finish finish; /* set in a reply's last chunk */
  const char* error;     /* why it failed; otherwise empty */
  int32_t drafted;       /* these two count the whole reply so far */
  int32_t accepted;
  int32_t accepted_prediction_tokens; /* the prediction's tokens that have appeared in the reply */
  int32_t rejected_prediction_tokens; /* and its others */
} kapitsa_chunk;
/* NOLINTEND(modernize-use-using) */

/* Loads a native file. `options` may be NULL. On failure, *llm is NULL. */
KAPITSA_API kapitsa_status kapitsa_open(const char* path, const kapitsa_load_options* options,
                                        kapitsa_llm** llm);

/* Queues a prompt. `options` may be NULL, and so may `reply`, which gets the reply's id. */
KAPITSA_API kapitsa_status kapitsa_add(kapitsa_llm* llm, const int32_t* prompt, size_t count,
                                       const kapitsa_reply_options* options, int64_t* reply);

/* Gives the next chunk of any reply, and runs one pass if none is waiting. *chunk is NULL if that
 * pass only read a part of a prompt, and whenever the status is not KAPITSA_OK. */
KAPITSA_API kapitsa_status kapitsa_step(kapitsa_llm* llm, const kapitsa_chunk** chunk);

/* Ends a reply with no further chunk. Does nothing if it has ended already. */
KAPITSA_API kapitsa_status kapitsa_cancel(kapitsa_llm* llm, int64_t reply);

/* The model's tokenizer.json as one zlib stream, for a tokenizer library. *size is 0 if it has
 * none. The bytes are valid until kapitsa_close. */
KAPITSA_API kapitsa_status kapitsa_tokenizer_zlib(const kapitsa_llm* llm, const char** data,
                                                  size_t* size);

/* A JSON object with the model's `chat_template`, the `special_tokens` that the template reads, and
 * its sampling `defaults`. The text is valid until kapitsa_close. */
KAPITSA_API kapitsa_status kapitsa_settings_json(const kapitsa_llm* llm, const char** data,
                                                 size_t* size);

/* "f16" or "q8". As the option `kv`, it saves a later run the measurement behind "auto". The text
 * is valid until kapitsa_close. */
KAPITSA_API kapitsa_status kapitsa_kv(const kapitsa_llm* llm, const char** data, size_t* size);

/* What runs the model, such as "cpu-avx2-8t". It starts with "cpu" or "metal". The text is valid
 * until kapitsa_close. */
KAPITSA_API kapitsa_status kapitsa_device(const kapitsa_llm* llm, const char** data, size_t* size);

/* Why that device runs it, in words that follow "because". They are for people, and may change
 * between releases. The text is valid until kapitsa_close. */
KAPITSA_API kapitsa_status kapitsa_device_reason(const kapitsa_llm* llm, const char** data,
                                                 size_t* size);

/* Frees the model and its replies. `llm` may be NULL. */
KAPITSA_API void kapitsa_close(kapitsa_llm* llm);

/* The cause of this thread's latest KAPITSA_ERROR, valid until its next one. Never NULL. */
KAPITSA_API const char* kapitsa_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
