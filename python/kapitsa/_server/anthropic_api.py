"""Anthropic's messages."""

import itertools
import json
from collections.abc import Sequence

from kapitsa._server.exchange import (
    ApiRequest,
    End,
    Event,
    Exchange,
    Json,
    Reasoning,
    Served,
    new_id,
    read_options,
    read_thinking,
    text_of,
)
from kapitsa._server.fields import ApiError, Fields, refuse
from kapitsa._server.tools import ToolUse, read_tool
from kapitsa._text.tool_calls import ToolCall

_HARMLESS = (
    "metadata",
    "service_tier",
    "cache_control",
    "inference_geo",
    "speed",
    "context_management",
)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# A system block that is meant for Anthropic's servers. It can change with every request.
_BILLING = "x-anthropic-billing-header:"


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields}, separators=(',', ':'))}\n\n"


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.stats.prompt_tokens - end.stats.cached_tokens,
        "cache_read_input_tokens": end.stats.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": end.tokens,
        "speculation": end.speculation,
    }


def _ending(end: End) -> Json:
    if end.reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    if end.called:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if end.stop else "end_turn", "stop_sequence": end.stop}


def _block(event: Event) -> Json:
    if isinstance(event, Reasoning):
        return {"type": "thinking", "thinking": event.text, "signature": ""}
    if isinstance(event, ToolCall):
        use = {"id": new_id("toolu_"), "name": event.name, "input": event.arguments}
        return {"type": "tool_use", **use}
    return {"type": "text", "text": event}


class Messages(Exchange):
    def __init__(self, served: Served, body: Fields) -> None:
        super().__init__(served, body)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = served.name
        self._blocks = 0
        self._open: type | None = None  # of the events in the last block

    def read(self, body: Fields) -> ApiRequest:
        body.ignore(*_HARMLESS)
        turns = [message for fields in body.children("messages") for message in _messages(fields)]
        opening = ""
        if turns and turns[-1]["role"] == "assistant" and not turns[-1]["tool_calls"]:
            opening = turns.pop()["content"]
        if not turns:
            refuse("messages", "must have a message from the user")

        options = read_options(body, "stop_sequences")
        request = ApiRequest(_system(body) + turns, options, stream=bool(body.get("stream", bool)))
        request.opening = opening
        request.tools = _tool_use(body)
        output = body.child("output_config")
        if effort := output.get("effort", str):
            request.optional_variables["reasoning_effort"] = effort
        for fields, key in ((body, "output_format"), (output, "format")):
            if key in fields:
                wanted = fields.child(key)
                wanted.choice("type", "json_schema")
                request.schema = wanted.need("schema", dict)
        output.finish()
        request.usual_thinking = False
        read_thinking(body, request)
        return request

    def whole(self, events: Sequence[Event], end: End) -> Json:
        blocks: list[Json] = []
        for kind, group in itertools.groupby(events, type):
            run = list(group)
            if kind is Reasoning:
                run = [Reasoning("".join(e.text for e in run if isinstance(e, Reasoning)))]
            elif kind is str:
                run = ["".join(map(str, run))]
            blocks += map(_block, run)
        return {**self._head, "content": blocks, **_ending(end), "usage": _usage(end)}

    def begin(self, prompt_tokens: int) -> str:
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return _event("message_start", message={**self._head, **unknown, "usage": usage})

    def tell(self, event: Event) -> str:
        if isinstance(event, End):
            ending = _event("message_delta", delta=_ending(event), usage=_usage(event))
            return self._close() + ending + _event("message_stop")
        if isinstance(event, ToolCall):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(event.arguments)}
            return self._add(ToolCall(event.name, {}), delta) + self._close()
        if isinstance(event, Reasoning):
            return self._add(Reasoning(""), {"type": "thinking_delta", "thinking": event.text})
        return self._add("", {"type": "text_delta", "text": event})

    def _add(self, empty: Event, delta: Json) -> str:
        start = ""
        if self._open is not type(empty):
            start = self._close()
            start += _event("content_block_start", index=self._blocks, content_block=_block(empty))
            self._open = type(empty)
        return start + _event("content_block_delta", index=self._blocks, delta=delta)

    def _close(self) -> str:
        if self._open is None:
            return ""
        self._open = None
        self._blocks += 1
        return _event("content_block_stop", index=self._blocks - 1)

    def keep_alive(self) -> str:
        return _event("ping")

    def fail(self, error: ApiError) -> str:
        return _event("error", error=error_body(error)["error"])


def _system(body: Fields) -> list[Json]:
    texts = []
    for part in body.parts("system"):
        part.choice("type", "text")
        text = part.need("text", str)
        texts.append(text.partition("\n")[2] if text.startswith(_BILLING) else text)
    content = "\n\n".join(filter(None, texts))
    return [{"role": "system", "content": content}] if content else []


def _messages(fields: Fields) -> list[Json]:
    """Templates want each tool result as a message of its own."""
    role = fields.choice("role", "user", "assistant", "system")
    if "content" not in fields:
        refuse(fields.path("content"), "is required")
    own = ("tool_use", "thinking", "redacted_thinking") if role == "assistant" else ("tool_result",)
    texts, thoughts, calls, results = [], [], [], []
    for part in fields.parts("content"):
        kind = part.choice("type", "text", *own)
        if kind == "text":
            texts.append(part.need("text", str))
        elif kind == "thinking":
            thoughts.append(part.need("thinking", str))
        elif kind == "tool_use":
            function = {"name": part.need("name", str), "arguments": part.need("input", dict)}
            calls.append({"id": part.get("id", str), "type": "function", "function": function})
        elif kind == "tool_result":
            content = ("Error: " if part.get("is_error", bool) else "") + text_of(part, "content")
            call = part.get("tool_use_id", str)
            results.append({"role": "tool", "tool_call_id": call, "content": content})
    message: Json = {"role": role, "content": "\n\n".join(texts), "tool_calls": calls}
    if thoughts:
        message["reasoning_content"] = "\n\n".join(thoughts)
    return results if results and not texts else [*results, message]


def _tool_use(body: Fields) -> ToolUse:
    tools = []
    for fields in body.children("tools"):
        fields.choice("type", "custom", default="custom")  # the others run on Anthropic's servers
        tools.append(read_tool(fields, "input_schema"))
    choice = body.child("tool_choice")
    kind = choice.choice("type", "auto", "any", "tool", "none", default="auto")
    named = choice.need("name", str) if kind == "tool" else None
    parallel = not choice.get("disable_parallel_tool_use", bool)
    choice.finish()
    return ToolUse() if kind == "none" else ToolUse(tuple(tools), kind != "auto", named, parallel)
