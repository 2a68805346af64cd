"""What OpenAI's routes share: their errors, and the choices of both kinds of completion."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from kapitsa._protocol.encoding import data_event
from kapitsa._protocol.endpoint import End, Event, Exchange, Json, Served, Usage, new_id
from kapitsa._protocol.fields import ApiError, Fields

HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
)
_PREDICTED = ("accepted_prediction_tokens", "rejected_prediction_tokens")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}
    }


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.tokens,
        "total_tokens": usage.prompt_tokens + usage.tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {name: usage.total(name) for name in _PREDICTED},
        "speculation": usage.speculation,
    }


def _choice(index: int, fields: Json, end: End | None = None) -> Json:
    reason = end and ("length" if end.cut_short else "tool_calls" if end.called else "stop")
    return {"index": index, "logprobs": None, "finish_reason": reason, **fields}


class Completion(Exchange):
    _ID_PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]  # the names of their objects
    _CHUNK: ClassVar[str]

    def __init__(self, served: Served, body: Fields) -> None:
        self._head = {
            "id": new_id(self._ID_PREFIX),
            "created": int(time.time()),
            "model": served.name,
        }
        streaming = body.child("stream_options")
        self._usage_apart = streaming.get("include_usage", bool)
        streaming.ignore("include_obfuscation")
        streaming.lacking("continuous_usage_stats", False)
        streaming.finish()
        body.ignore(*HARMLESS)
        super().__init__(served, body)
        self._unfinished = set(range(len(self.request.prompts) * self.request.n))

    @abstractmethod
    def _piece(self, index: int, event: Event) -> Json | None:
        """The fields of a streamed choice, if the event adds any."""

    @abstractmethod
    def _all(self, index: int, events: Sequence[Event]) -> Json:
        """The fields of a whole choice."""

    def _chunk(self, *choices: Json, **fields: object) -> str:
        return data_event(self._head | {"object": self._CHUNK, "choices": list(choices), **fields})

    def _delta(self, index: int, fields: Json | None) -> str:
        return "" if fields is None else self._chunk(_choice(index, fields))

    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json:
        listed = [
            _choice(at, self._all(at, events), end) for at, (events, end) in enumerate(choices)
        ]
        return self._head | {"object": self._WHOLE, "choices": listed, "usage": _usage(usage)}

    def begin(self, usage: Usage) -> str:
        return ""

    def tell(self, choice: int, event: Event, usage: Usage) -> str:
        if not isinstance(event, End):
            return self._delta(choice, self._piece(choice, event))
        last = _choice(choice, self._piece(choice, "") or {}, event)
        self._unfinished.remove(choice)
        if self._unfinished:
            return self._chunk(last)
        if self._usage_apart:
            return self._chunk(last) + self._chunk(usage=_usage(usage)) + "data: [DONE]\n\n"
        return self._chunk(last, usage=_usage(usage)) + "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        index = min(self._unfinished)
        return self._delta(index, self._piece(index, ""))

    def fail(self, error: ApiError) -> str:
        return data_event(error_body(error))
