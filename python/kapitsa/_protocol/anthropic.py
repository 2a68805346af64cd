"""Anthropic's messages."""

import base64
import binascii
import itertools
from collections.abc import Sequence

from kapitsa._chat.reply.parser import ArgumentsPiece, CallBegun, Reasoning
from kapitsa._chat.tools import ToolCall
from kapitsa._protocol.conversation import History, Tools, parts, tool_call
from kapitsa._protocol.endpoint import (
    End,
    Endpoint,
    Event,
    Served,
    Usage,
    named_event,
    new_id,
)
from kapitsa._protocol.fields import ApiError, Fields, Json, refuse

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
_OUR_SIGNATURE = "kapitsa:"


def error_body(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.tokens,
        "speculation": usage.speculation,
    }


def _ending(end: End) -> Json:
    if end.reason == "length":
        reason = "model_context_window_exceeded" if end.context_full else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}
    if end.called:
        return {"stop_reason": "tool_use", "stop_sequence": None}
    return {"stop_reason": "stop_sequence" if end.stop else "end_turn", "stop_sequence": end.stop}


def _signature(thought: str) -> str:
    """Carries reasoning that is not displayed, so that the next request brings it back."""
    return _OUR_SIGNATURE + base64.b64encode(thought.encode()).decode()


def _thought(part: Fields) -> str:
    text, signature = part.get("thinking", str) or "", part.get("signature", str) or ""
    if text or not signature.startswith(_OUR_SIGNATURE):
        return text
    try:
        return base64.b64decode(signature.removeprefix(_OUR_SIGNATURE).encode()).decode()
    except (binascii.Error, UnicodeError):
        return ""


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


class Messages(Endpoint):
    default_thinking = False

    def __init__(self, served: Served, body: Fields, seed: int | None = None) -> None:
        super().__init__(served, body, seed)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._head["model"] = served.name
        self._blocks = 0
        self._open: str | None = None  # the type of the last block
        self._hidden: list[str] = []  # its reasoning, if that is not displayed

    def read(self, body: Fields) -> None:
        body.ignore(*_HARMLESS)
        body.refuse_unless("n", 1)
        body.refuse_unless("compaction")
        if body.child("thread").peek("previous_message_id"):
            refuse("thread", "cannot be continued: this server keeps no conversations")
        history = History()
        for fields in body.children("tools"):
            self.tools.add_anthropic(fields)
        for fields in body.children("messages"):
            _read_message(fields, history, self.tools)
        self.request.opening = history.take_opening()
        self.prompts = [_system(body, history) + history.finished("messages")]
        self.read_options(body, "stop_sequences", zero_reads=True)
        choice = body.child("tool_choice")
        mode = choice.choice("type", "auto", "any", "tool", "none", default="auto")
        named = choice.need("name", str) if mode == "tool" else None
        parallel = not choice.get("disable_parallel_tool_use", bool)
        self.request.tools = self.tools.choose(mode, parallel, named)
        choice.finish()
        output = body.child("output_config")
        self.set_effort(output.get("effort", str), switches=False)
        for wanted in (body.child("response_format"), body.child("output_format")):
            self.read_format(wanted)
        self.read_format(output.child("format"))
        output.finish()
        self._hides = self.read_thinking(body) == "omitted"

    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json:
        [(events, end)] = choices
        blocks: list[Json] = []
        for kind, run in itertools.groupby(events, type):
            if kind is Reasoning:
                text = "".join(event.text for event in run if isinstance(event, Reasoning))
                shown, signature = ("", _signature(text)) if self._hides else (text, "")
                blocks.append({"type": "thinking", "thinking": shown, "signature": signature})
            elif kind is str:
                blocks.append({"type": "text", "text": "".join(map(str, run))})
            else:
                blocks += [_tool_use(e.name, e.arguments) for e in run if isinstance(e, ToolCall)]
        return {**self._head, "content": blocks, **_ending(end), "usage": _usage(usage)}

    def begin(self, usage: Usage) -> str:
        unknown: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        counts = {"input_tokens": usage.prompt_tokens, "output_tokens": 0}
        return named_event("message_start", message={**self._head, **unknown, "usage": counts})

    def stream_event(self, choice: int, event: Event, usage: Usage) -> str:
        match event:
            case str():
                return self._start({"type": "text", "text": ""}) + self._delta("text", text=event)
            case Reasoning(text):
                start = self._start({"type": "thinking", "thinking": "", "signature": ""})
                if not self._hides:
                    return start + self._delta("thinking", thinking=text)
                self._hidden.append(text)
                return start
            case CallBegun(name):
                return self._start(_tool_use(name, {}))
            case ArgumentsPiece(text):
                return self._delta("input_json", partial_json=text)
            case End():
                ending = named_event("message_delta", delta=_ending(event), usage=_usage(usage))
                return self._close() + ending + named_event("message_stop")
            case _:  # the end of a call
                return self._close()

    def _start(self, block: Json) -> str:
        if self._open == block["type"]:
            return ""
        closing, self._open = self._close(), block["type"]
        return closing + named_event("content_block_start", index=self._blocks, content_block=block)

    def _delta(self, kind: str, **fields: str) -> str:
        delta = {"type": f"{kind}_delta", **fields}
        return named_event("content_block_delta", index=self._blocks, delta=delta)

    def _close(self) -> str:
        if self._open is None:
            return ""
        thought = "".join(self._hidden)
        events = thought and self._delta("signature", signature=_signature(thought))
        events += named_event("content_block_stop", index=self._blocks)
        self._open, self._hidden = None, []
        self._blocks += 1
        return events

    def keep_alive(self) -> str:
        return named_event("ping")

    def fail(self, error: ApiError) -> str:
        return named_event("error", error=error_body(error)["error"])


def _system(body: Fields, history: History) -> list[Json]:
    texts = (history.text_of(part) or "" for part in parts(body, "system"))
    kept = (text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)
    content = "\n\n".join(filter(None, kept))
    return [{"role": "system", "content": content}] if content else []


def _read_message(fields: Fields, history: History, tools: Tools) -> None:
    """Templates want each tool result as a message of its own."""
    role = fields.choice("role", "user", "assistant", "system")
    if "content" not in fields and fields.strict:
        refuse(fields.path("content"), "is required")
    texts, thoughts, calls = [], [], []
    has_results = False
    listed = parts(fields, "content")
    if role == "user" and (asked := [p for p in listed if p.peek("type") != "tool_result"]):
        history.set_question(asked)
    for part in listed:
        match part.peek("type"), role:
            case "thinking", "assistant":
                thoughts.append(_thought(part))
            case "redacted_thinking", _:
                pass
            case "tool_use", "assistant":
                calls.append(tool_call(part, part.get("id", str), "input"))
            case "tool_result", _:
                failed = "Error: " if part.get("is_error", bool) else ""
                call_id = part.get("tool_use_id", str)
                history.add("tool", failed + history.text(part, "content"), tool_call_id=call_id)
                has_results = True
            case "tool_addition", _:
                if "definition" in (tool := part.child("tool")):
                    tool = tool.child("definition")
                    tools.withdrawn.discard(str(tool.peek("name")))
                    tools.add_anthropic(tool)
                    tools.repeats = True
                else:
                    tools.withdrawn.discard(str(tool.peek("name")))
            case "tool_removal", _:
                tools.withdrawn.add(str(part.child("tool").peek("name")))
            case _:
                if (text := history.text_of(part)) is not None:
                    texts.append(text)
    if texts or calls or thoughts or not (has_results or role == "system"):
        reasoning = "\n\n".join(thoughts)
        history.add(role, "\n\n".join(texts), tool_calls=calls, reasoning_content=reasoning)
