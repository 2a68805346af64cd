"""OpenAI's chat completions, and what OpenAI's other routes share with them."""

import time
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import ClassVar

from kapitsa._chat.reply.parser import ArgumentsPiece, CallBegun, Reasoning
from kapitsa._chat.tools import ToolCall, as_json
from kapitsa._protocol.conversation import History, custom_call, parts, tool_call
from kapitsa._protocol.custom_tools import CustomCall
from kapitsa._protocol.endpoint import (
    End,
    Endpoint,
    Event,
    Proposed,
    Scores,
    Served,
    Usage,
    data_event,
    new_id,
)
from kapitsa._protocol.fields import ApiError, Fields, Json, refuse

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
    reason = end and (
        "length" if end.reason == "length" else "tool_calls" if end.called else "stop"
    )
    return {"index": index, "logprobs": None, "finish_reason": reason, **fields}


class Completion(Endpoint):
    _ID_PREFIX: ClassVar[str]
    _WHOLE: ClassVar[str]  # the names of their objects
    _CHUNK: ClassVar[str]

    def __init__(self, served: Served, body: Fields, seed: int | None = None) -> None:
        self._head = {
            "id": new_id(self._ID_PREFIX),
            "created": int(time.time()),
            "model": served.name,
        }
        streaming = body.child("stream_options")
        self._usage_apart = streaming.get("include_usage", bool)
        traced = streaming.get("include_proposers", bool)
        streaming.ignore("include_obfuscation")
        streaming.ignore_if("continuous_usage_stats", False)
        streaming.finish()
        body.ignore(*HARMLESS)
        super().__init__(served, body, seed)
        self.request.trace = traced and self.stream
        self._unfinished = set(range(len(self.prompts) * self.n))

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

    def stream_event(self, choice: int, event: Event, usage: Usage) -> str:
        if isinstance(event, Proposed):
            tokens = {"tokens": list(map(asdict, event.pieces))}
            return self._delta(choice, (self._piece(choice, "") or {}) | tokens)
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


class Chat(Completion):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, body: Fields) -> None:
        self._calls: Counter[int] = Counter()  # in each choice so far
        history = History()
        if not body.strict and (system := history.text(body, "system")):
            history.add("system", system)
        for fields in body.children("messages"):
            _read_message(fields, history)
        self.request.opening = _opening(body, history)
        if (limit := body.take("max_completion_tokens")) is not None:
            body.ignore("max_tokens")
            body.setdefault("max_tokens", limit)
        self.prompts = [history.finished("messages")]
        self.read_options(body)
        self.read_choices(body)
        body.refuse_unless("modalities", ["text"])
        body.refuse_unless("echo", False)
        body.refuse_unless("function_call", "none", "auto")
        body.ignore_if("verbosity", "medium")

        for fields in body.children("tools"):
            self.tools.add_openai(fields)
        self.request.tools = self.tools.choose_openai(body)
        self.read_format(body.child("response_format"))
        if not body.strict and isinstance(body.peek("reasoning"), dict):
            self.read_reasoning(body)
        self.set_effort(body.get("reasoning_effort", str))
        self.read_thinking(body)

    def begin(self, usage: Usage) -> str:
        first = {"delta": {"role": "assistant", "content": ""}}
        return "".join(self._delta(index, first) for index in range(self.n))

    def _piece(self, index: int, event: Event) -> Json | None:
        match event:
            case str():
                return {"delta": {"content": event} if event else {}}
            case Scores(entries):
                return {"delta": {}, "logprobs": {"content": self.served.scored(entries)}}
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case CallBegun() | CustomCall():
                self._calls[index] += 1
                call = _call(event)
            case ArgumentsPiece(text):
                call = {"function": {"arguments": text}}
            case _:
                return None
        return {"delta": {"tool_calls": [{"index": self._calls[index] - 1, **call}]}}

    def _all(self, index: int, events: Sequence[Event]) -> Json:
        text = "".join(event for event in events if isinstance(event, str))
        message: Json = {"role": "assistant", "content": text}
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            message["reasoning_content"] = reasoning
        if calls := [_call(event) for event in events if isinstance(event, ToolCall | CustomCall)]:
            message |= {"content": text or None, "tool_calls": calls}
        scores = [entry for e in events if isinstance(e, Scores) for entry in e.logprobs]
        logprobs = {"content": self.served.scored(scores)} if scores else None
        return {"message": message, "logprobs": logprobs}


def _call(call: ToolCall | CallBegun | CustomCall) -> Json:
    if isinstance(call, CustomCall):
        custom = {"name": call.name, "input": call.input}
        return {"id": new_id("call_"), "type": "custom", "custom": custom}
    text = as_json(call.arguments) if isinstance(call, ToolCall) else ""
    function = {"name": call.name, "arguments": text}
    return {"id": new_id("call_"), "type": "function", "function": function}


def _opening(body: Fields, history: History) -> str:
    if not body.get("continue_final_message", bool):
        body.refuse_unless("add_generation_prompt", True)
        return ""
    body.ignore("add_generation_prompt")
    count, opening = len(history.messages), history.take_opening()
    if len(history.messages) == count:
        refuse("continue_final_message", "needs a last message from the assistant, without calls")
    return opening


def _read_message(fields: Fields, history: History) -> None:
    """Clients send back whatever they or other servers have added, so other keys are let be."""
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool", "function")
    if role != "assistant" and "content" not in fields and fields.strict:
        refuse(fields.path("content"), "is required")
    calls = [_earlier_call(call) for call in fields.children("tool_calls")]
    if "function_call" in fields:
        calls.append(tool_call(fields.child("function_call"), None, "arguments"))
    reasoning = [fields.take(key) for key in ("reasoning_content", "reasoning", "thinking")]
    if role == "assistant":  # Mistral's clients keep it among the parts
        listed = parts(fields, "content")
        thoughts = [history.text(p, "thinking", "") for p in listed if p.peek("type") == "thinking"]
        reasoning.append("".join(thoughts))
        fields.setdefault("content", [p.rest() for p in listed if p.peek("type") != "thinking"])
    texts = [history.text(fields, "content", "\n", role), fields.get("refusal", str)]
    if role == "user" and fields.take("images"):  # as Ollama's clients send them
        texts.append(history.attach_images(fields.path("images")))
    history.add(
        "tool" if role == "function" else role,
        "\n".join(filter(None, texts)),
        name=fields.get("name", str),
        tool_call_id=fields.get("tool_call_id", str),
        reasoning_content=next((text for text in reasoning if text and type(text) is str), None),
        tool_calls=calls,
    )


def _earlier_call(fields: Fields) -> Json:
    call_id = fields.get("id", str)
    if "custom" in fields:
        return custom_call(fields.child("custom"), call_id)
    function = fields.child("function") if "function" in fields else fields
    return tool_call(function, call_id, "arguments")
