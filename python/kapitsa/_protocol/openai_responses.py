"""OpenAI's responses."""

import itertools
import time
from collections.abc import Iterator, Sequence

from kapitsa import Logprob
from kapitsa._chat.reply.parser import ArgumentsPiece, CallBegun, CallDropped, Reasoning
from kapitsa._chat.tools import ToolCall
from kapitsa._protocol.conversation import Tools
from kapitsa._protocol.custom_tools import CustomCall, InputPiece
from kapitsa._protocol.endpoint import (
    End,
    Endpoint,
    Event,
    Scores,
    Served,
    Usage,
    named_event,
    new_id,
)
from kapitsa._protocol.fields import ApiError, Fields, Json, refuse
from kapitsa._protocol.openai_chat import HARMLESS, error_body
from kapitsa._protocol.responses_input import STATELESS, read_input

# What a response repeats of its request, with the values that stand for none.
_REPEATED: Json = dict.fromkeys(
    ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p")
) | {"tool_choice": "auto", "parallel_tool_calls": True, "text": {"format": {"type": "text"}}}
# For each type of item: the start of its id, and of the events that carry its text.
_ITEMS = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
}
_CALL_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}

Update = tuple[str, Json]  # an event's type after "response.", and its fields


def _usage(usage: Usage, end: End) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.tokens,
        "speculation": usage.speculation,
    }


class _Output:
    """Builds a response's items from events, and gives each change as a stream does."""

    def __init__(self, served: Served, tools: Tools) -> None:
        self.items: list[Json] = []  # those that are done
        self._served, self._tools = served, tools
        self._open: Json | None = None
        self._index = -1  # of the open item, among all that were begun
        self._texts: list[str] = []  # of the open item
        self._scores: list[Logprob] = []  # since the last message
        self._streamed = 0  # how many of those have been in a delta

    @property
    def has_withdrawn(self) -> bool:
        """After the end: whether an item was begun and never done."""
        return self._index >= len(self.items)

    def add(self, event: Event) -> Iterator[Update]:
        match event:
            case str():
                yield from self._start("message")
                yield self._delta(event)
            case Reasoning(text):
                yield from self._start("reasoning")
                yield self._delta(text)
            case Scores(entries):
                self._scores += entries
            case CallBegun("tool_search") if self._tools.searches:  # whose item comes whole
                yield from self._close()
            case CallBegun(name):
                yield from self._start("function_call", name)
            case ArgumentsPiece(text) if self._open:
                yield self._delta(text)
            case ToolCall(_, arguments):
                yield from self._close() if self._open else self._search(arguments)
            case InputPiece(name, text):
                yield from self._start("custom_tool_call", name)
                yield self._delta(text)
            case CustomCall(name, text):
                yield from self._start("custom_tool_call", name)
                if rest := text[sum(map(len, self._texts)) :]:
                    yield self._delta(rest)
                yield from self._close()
            case CallDropped() if self._open and self._open["type"] == "custom_tool_call":
                # Clients run any call that is done, and cannot tell cut text from whole.
                self._open, self._texts = None, []
            case CallDropped():
                yield from self._close("incomplete")
            case End():
                if self._index < 0:  # clients count on an item, even if all was cut off
                    yield from self._start("message")
                yield from self._close("incomplete" if event.reason == "length" else "completed")

    def _search(self, arguments: Json) -> Iterator[Update]:
        item: Json = {"id": new_id("tsc_"), "type": "tool_search_call", "call_id": new_id("call_")}
        item |= {"execution": "client", "arguments": arguments, "status": "completed"}
        self._index += 1
        yield "output_item.added", {"output_index": self._index, "item": item}
        yield "output_item.done", {"output_index": self._index, "item": item}
        self.items.append(item)

    def _start(self, kind: str, name: str = "") -> Iterator[Update]:
        if self._open is not None and self._open["type"] == kind:
            return
        yield from self._close()
        item: Json = {"id": new_id(_ITEMS[kind][0]), "type": kind, "status": "in_progress"}
        if kind in _CALL_KEYS:
            item |= {"call_id": new_id("call_"), "name": name, _CALL_KEYS[kind]: ""}
            if namespace := self._tools.namespaces.get(name):
                item |= {"name": name.removeprefix(f"{namespace}."), "namespace": namespace}
        elif kind == "message":
            item |= {"role": "assistant", "content": []}
        else:
            item |= {"summary": [], "content": []}
        self._open, self._index = item, self._index + 1
        yield "output_item.added", {"output_index": self._index, "item": item}
        if kind not in _CALL_KEYS:
            yield "content_part.added", self._place() | {"part": self._part("", [])}

    def _place(self) -> Json:
        assert self._open is not None
        place = {"item_id": self._open["id"], "output_index": self._index}
        return place | ({} if self._open["type"] in _CALL_KEYS else {"content_index": 0})

    def _part(self, text: str, scores: list[Logprob]) -> Json:
        assert self._open is not None
        if self._open["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        logprobs = _Scored(self._served, scores)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _delta(self, text: str) -> Update:
        assert self._open is not None
        self._texts.append(text)
        fields = self._place() | {"delta": text}
        if (kind := self._open["type"]) == "message":
            fields["logprobs"] = self._served.scored(self._scores[self._streamed :])
            self._streamed = len(self._scores)
        return f"{_ITEMS[kind][1]}.delta", fields

    def _close(self, status: str = "completed") -> Iterator[Update]:
        if self._open is None:
            return
        item, text = self._open | {"status": status}, "".join(self._texts)
        kind, done = item["type"], f"{_ITEMS[item['type']][1]}.done"
        if kind in _CALL_KEYS:
            item[_CALL_KEYS[kind]] = text
            yield done, self._place() | {"name": item["name"], _CALL_KEYS[kind]: text}
        else:
            item["content"] = [part := self._part(text, self._scores)]
            if kind == "message":
                self._scores, self._streamed = [], 0
            yield done, self._place() | {k: part[k] for k in ("text", "logprobs") if k in part}
            yield "content_part.done", self._place() | {"part": part}
        yield "output_item.done", {"output_index": self._index, "item": item}
        self.items.append(item)
        self._open, self._texts = None, []


class _Scored:
    """Logprobs that are worded each time that they are encoded, and never all held."""

    def __init__(self, served: Served, entries: list[Logprob]) -> None:
        self._served, self._entries = served, entries

    def __iter__(self) -> Iterator[Json]:
        return iter(self._served.scored(self._entries))


class Responses(Endpoint):
    repeats = streams_custom_input = streams_overflow = True

    def read(self, body: Fields) -> None:
        for key in ("previous_response_id", "conversation", "prompt"):
            if body.take(key):
                refuse(key, f"is not supported: {STATELESS}")
        repeated = {
            key: body.peek(key) if key in body else usual for key, usual in _REPEATED.items()
        }
        body.ignore(*HARMLESS, "client_metadata", "stream_options", "max_tool_calls")
        body.refuse_unless("background", False)
        body.refuse_unless("n", 1)
        body.ignore_if("truncation", "disabled")

        offered = body.peek("tools")
        for fields in body.children("tools"):
            self.tools.add_openai(fields)
        body.setdefault("max_tokens", body.get("max_output_tokens", int))
        self.prompts = [read_input(body, self.tools)]
        self.read_options(body)
        self.request.tools = self.tools.choose_openai(body)
        alternatives = body.get("top_logprobs", int)
        if "message.output_text.logprobs" in (body.get("include", list) or []) or alternatives:
            self.request.set("logprobs", alternatives or 0)
        text = body.child("text")
        self.read_format(body.child("response_format"))
        self.read_format(text.child("format"))
        text.ignore_if("verbosity", "medium")
        text.finish()
        self.read_reasoning(body)
        self.read_thinking(body)

        own = (None, "function", "custom", "namespace", "tool_search")
        self._head = repeated | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": self.served.name,
            "tools": [tool for tool in offered or [] if tool.get("type") in own],
            "store": False,
        }
        self._output = _Output(self.served, self.tools)
        self._numbers = itertools.count()

    def _response(self, status: str, **fields: object) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": self._output.items, **fields}

    def _ended(self, end: End, usage: Usage) -> Json:
        if end.reason == "length" or self._output.has_withdrawn:
            details = {"reason": "max_output_tokens"}
            return self._response(
                "incomplete", incomplete_details=details, usage=_usage(usage, end)
            )
        return self._response("completed", usage=_usage(usage, end))

    def _event(self, kind: str, fields: Json) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def whole(self, choices: Sequence[tuple[Sequence[Event], End]], usage: Usage) -> Json:
        [(events, end)] = choices
        for event in [*events, end]:
            list(self._output.add(event))
        return self._ended(end, usage)

    def begin(self, usage: Usage) -> str:
        created = self._event("created", {"response": self._response("in_progress")})
        return created + self.keep_alive()

    def stream_event(self, choice: int, event: Event, usage: Usage) -> str:
        text = "".join(itertools.starmap(self._event, self._output.add(event)))
        if isinstance(event, End):
            response = self._ended(event, usage)
            text += self._event(response["status"], {"response": response})
        return text

    def keep_alive(self) -> str:
        return self._event("in_progress", {"response": self._response("in_progress")})

    def fail(self, error: ApiError) -> str:
        """The SDKs raise on the first event, and Codex reads the second."""
        details = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        details |= {"message": str(error)} | ({"code": error.code} if error.code else {})
        number = next(self._numbers)
        text = named_event("error", sequence_number=number, **details, **error_body(error))
        return text + self._event("failed", {"response": self._response("failed", error=details)})
