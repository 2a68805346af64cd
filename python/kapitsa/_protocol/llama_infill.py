"""llama.cpp's /infill, which its editor plugins ask."""

from collections.abc import Sequence

from kapitsa._protocol.endpoint import End, Endpoint, Event, Usage, data_event
from kapitsa._protocol.fields import ApiError, Fields, Json
from kapitsa._protocol.openai_chat import error_body


class LlamaInfill(Endpoint):
    is_chat = False

    def read(self, body: Fields) -> None:
        """`input_extra` has pieces of other files, and `prompt` the start of the current line."""
        texts = [f"{chunk.need('text', str)}\n" for chunk in body.children("input_extra")]
        texts += [body.need("input_prefix", str), body.get("prompt", str) or ""]
        self.prompts, self.request.suffix = ["".join(texts)], body.need("input_suffix", str)
        if (limit := body.get("n_predict", int)) is not None and limit >= 0:
            body.setdefault("max_tokens", limit)
        body.ignore("response_fields", "id_slot")
        self.read_options(body, zero_reads=True)

    def _last(self, text: str, end: End, usage: Usage) -> Json:
        prompt_n, stats = usage.prompt_tokens - usage.cached_tokens, end.stats
        prompt_s, predicted_s = (stats.prefill_s, stats.decode_s) if stats else (0, 0)
        timings: Json = {"cache_n": usage.cached_tokens}
        for name, n, seconds in (
            ("prompt", prompt_n, prompt_s),
            ("predicted", end.tokens, predicted_s),
        ):
            timings |= {f"{name}_n": n, f"{name}_ms": 1000 * seconds}
            timings[f"{name}_per_second"] = n / seconds if seconds else 0
        return {
            "content": text,
            "stop": True,
            "stop_type": "limit" if end.reason == "length" else "word" if end.stop else "eos",
            "stopping_word": end.stop or "",
            "truncated": False,
            "model": self.served.name,
            "tokens_predicted": end.tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": timings,
        }

    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json:
        [(events, end)] = choices
        return self._last("".join(event for event in events if isinstance(event, str)), end, usage)

    def begin(self, usage: Usage) -> str:
        return ""

    def stream_event(self, choice: int, event: Event, usage: Usage) -> str:
        if isinstance(event, End):
            return data_event(self._last("", event, usage))
        return data_event({"content": event, "stop": False}) if isinstance(event, str) else ""

    def keep_alive(self) -> str:
        return data_event({"content": "", "stop": False})

    def fail(self, error: ApiError) -> str:
        return data_event(error_body(error))
