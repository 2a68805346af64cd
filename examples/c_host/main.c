// c_host [--draft DRAFTER_FILE] MODEL_FILE ID...
//
// Streams the greedy reply to the ids, and cancels it once 32 tokens have arrived.
#include <kapitsa/kapitsa.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kMostIds = 4096, kEnoughTokens = 32 };

static int fail(const char* message) {
  fprintf(stderr, "c_host: %s\n", message);
  return 1;
}

static int stream(kapitsa_llm* llm, const int32_t* prompt, size_t count) {
  kapitsa_status status = kapitsa_add(llm, prompt, count, NULL, NULL);
  const kapitsa_chunk* chunk = NULL;
  size_t tokens = 0;
  int accepted = 0;
  while (status == KAPITSA_OK) {
    status = kapitsa_step(llm, &chunk);
    if (chunk == NULL) continue;
    if (chunk->finish == KAPITSA_FINISH_FAILED) return fail(chunk->error);
    fwrite(chunk->text, 1, chunk->text_size, stdout);
    fflush(stdout);
    tokens += chunk->token_count;
    accepted = chunk->accepted;
    if (tokens >= kEnoughTokens) status = kapitsa_cancel(llm, chunk->reply);
  }
  if (status == KAPITSA_ERROR) return fail(kapitsa_last_error());
  putchar('\n');
  fprintf(stderr, "%zu tokens, %d of them drafted\n", tokens, accepted);
  return 0;
}

int main(int argc, char** argv) {
  kapitsa_load_options options = {.size = sizeof options};
  const char* drafter = NULL;
  if (argc > 2 && strcmp(argv[1], "--draft") == 0) {
    drafter = argv[2];
    options.drafters = &drafter;
    options.drafter_count = 1;
    argc -= 2;
    argv += 2;
  }
  if (argc < 3 || argc - 2 > kMostIds) {
    fputs("usage: c_host [--draft DRAFTER_FILE] MODEL_FILE ID...\n", stderr);
    return 2;
  }

  int32_t prompt[kMostIds];
  size_t count = 0;
  for (int at = 2; at < argc; ++at) {
    char* end = NULL;
    const long long id = strtoll(argv[at], &end, 10);
    if (end == argv[at] || *end != '\0' || id < 0 || id > INT32_MAX) return fail("bad token id");
    prompt[count++] = (int32_t)id;
  }

  kapitsa_llm* llm = NULL;
  if (kapitsa_open(argv[1], &options, &llm) != KAPITSA_OK) return fail(kapitsa_last_error());
  const int result = stream(llm, prompt, count);
  kapitsa_close(llm);
  return result;
}
