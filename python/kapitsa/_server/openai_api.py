"""OpenAI's chat completions and completions."""

import json
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from kapitsa import Logprob
from kapitsa._server.exchange import (
    ApiRequest,
    End,
    Event,
    Exchange,
    Json,
    Reasoning,
    Scores,
    Served,
    new_id,
    read_options,
    read_thinking,
    text_of,
)
from kapitsa._server.fields import ApiError, Fields, checked, refuse
from kapitsa._server.tools import ToolUse, read_tool
from kapitsa._text.tool_calls import ToolCall

_HARMLESS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
    "prediction",
)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_COMPLETION_TOKENS = 16  # the API's default


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code}
    }


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'), default=list)}\n\n"


def _usage(end: End) -> Json:
    return {
        "prompt_tokens": end.stats.prompt_tokens,
        "completion_tokens": end.tokens,
        "total_tokens": end.stats.prompt_tokens + end.tokens,
        "prompt_tokens_details": {"cached_tokens": end.stats.cached_tokens},
        "speculation": end.speculation,
    }


class _Completion(Exchange):
    """What the two routes share."""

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
        streaming.only("continuous_usage_stats", False)
        streaming.finish()
        body.ignore(*_HARMLESS)
        body.only("n", 1)
        body.only("logit_bias", {})
        body.only("cache_prompt", True)
        super().__init__(served, body)

    @abstractmethod
    def _piece(self, event: Event) -> Json:
        """The fields of a streamed choice."""

    @abstractmethod
    def _all(self, events: Sequence[Event]) -> Json:
        """The fields of a whole choice."""

    def _choice(self, fields: Json, end: End | None = None) -> Json:
        reason = end and ("tool_calls" if end.called and end.reason == "stop" else end.reason)
        return {"choices": [{"index": 0, "logprobs": None, "finish_reason": reason, **fields}]}

    def _chunk(self, fields: Json) -> str:
        return _event(self._head | {"object": self._CHUNK} | fields)

    def whole(self, events: Sequence[Event], end: End) -> Json:
        choice = self._choice(self._all(events), end)
        return self._head | {"object": self._WHOLE, **choice, "usage": _usage(end)}

    def begin(self, prompt_tokens: int) -> str:
        return ""

    def tell(self, event: Event) -> str:
        if not isinstance(event, End):
            return self._chunk(self._choice(self._piece(event)))
        last, usage = self._choice(self._piece(""), event), {"usage": _usage(event)}
        chunks = [last, {"choices": [], **usage}] if self._usage_apart else [last | usage]
        return "".join(map(self._chunk, chunks)) + "data: [DONE]\n\n"

    def keep_alive(self) -> str:
        return self.tell("")

    def fail(self, error: ApiError) -> str:
        return _event(error_body(error))

    def _spelled(self, token: int) -> bytes:
        tokenizer = self.served.tokenizer
        return tokenizer.spellings[token] or tokenizer.piece(token).encode()


def _all_logprobs(events: Sequence[Event]) -> list[Logprob]:
    return [entry for event in events if isinstance(event, Scores) for entry in event.logprobs]


class Chat(_Completion):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    _calls = 0

    def read(self, body: Fields) -> ApiRequest:
        messages = [_message(fields) for fields in body.children("messages")]
        if not messages:
            refuse("messages", "must have at least one message")
        options = read_options(body, "stop")
        if (limit := body.get("max_completion_tokens", int)) is not None:
            options["max_tokens"] = limit
        alternatives = body.get("top_logprobs", int)
        if body.get("logprobs", bool):
            options["logprobs"] = alternatives or 0
        elif alternatives:
            refuse("top_logprobs", "needs logprobs to be true")
        body.only("modalities", ["text"])
        body.only("verbosity", "medium")

        request = ApiRequest(messages, options, stream=bool(body.get("stream", bool)))
        request.tools = _tool_use(body)
        request.schema = _schema(body.child("response_format"))
        if effort := body.get("reasoning_effort", str):
            request.optional_variables = {
                "enable_thinking": effort != "none",
                "reasoning_effort": effort,
            }
        if (thinks := body.get("enable_thinking", bool)) is not None:
            request.optional_variables["enable_thinking"] = thinks
        read_thinking(body, request)
        return request

    def begin(self, prompt_tokens: int) -> str:
        return self._chunk(self._choice({"delta": {"role": "assistant", "content": ""}}))

    def _piece(self, event: Event) -> Json:
        if isinstance(event, Scores):
            return {"delta": {}, "logprobs": self._logprobs(event.logprobs)}
        if isinstance(event, Reasoning):
            return {"delta": {"reasoning_content": event.text}}
        if isinstance(event, ToolCall):
            self._calls += 1
            return {"delta": {"tool_calls": [{"index": self._calls - 1, **_call(event)}]}}
        return {"delta": {"content": event} if event else {}}

    def _all(self, events: Sequence[Event]) -> Json:
        text = "".join(event for event in events if isinstance(event, str))
        message: Json = {"role": "assistant", "content": text}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls := [_call(event) for event in events if isinstance(event, ToolCall)]:
            message |= {"content": text or None, "tool_calls": calls}
        scores = _all_logprobs(events)
        return {"message": message, "logprobs": self._logprobs(scores) if scores else None}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        def scored(token: int, logprob: float) -> Json:
            spelled = self._spelled(token)
            text = spelled.decode(errors="replace")
            return {"id": token, "token": text, "bytes": list(spelled), "logprob": logprob}

        content = (
            scored(entry.token, entry.logprob)
            | {"top_logprobs": [scored(*top) for top in entry.top]}
            for entry in entries
        )
        return {"content": content}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _message(fields: Fields) -> Json:
    """Clients send back whatever they or other servers have added, so other keys are let be."""
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool")
    if role != "assistant" and "content" not in fields:
        refuse(fields.path("content"), "is required")
    fields.only("function_call")
    fields.only("audio")
    message: Json = {"role": role, "content": text_of(fields, "content", "\n")}
    for key in ("name", "tool_call_id"):
        if value := fields.get(key, str):
            message[key] = value
    if reasoning := fields.get("reasoning_content", str) or fields.get("reasoning", str):
        message["reasoning_content"] = reasoning
    if calls := fields.get("tool_calls", list):
        message["tool_calls"] = calls
    return message


def _function(fields: Fields) -> Fields:
    fields.choice("type", "function", default="function")
    return fields.child("function")


def _tool_use(body: Fields) -> ToolUse:
    tools = tuple(read_tool(_function(fields), "parameters") for fields in body.children("tools"))
    parallel = body.get("parallel_tool_calls", bool) is not False
    choice = body.take("tool_choice")
    if isinstance(choice, dict):
        named = _function(Fields(choice, "tool_choice")).need("name", str)
        return ToolUse(tools, required=True, named=named, parallel=False)
    if choice not in (None, "auto", "required", "none"):
        refuse("tool_choice", "must be auto, required, none or a function")
    return ToolUse() if choice == "none" else ToolUse(tools, choice == "required", None, parallel)


def _schema(wanted: Fields) -> Json | None:
    kind = wanted.choice("type", "text", "json_object", "json_schema", default="text")
    schema = None
    if kind == "json_schema":
        schema = wanted.child("json_schema").need("schema", dict)
    elif kind == "json_object":
        schema = wanted.get("schema", dict) or {"type": "object"}
    wanted.finish()
    return schema


class Text(_Completion):
    _ID_PREFIX, _WHOLE, _CHUNK = "cmpl-", "text_completion", "text_completion"

    _offset = 0

    def read(self, body: Fields) -> ApiRequest:
        prompt = _prompt(body.take("prompt"))
        options = read_options(body, "stop")
        if (alternatives := body.get("logprobs", int)) is not None:
            options["logprobs"] = alternatives
        body.only("best_of", 1)
        body.only("echo", False)
        body.only("suffix", "")
        request = ApiRequest(prompt, options, stream=bool(body.get("stream", bool)), chat=False)
        request.schema = _schema(body.child("response_format"))
        request.usual_max_tokens = _COMPLETION_TOKENS
        return request

    def _piece(self, event: Event) -> Json:
        return self._all([event])

    def _all(self, events: Sequence[Event]) -> Json:
        scores = _all_logprobs(events)
        text = "".join(event for event in events if isinstance(event, str))
        return {"text": text, "logprobs": self._logprobs(scores) if scores else None}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        def name(token: int) -> str:
            """Parts of characters would all look alike, and here they are keys."""
            spelled = self._spelled(token)
            try:
                return spelled.decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            spelled = self.served.tokenizer.spellings[entry.token]
            self._offset += sum(byte & 0xC0 != 0x80 for byte in spelled)
        return {
            "tokens": [name(entry.token) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": ({name(token): value for token, value in e.top} for e in entries),
            "text_offset": offsets,
        }


def _prompt(value: Any) -> str | list[int]:
    if value is None:
        refuse("prompt", "is required")
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        if len(value) > 1:
            refuse("prompt", "must be one prompt: send several as requests at the same time")
        value = value[0]
    if isinstance(value, str):
        return value
    if set(map(type, checked("prompt", value, list))) == {int}:  # far quicker, for millions
        return list(value)
    return [checked("each item of prompt", item, int) for item in value]
