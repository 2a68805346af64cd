"""Renders a conversation and its tools with a chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from datetime import datetime
from functools import cached_property
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._chat.prompt import declarations, history
from kapitsa._chat.prompt.fitting import SYSTEM, USER, Fitting
from kapitsa._chat.prompt.messages import Message, checked_message
from kapitsa._chat.prompt.sandbox import LimitError, Sandbox
from kapitsa._chat.prompt.special_tokens import SpecialTokens
from kapitsa._chat.prompt.template_process import NO_MARKING, Marking
from kapitsa._chat.reply.formats import GENERIC_CALLS, SYSTEM_LISTED_CALLS, ReplyFormat
from kapitsa._chat.reply.forms.harmony import ANALYSIS
from kapitsa._chat.reply.tool_calls import Tool, as_json, declared

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")  # its template prints any word
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string", "pattern": "probepattern"}},
}
_PROBE_TOOLS = [Tool("probetool", ".", _PROBE_SCHEMA, False).for_template()]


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
        self._plain = Fitting(self._run, {}, self.reply_format.calls)
        self._with_tools = Fitting(self._run, {"tools": _PROBE_TOOLS}, self.reply_format.calls)

    @cached_property
    def _variables(self) -> set[str]:
        try:
            return self._sandbox.variables()
        except Exception as error:
            raise _failure(error) from None

    @cached_property
    def option_names(self) -> set[str]:
        """What a caller may set: the variables that it reads, and tools."""
        ours = {"tools", "enable_thinking"} if self._switch_is_thinking else {"tools"}
        return (self._variables | ours) - {"messages", *self._special_tokens}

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
        special: SpecialTokens | None = None,
    ) -> str:
        """The conversation, ending where the assistant's next turn begins. With `special`, the
        names of special tokens are marked in all that comes from the caller.

        Tools reach any template that reads them, as they are. But if they are Declarations, the
        model is always taught `reply_format.calls`, and their schemas are fitted to the template.
        """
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
            return checks.text("the conversation", self._run(*self._fitted(checked, dict(options))))
        text = self._run_marked(checked, options, special)
        return checks.text("the conversation", text)

    def _run_marked(
        self, messages: list[Message], options: Mapping[str, object], special: SpecialTokens
    ) -> str:
        """No part of a mark gets into an error, or into the prompt as text."""
        options = {"strftime_now": (self.now or datetime.now()).strftime, **options}

        def run(marker: SpecialTokens, marked: list[Any]) -> str:
            """It is fitted once it is marked, since the tags that fitting adds are real."""
            tools = [Tool(*marker.escape(astuple(t))) for t in declared(options.get("tools"))]
            ours = {"tools": [tool.for_template() for tool in tools]} if tools else {}
            text = self._run(*self._fitted(marked[0], marked[1] | ours), marker.marking)
            return text.replace(marker.mark, special.mark)

        first, second = special.stand_ins()
        marked = [first.escape(messages), first.escape(options)]
        try:
            text = run(first, marked)
            if marked == [messages, options] and special.mark not in text:
                return text
            if text == run(second, [second.escape(messages), second.escape(options)]):
                return text
        except KapitsaError as error:
            if isinstance(error.__context__, LimitError):
                raise
        self._run(
            *self._fitted(messages, dict(options))
        )  # whose error quotes the text as it was given
        raise KapitsaError(
            "the model's chat template takes apart text that holds the name of a special token"
        )

    def _fitted(
        self, messages: list[Message], options: dict[str, Any]
    ) -> tuple[list[Message], dict[str, Any]]:
        if not (tools := options.get("tools")):
            return self._plain.fitted(messages, own_calls=True), options
        form = self.reply_format.calls
        ours = declared(tools)
        if "tools" in self._variables and not (ours and (form is GENERIC_CALLS or not self._shown)):
            options["tools"] = self._fitted_tools(ours) if ours else tools
            if ours and messages[0]["role"] == "system" and self._system_hides_form:
                messages = history.with_instructions(messages, declarations.reminder(form))
            return self._with_tools.fitted(messages, own_calls=True), options
        del options["tools"]
        listed = _plain_list(tools)
        if form is SYSTEM_LISTED_CALLS:  # whose template looks for them in the system message
            first, *others = history.with_instructions(messages, "")
            functions = [tool.get("function", tool) for tool in listed]
            messages = [first | {"tools": as_json(functions)}, *others]
        else:
            messages = history.with_instructions(messages, declarations.instructions(listed))
        return self._plain.fitted(messages, own_calls=form is not GENERIC_CALLS), options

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

    def _fitted_tools(self, tools: Sequence[Tool]) -> Sequence[dict[str, Any]]:
        whole = [tool.for_template() for tool in tools]
        if "probepattern" in self._shown and self._plain.text_of([USER], tools=whole) is not None:
            return whole
        return [declarations.simplified(tool).for_template() for tool in tools]

    def _run(
        self,
        messages: list[Message],
        options: Mapping[str, object],
        marking: Marking = NO_MARKING,
    ) -> str:
        usual: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        usual["strftime_now"] = (self.now or datetime.now()).strftime
        variables = {**usual, **self._special_tokens, **options, "messages": messages}
        try:
            try:
                return self._sandbox.render(variables, marking)
            except TypeError:  # as from a loop over tools, in a template that counts on having some
                if variables["tools"] is not None:
                    raise
                return self._sandbox.render(variables | {"tools": []}, marking)
        except Exception as error:
            raise _failure(error) from None


def _plain_list(tools: object) -> list[dict[str, Any]]:
    listed = checks.items("tools", tools)
    try:
        json.dumps(listed)
    except (TypeError, ValueError, RecursionError):
        raise checks.wrong_type("tools", "made of JSON values", tools) from None
    if not all(isinstance(tool, dict) for tool in listed):
        raise checks.wrong_type("tools", "a list of dicts", tools)
    return listed
