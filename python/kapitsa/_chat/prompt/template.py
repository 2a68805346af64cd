"""Renders a conversation and its tools with a chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._chat.prompt.history import (
    SYSTEM,
    USER,
    Capabilities,
    Message,
    checked_message,
    with_instructions,
)
from kapitsa._chat.prompt.sandbox import LimitError, Sandbox
from kapitsa._chat.reply.formats import GENERIC_FORM, PHI_FORM, ReplyFormat
from kapitsa._chat.reply.forms.harmony import ANALYSIS
from kapitsa._chat.tools import (
    Tool,
    ToolCall,
    alternatives,
    as_json,
    properties_of,
    required_of,
    values_of,
)

if TYPE_CHECKING:
    from kapitsa._chat.prompt.tokenizer import SpecialTokens

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")  # its template prints any word
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "probepattern"}},
}
_PROBE_TOOLS = [Tool("probetool", ".", _PROBE_SCHEMA).for_template()]
_REMINDER = "When you need a tool, respond only with a call, written like this:"
_MOST_PARTS = 200  # of a schema with its references written out
_MOST_DEPTH = 6
_SHOWN = {"type", "description", "enum", "const", "properties", "required", "items"}
_MINOR = {"title", "$schema", "$defs", "definitions", "additionalProperties"}
_HIDDEN_NAMES = {"type", "description", "properties", "required", "nullable"}  # by some templates


def with_tool_template(usual: str | None, for_tools: str | None) -> str | None:
    """One template in place of a checkpoint's `default` and `tool_use`."""
    if not (usual and for_tools):
        return usual or for_tools
    first, second = (source.removesuffix("\n") for source in (for_tools, usual))
    return f"{{% if tools +%}}{first}{{%+ else +%}}{second}{{%+ endif %}}"


def _failure(error: Exception) -> KapitsaError:
    return KapitsaError(f"the model's chat template failed: {one_line(error)}")


class ChatTemplate:
    """A template is a program, and can fail in any way."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.now: datetime | None = None  # what it is told in place of the clock's time
        self._sandbox = Sandbox(source)
        self._special_tokens = special_tokens
        self.reply_format = ReplyFormat.of(source)
        self.tags = set(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", source))  # that it may write
        self._knows_developer = re.search("['\"]developer['\"]", source) is not None
        self._plain = Capabilities(self._run, {}, self.reply_format.calls)
        self._with_tools = Capabilities(self._run, {"tools": _PROBE_TOOLS}, self.reply_format.calls)

    @cached_property
    def _variables(self) -> set[str]:
        try:
            return self._sandbox.variables()
        except Exception as error:
            raise _failure(error) from None

    @cached_property
    def option_names(self) -> set[str]:
        """The variables that a caller may set."""
        ours = {"enable_thinking"} if self._switch_is_thinking else set()
        return (self._variables | ours) - {"messages", "tools", *self._special_tokens}

    @cached_property
    def _switch_is_thinking(self) -> bool:
        """Some templates have that name for `enable_thinking`."""
        switches = self._variables & {"thinking", "enable_thinking"}
        return switches == {"thinking"} and self.reply_format.reasoning is not None

    def nearest_effort(self, effort: object) -> object:
        """The `reasoning_effort` that it takes; of two as near, the higher. None for a word that it
        refuses and that is no level."""
        if effort not in _EFFORTS:
            return effort if self._takes_effort(effort) else None
        wanted = _EFFORTS.index(str(effort))
        ranked = sorted(self._efforts, key=lambda level: -abs(_EFFORTS.index(level) - wanted))
        return ranked[-1] if ranked else None

    def _takes_effort(self, effort: object) -> bool:
        text = self._plain.text_of([USER], reasoning_effort=effort, enable_thinking=True)
        return text is not None

    @cached_property
    def _efforts(self) -> Sequence[str]:
        if self.reply_format.reasoning == ANALYSIS:
            return _HARMONY_EFFORTS
        return [effort for effort in _EFFORTS if self._takes_effort(effort)]

    def render(
        self,
        messages: Sequence[object],
        options: Mapping[str, object],
        tools: Sequence[Tool] = (),
        special: "SpecialTokens | None" = None,
    ) -> str:
        """The conversation, ending where the assistant's next turn begins. With `special`, the
        names of special tokens are marked in all that comes from the caller."""
        checked = [checked_message(f"messages[{at}]", item) for at, item in enumerate(messages)]
        for name, value in options.items():
            never_thinks = (
                name == "enable_thinking" and not value and not self.reply_format.reasoning
            )
            if name not in self.option_names and not never_thinks:
                raise KapitsaError(f"the model's chat template has no option {name}")
        if "enable_thinking" in options and self._switch_is_thinking:
            options = {"thinking": options["enable_thinking"], **options}
        if not self._knows_developer:
            checked = [m | {"role": "system"} if m["role"] == "developer" else m for m in checked]
        if special is None:
            text = self._run(*self._prepared(checked, options, tools))
        else:
            text = self._run_marked(checked, options, tools, special)
        return checks.text("the conversation", text)

    def _run_marked(
        self,
        messages: list[Message],
        options: Mapping[str, object],
        tools: Sequence[Tool],
        special: "SpecialTokens",
    ) -> str:
        """No part of a mark gets into an error, or into the prompt as text."""
        options = {"strftime_now": (self.now or datetime.now()).strftime, **options}
        given = [messages, options, {"": [list(astuple(tool)) for tool in tools]}]

        def run(marker: "SpecialTokens", marked: list[Any]) -> str:
            """It is repaired once it is marked, since the tags that a repair adds are real."""
            prepared = self._prepared(marked[0], marked[1], [Tool(*tool) for tool in marked[2][""]])
            return self._run(*prepared, marker.seal).replace(marker.mark, special.mark)

        first, second = special.stand_ins()
        marked = list(map(first.escape, given))
        try:
            text = run(first, marked)
            if marked == given and special.mark not in text:
                return text
            if text == run(second, list(map(second.escape, given))):
                return text
        except KapitsaError as error:
            if isinstance(error.__context__, LimitError):
                raise
        self._run(*self._prepared(messages, options, tools))  # whose error quotes the text as given
        raise KapitsaError(
            "the model's chat template takes apart text that holds the name of a special token"
        )

    def _prepared(
        self, messages: list[Message], options: Mapping[str, object], tools: Sequence[Tool]
    ) -> tuple[list[Message], Mapping[str, object]]:
        """With tools, the model is always taught the form in which its calls will be read."""
        if not tools:
            return self._plain.repaired(messages, own_calls=True), options
        form, listed = self.reply_format.calls, [tool.for_template() for tool in tools]
        if "tools" in self._variables and form is not GENERIC_FORM and self._shown:
            if (
                "probepattern" not in self._shown
                or self._plain.text_of([USER], tools=listed) is None
            ):
                listed = [_simplified(tool).for_template() for tool in tools]
            if messages[0]["role"] == "system" and self._system_hides_form:
                example = form.write([ToolCall("NAME", {"KEY": "VALUE"})])
                messages = with_instructions(messages, f"{_REMINDER} {example}")
            return self._with_tools.repaired(messages, own_calls=True), {**options, "tools": listed}
        if form is PHI_FORM:  # whose template looks for them in the system message
            first, *others = with_instructions(messages, "")
            messages = [first | {"tools": as_json([tool["function"] for tool in listed])}, *others]
        else:
            messages = with_instructions(messages, _instructions(listed))
        return self._plain.repaired(messages, own_calls=form is not GENERIC_FORM), options

    @cached_property
    def _shown(self) -> str:
        """The prompt for a tool, if the template shows it at all."""
        text = self._with_tools.text_of([USER]) or ""
        return text if "probetool" in text else ""

    @cached_property
    def _system_hides_form(self) -> bool:
        """Some templates explain calls only in their default system message."""
        opening = self.reply_format.calls.opening
        text = self._with_tools.text_of([SYSTEM, USER])
        return opening in self._shown and text is not None and opening not in text

    def _run(
        self,
        messages: list[Message],
        options: Mapping[str, object],
        seal: Callable[[str], str] = str,
    ) -> str:
        usual: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        usual["strftime_now"] = (self.now or datetime.now()).strftime
        variables = {**usual, **self._special_tokens, **options, "messages": messages}
        try:
            try:
                return self._sandbox.render(variables, seal)
            except TypeError:  # as from a loop over tools, in a template that counts on having some
                if variables["tools"] is not None:
                    raise
                return self._sandbox.render(variables | {"tools": []}, seal)
        except Exception as error:
            raise _failure(error) from None


def _instructions(tools: Sequence[object]) -> str:
    """The generic form. Most models have met these tags in training."""
    listed = "\n".join(map(as_json, tools))
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        "To call one, write its name and arguments as JSON between tags, exactly like this:\n"
        '<tool_call>\n{"name": "NAME", "arguments": {"KEY": "VALUE"}}\n</tool_call>\n'
        "Then stop, and you will be given its result. If you need no tool, just answer."
    )


def _simplified(tool: Tool) -> Tool:
    """For a template that words a schema itself, and knows only a plain one. If that loses
    anything, the description gets the whole schema."""
    plain = _Simplifier(tool.schema)
    schema = {"properties": {}, **plain.of(tool.schema, 0), "type": "object"}
    whole = f"The JSON schema of its arguments: {as_json(tool.schema)}" if plain.lossy else ""
    return replace(tool, description=f"{tool.description or ''} {whole}".strip(), schema=schema)


class _Simplifier:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._parts = 0
        self.lossy = False

    def of(self, schema: Any, depth: int) -> dict[str, Any]:
        self._parts += 1
        if self._parts > _MOST_PARTS or depth > _MOST_DEPTH:
            self.lossy = True
            return {"type": "object"}
        kinds = [k for k in alternatives([schema], self._root) if k.get("type") != "null"]
        self.lossy |= len(kinds) != 1
        kind = kinds[-1] if kinds else {}
        self.lossy |= bool(kind.keys() - _SHOWN - _MINOR)
        named = kind.get("type", "object" if "properties" in kind else "string")
        types = [t for t in (named if isinstance(named, list) else [named]) if t != "null"]
        self.lossy |= len(types) != 1
        plain: dict[str, Any] = {"type": str(types[0]) if types else "string"}
        for source in (kind, schema):
            if isinstance(source, dict) and isinstance(source.get("description"), str):
                plain["description"] = source["description"]
        if values := values_of(kind):
            words = [value for value in values if isinstance(value, str)]
            plain |= {"enum": words} if words else {}
            self.lossy |= words != values
        if plain["type"] == "array" and "items" in kind:
            plain["items"] = self.of(kind["items"], depth + 1)
        if plain["type"] == "object":
            properties = properties_of(kind)
            plain["properties"] = {key: self.of(v, depth + 1) for key, v in properties.items()}
            plain["required"] = [key for key in properties if key in required_of(kind)]
            self.lossy |= bool(properties.keys() & _HIDDEN_NAMES)
            self.lossy |= isinstance(kind.get("additionalProperties"), dict)
        return plain
