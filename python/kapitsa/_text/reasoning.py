"""Separates a reply's reasoning from its answer, as the text streams."""

from dataclasses import dataclass

from kapitsa._text.tags import Tags, begun


@dataclass(frozen=True)
class ReasoningStart:
    """Where a prompt leaves a model that may reason."""

    tags: Tags
    opened: bool  # the template has written the opening tag
    closed: bool  # it has written an empty block, to turn reasoning off

    @classmethod
    def after(cls, prompt: str, tags: Tags) -> "ReasoningStart":
        return cls(tags, prompt.rstrip().endswith(tags.open), prompt.rstrip().endswith(tags.close))


class ReasoningSplitter:
    """The result is the same however the text is cut into pieces.

    Only a block at the very start is reasoning, so an answer may quote the tags. Neither part
    keeps the white space next to them.
    """

    def __init__(self, start: ReasoningStart | None) -> None:
        """With None, everything is the answer."""
        self._held = ""
        self._open, self._close = start.tags if start else ("", "")
        self._state = "answer" if start is None else "opened" if start.opened else "start"

    def feed(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        rest, self._held = self._held + text, ""
        reasoning = ""
        if self._state == "start":
            if rest.lstrip().startswith(self._open):
                self._state, rest = "opened", rest.lstrip().removeprefix(self._open)
            elif final or not self._open.startswith(rest.lstrip()):
                self._state = "answer"
            else:
                self._held = rest
        if self._state == "opened" and (rest := rest.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, closed, rest = rest.partition(self._close)
            if closed:
                self._state, reasoning = "closed", reasoning.rstrip()
            else:
                reasoning = self._hold_back(reasoning, final)
        if self._state == "closed" and (rest := rest.lstrip("\n")):
            self._state = "answer"
        return reasoning, rest if self._state == "answer" else ""

    def _hold_back(self, reasoning: str, final: bool) -> str:
        """Keeps what may be the start of the closing tag, and the white space before it."""
        safe = reasoning[
            : len(reasoning) - (0 if final else begun(self._close, reasoning))
        ].rstrip()
        self._held = reasoning[len(safe) :]
        return safe
