"""The items that a request to OpenAI's responses holds, as messages."""

from kapitsa._server.exchange import Json
from kapitsa._server.fields import Fields, refuse
from kapitsa._server.history import History, custom_call, tool_call
from kapitsa._server.toolbox import Toolbox

STATELESS = "this server keeps no responses, so send the whole history as input"


def read_input(body: Fields, toolbox: Toolbox) -> list[Json]:
    history = History()
    if instructions := history.text(body, "instructions"):
        history.add("system", instructions)
    if "input" not in body:
        refuse("input", "is required")
    if isinstance(body.peek("input"), str):
        history.add("user", body.take("input"))
    for item in body.children("input"):
        _read_item(item, history, toolbox)
    for message in history.messages:
        for key in ("content", "reasoning_content"):
            if isinstance(message.get(key), list):
                message[key] = "\n\n".join(message[key])
    return history.finished("input")


def _read_item(item: Fields, history: History, toolbox: Toolbox) -> None:
    usual = "item_reference" if item.rest().keys() == {"id"} else "message"
    match kind := item.get("type", str) or usual:
        case "message":
            role = item.choice("role", "user", "assistant", "system", "developer")
            text = history.text(item, "content")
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
        case "additional_tools":
            toolbox.repeats = True
            for tool in item.children("tools"):
                toolbox.add_openai(tool)
        case "item_reference":
            refuse(item.name, f"refers to a stored item: {STATELESS}")
        case _:  # such as the work of another server's hosted tools
            item.ignore("status", "role", *["result"] * (kind == "image_generation_call"))
            item.offer("type", kind)
            if (found := history.text_of(item)) and kind.endswith("_call"):
                _add_to_turn(history, "content", found)
            elif found:
                history.add("user", found)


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
