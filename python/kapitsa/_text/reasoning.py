"""Separates a reply's reasoning from its answer, as the text streams."""

from kapitsa._text.tags import THINK_CLOSE, THINK_OPEN, begun


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK_OPEN)


class ReasoningSplitter:
    """The result is the same however the text is cut into pieces.

    Only a block at the very start is reasoning, so an answer may quote the tags. Neither part
    keeps the white space next to them.
    """

    def __init__(self, prompt: str | None) -> None:
        """`prompt` is the rendered conversation, which may have opened the block already. With
        None, everything is the answer."""
        self._held = ""
        if prompt is None:
            self._state = "answer"
        else:
            self._state = "opened" if opens_reasoning(prompt) else "start"

    def feed(self, text: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        rest, self._held = self._held + text, ""
        reasoning = ""
        if self._state == "start":
            if rest.lstrip().startswith(THINK_OPEN):
                self._state, rest = "opened", rest.lstrip().removeprefix(THINK_OPEN)
            elif final or not THINK_OPEN.startswith(rest.lstrip()):
                self._state = "answer"
            else:
                self._held = rest
        if self._state == "opened" and (rest := rest.lstrip()):
            self._state = "reasoning"
        if self._state == "reasoning":
            reasoning, closed, rest = rest.partition(THINK_CLOSE)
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
            : len(reasoning) - (0 if final else begun(THINK_CLOSE, reasoning))
        ].rstrip()
        self._held = reasoning[len(safe) :]
        return safe
