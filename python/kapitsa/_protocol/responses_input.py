"""The items that a request to OpenAI's responses holds, as messages."""

from kapitsa._protocol.conversation import History, Tools, custom_call, tool_call
from kapitsa._protocol.fields import Fields, Json, checked, refuse

STATELESS = "this server keeps no responses, so send the whole history as input"

_NOT_STORED = "refers to a stored item, which a client sends whole if its store is false"
_LOST_ITEM = "[An earlier message or call was left out here: it is no longer available.]"


def read_input(body: Fields, tools: Tools) -> list[Json]:
    history = History()
    if instructions := history.text(body, "instructions"):
        history.add("system", instructions)
    if "input" not in body:
        refuse("input", "is required")
    if isinstance(body.peek("input"), str):
        history.add("user", body.take("input"))
    items = body.children("input")
    if items and _type_of(items[-1]) == "item_reference":  # the reply would be to nothing
        refuse(items[-1].name, f"refers to a stored item: {STATELESS}")
    for item in items:
        _read_item(item, history, tools)
    for message in history.messages:
        for key in ("content", "reasoning_content"):
            if isinstance(message.get(key), list):
                message[key] = "\n\n".join(message[key])
    return history.finished("input")


def _type_of(item: Fields) -> str:
    usual = "item_reference" if item.rest().keys() == {"id"} else "message"
    return checked(item.path("type"), item.peek("type") or usual, str)


def _read_item(item: Fields, history: History, tools: Tools) -> None:
    match kind := _type_of(item):
        case "message":
            role = item.choice("role", "user", "assistant", "system", "developer")
            text = history.text(item, "content", role=role)
            if role == "assistant":
                _add_to_turn(history, "content", text)
            else:
                history.add(role, text)
        case "reasoning":
            thought = history.text(item, "content") or history.text(item, "summary")
            _add_to_turn(history, "reasoning_content", thought)
        case "function_call" | "custom_tool_call":
            call_id, namespace = item.get("call_id", str), item.get("namespace", str)
            if kind == "function_call":
                call = tool_call(item, call_id, "arguments", namespace)
            else:
                call = custom_call(item, call_id, namespace)
            _turn(history).setdefault("tool_calls", []).append(call)
        case "function_call_output" | "custom_tool_call_output":
            history.add("tool", history.text(item, "output"), tool_call_id=item.get("call_id", str))
        case "tool_search_call":
            item.setdefault("name", "tool_search")
            call = tool_call(item, item.get("call_id", str), "arguments")
            _turn(history).setdefault("tool_calls", []).append(call)
        case "additional_tools" | "tool_search_output":
            tools.repeats = True
            names = [name for tool in item.children("tools") for name in tools.add_openai(tool)]
            if kind == "tool_search_output":
                found = (
                    f"These tools can now be called: {', '.join(names)}" if names else "None found."
                )
                history.add("tool", found, tool_call_id=item.get("call_id", str))
        case "item_reference":
            item.warn(item.name, _NOT_STORED, "replaced by a note")
            if not (item.get("id", str) or "").startswith("rs_"):  # reasoning can be done without
                _add_to_turn(history, "content", _LOST_ITEM)
        case _:  # such as the work of another server's hosted tools
            item.ignore("status", "role", *["result"] * (kind == "image_generation_call"))
            if (said := history.text_of(item)) and kind.endswith("_call"):
                _add_to_turn(history, "content", said)
            elif said:
                if kind.startswith("input_"):  # a part of a message, by itself
                    history.add_to_question(item)
                history.add("user", said)


def _turn(history: History) -> Json:
    """One turn of the assistant's comes as several items."""
    if not history.messages or history.messages[-1]["role"] != "assistant":
        history.add("assistant", "")
    return history.messages[-1]


def _add_to_turn(history: History, key: str, text: str) -> None:
    """To a list that is joined once, at the end, since a turn may have very many items."""
    if text:
        turn = _turn(history)
        turn[key] = turn.get(key) or []
        turn[key].append(text)
