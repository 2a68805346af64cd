"""OpenAI's chat completions."""

from collections import Counter
from collections.abc import Sequence

from kapitsa._chat.reply.tool_calls import ArgumentsPiece, CallBegun, ToolCall, as_json
from kapitsa._protocol import options
from kapitsa._protocol.conversation import History, custom_call, tool_call
from kapitsa._protocol.custom_tools import CustomCall
from kapitsa._protocol.endpoint import (
    ApiRequest,
    Event,
    Json,
    Reasoning,
    Scores,
    Usage,
    new_id,
)
from kapitsa._protocol.fields import Fields, refuse
from kapitsa._protocol.openai_api import Completion
from kapitsa._protocol.toolbox import Toolbox


class Chat(Completion):
    _ID_PREFIX, _WHOLE, _CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def read(self, body: Fields) -> ApiRequest:
        self._calls: Counter[int] = Counter()  # in each choice so far
        history = History()
        if not body.tolerance.strict and (system := history.text(body, "system")):
            history.add("system", system)
        for fields in body.children("messages"):
            _read_message(fields, history)
        opening = _opening(body, history)
        if (limit := body.take("max_completion_tokens")) is not None:
            body.ignore("max_tokens")
            body.offer("max_tokens", limit)
        messages = history.finished("messages")
        request = options.start_request(body, [messages])
        request.opening = opening
        options.read_choices(body, request)
        options.read_logprobs(body, request)
        body.only("modalities", ["text"])
        body.only("echo", False)
        body.only("function_call", "none", "auto")
        body.lacking("verbosity", "medium")

        toolbox = Toolbox()
        for fields in body.children("tools"):
            toolbox.add_openai(fields)
        toolbox.choose_openai(body, request)
        options.read_format(body.child("response_format"), request)
        if not body.tolerance.strict and isinstance(body.peek("reasoning"), dict):
            options.read_reasoning(body, request)
        options.set_effort(request, body.get("reasoning_effort", str))
        options.read_thinking(body, request)
        return request

    def begin(self, usage: Usage) -> str:
        first = {"delta": {"role": "assistant", "content": ""}}
        return "".join(self._delta(index, first) for index in range(self.request.n))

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
        body.only("add_generation_prompt", True)
        return ""
    body.ignore("add_generation_prompt")
    count, opening = len(history.messages), history.take_opening()
    if len(history.messages) == count:
        refuse("continue_final_message", "needs a last message from the assistant, without calls")
    return opening


def _read_message(fields: Fields, history: History) -> None:
    """Clients send back whatever they or other servers have added, so other keys are let be."""
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool", "function")
    if role != "assistant" and "content" not in fields and fields.tolerance.strict:
        refuse(fields.path("content"), "is required")
    calls = [_earlier_call(call) for call in fields.children("tool_calls")]
    if "function_call" in fields:
        calls.append(tool_call(fields.child("function_call"), None, "arguments"))
    reasoning = [fields.take(key) for key in ("reasoning_content", "reasoning", "thinking")]
    texts = [history.text(fields, "content", "\n", role), fields.get("refusal", str)]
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
