"""Separates a reply's reasoning from its answer, as the text streams."""

from dataclasses import dataclass

from kapitsa._chat.reply.forms.harmony import ANALYSIS, ChannelSplitter
from kapitsa._chat.reply.tags import Tags, begun
from kapitsa._chat.reply.tool_calls import CallFormat, Schemas, are_calls


@dataclass(frozen=True)
class ReasoningStart:
    """Where a prompt leaves a model that may reason."""

    tags: Tags
    opened: bool  # the template has written the opening tag
    closed: bool  # it has written an empty block, to turn reasoning off
    tools: tuple[CallFormat, Schemas] | None = None  # if the reply's calls will be parsed
    answer: Tags | None = None  # which the model may put around its answer after the block

    @classmethod
    def after(
        cls,
        prompt: str,
        tags: Tags,
        tools: tuple[CallFormat, Schemas] | None = None,
        answer: Tags | None = None,
    ) -> "ReasoningStart":
        end = prompt.rstrip()
        return cls(tags, end.endswith(tags.open), end.endswith(tags.close), tools, answer)


def splitter_for(start: ReasoningStart | None) -> "ReasoningSplitter | ChannelSplitter":
    return ChannelSplitter() if start and start.tags == ANALYSIS else ReasoningSplitter(start)


def _read_opening(text: str, tag: str, final: bool, otherwise: str) -> tuple[str, str]:
    """A reader's next state, and its text: "opened" and what follows the tag, "start" while the tag
    may still come, or else `otherwise`."""
    start = text.lstrip()
    if start.startswith(tag):
        return "opened", start.removeprefix(tag)
    return "start" if tag.startswith(start) and not final else otherwise, text


class ReasoningSplitter:
    """The result is the same however the text is cut into pieces.

    Only a block at the very start is reasoning, so an answer may quote the tags. Neither part
    keeps the white space next to them. If a model ends its reply with calls and has forgotten to
    close the block, they are its answer.
    """

    def __init__(self, start: ReasoningStart | None) -> None:
        """With None, everything is the answer."""
        self._held = ""
        self._tools = start.tools if start else None
        self._open, self._close = start.tags if start else ("", "")
        self._state = "answer" if start is None else "opened" if start.opened else "start"
        self._answer_tags = start.answer if start else None
        self._unwrapper: _Unwrapper | None = None

    def feed(self, text: str, final: bool = False, cut: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain. `cut` says that the model did not end
        the text itself."""
        rest, self._held = self._held + text, ""
        reasoning = ""
        if self._state == "start":
            self._state, rest = _read_opening(rest, self._open, final, "answer")
        if self._state == "start":
            self._held = rest
        if self._state == "opened" and (rest := rest.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, closed, rest = rest.partition(self._close)
            if closed:
                self._state, reasoning = "closed", reasoning.rstrip()
                self._unwrapper = self._answer_tags and _Unwrapper(self._answer_tags)
            elif final and not cut and (calls := self._last_calls(reasoning)):
                return reasoning.removesuffix(calls).rstrip(), calls
            else:
                reasoning = self._hold_back(reasoning, final)
        if self._state == "closed" and (rest := rest.lstrip("\n")):
            self._state = "answer"
        answer = rest if self._state == "answer" else ""
        return reasoning, self._unwrapper.feed(answer, final) if self._unwrapper else answer

    def _last_calls(self, reasoning: str) -> str:
        if self._tools is None or (at := reasoning.find(self._tools[0].opening)) < 0:
            return ""
        return reasoning[at:] if are_calls(reasoning[at:], *self._tools) else ""

    def _hold_back(self, reasoning: str, final: bool) -> str:
        """Keeps what may be calls or the start of the closing tag, and the white space before."""
        end = len(reasoning) - (0 if final else begun(self._close, reasoning))
        if self._tools is not None and not final:
            opening = self._tools[0].opening
            at = reasoning.find(opening)
            end = min(end, len(reasoning) - begun(opening, reasoning) if at < 0 else at)
        safe = reasoning[:end].rstrip()
        self._held = reasoning[len(safe) :]
        return safe


class _Unwrapper:
    """Takes off an opening tag at the very start of an answer, and its closing tag at the end."""

    def __init__(self, tags: Tags) -> None:
        self._open, self._close = tags
        self._state = "start"
        self._held = ""

    def feed(self, text: str, final: bool) -> str:
        rest, self._held = self._held + text, ""
        if self._state == "start":
            self._state, rest = _read_opening(rest, self._open, final, "bare")
        if self._state == "start":
            self._held, rest = rest, ""
        if self._state == "opened" and (rest := rest.lstrip("\n")):
            self._state = "inside"
        if self._state != "inside":
            return rest
        if rest.rstrip().endswith(self._close):
            safe = rest.rstrip().removesuffix(self._close).rstrip()
        else:
            safe = rest if final else rest[: len(rest) - begun(self._close, rest)].rstrip()
        self._held = rest[len(safe) :]
        return safe
