"""What the call forms share: their interface, a cursor over text that is still arriving, and JSON.

A reader is a generator, which yields when it needs more text. So it is written like any recursive
descent parser. None goes back, so its time is linear. A grammar holds the text of a call, so its
reader repairs nothing.
"""

import io
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from kapitsa._chat.grammar.lark import Arguments, Rules, quoted
from kapitsa._chat.tools import Tool, ToolCall, as_json

T = TypeVar("T")
Reader = Generator[None, None, T]
Write = Callable[[str], object]

NAME = re.compile(r"[\w.:/-]*")
BARE_KEY = r"""[^:,{}\[\]<"\s]+( [^:,{}\[\]<"\s]+)*"""
_SPACES = re.compile(r"\s*")
_WORD = re.compile(r"[\w.+-]*")
_UP_TO_COLON = re.compile("[^:]*")
_UNESCAPED = re.compile(r'[^"\\]*')
_MOST_DEPTH = 64


class Tags(NamedTuple):
    open: str
    close: str
    label: str = ""  # a word that follows the opening tag


class MalformedError(Exception):
    """A call is cut off, or holds a value that JSON cannot."""


class Cursor:
    """A control token appears in the text by its name, and `control` tells the two apart."""

    def __init__(self, tokens: Container[str] = ()) -> None:
        self._tokens = tokens  # the tags that the model has a token for
        self._log = io.StringIO(newline="")
        self._controls: dict[int, str] = {}  # by position
        self._text, self._at = "", 0  # the latest text, and the place in it
        self.position = 0  # in all of the text
        self.starts_line = True
        self.spelled = False  # tags count in ordinary tokens too
        self.ended = False  # no more text will come
        self.cut = False  # and the model did not end it itself

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    @property
    def control(self) -> str:
        """The name of the control token at the cursor, or nothing."""
        return self._controls.get(self.position, "")

    def feed(self, text: str, is_control: bool = False) -> None:
        if is_control:
            self._controls[self._log.tell()] = text
        self._log.write(text)
        self._text, self._at = self.rest + text, 0

    def replace_rest(self, text: str) -> None:
        for position in range(self.position + len(text), self._log.tell()):
            self._controls.pop(position, None)
        self._log.truncate(self._log.seek(self.position))
        self._text = ""
        self.feed(text)

    def since(self, position: int) -> str:
        self._log.seek(position)
        text = self._log.read(self.position - position)
        self._log.seek(0, io.SEEK_END)
        return text

    def skip(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at, self.position = self._at + len(text), self.position + len(text)
        self.starts_line = text.endswith("\n") if text else self.starts_line
        return text

    def more(self) -> Reader[bool]:
        """Whether a character follows."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at < len(self._text)

    def sees(self, *words: str) -> Reader[str]:
        """The first of these that follows, or an empty string."""
        for word in words:
            while (next_ := self._text[self._at : self._at + len(word)]) != word:
                if self.ended or not word.startswith(next_):
                    break
                yield
            else:
                return word
        return ""

    def take(self, *words: str) -> Reader[str]:
        return self.skip(len((yield from self.sees(*words))))

    def is_text(self, tag: str) -> bool:
        return self.spelled or tag not in self._tokens

    def take_tag(self, *tags: str) -> Reader[str]:
        """A tag is its control token, if the model has one for it."""
        if (yield from self.more()) and self.control:
            return self.skip(len(self.control)) if self.control in tags else ""
        return (yield from self.take(*(t for t in tags if self.is_text(t))))

    def need(self, *words: str) -> Reader[str]:
        """After any white space."""
        yield from self.spaces()
        if not (word := (yield from self.take(*words))):
            raise MalformedError
        return word

    def close_with(self, tag: str) -> Reader[None]:
        """The tag is missing if the caller has made it an end token."""
        yield from self.spaces()
        if (yield from self.more()) or self.cut:
            yield from self.need(tag)

    def some(self, characters: re.Pattern[str]) -> Reader[str]:
        """Takes as much of a run as has come. The pattern is a class with a star."""
        yield from self.more()
        found = characters.match(self._text, self._at)
        return self.skip(len(found[0]) if found else 0)

    def run(self, characters: re.Pattern[str]) -> Reader[str]:
        """Takes all of a run."""
        pieces = []
        while piece := (yield from self.some(characters)):
            pieces.append(piece)
        return "".join(pieces)

    def spaces(self) -> Reader[str]:
        return self.run(_SPACES)

    def until(self, ends: Sequence[str], write: Write, tags: bool = False) -> Reader[str]:
        """Writes the text before the first of these, and takes and returns that."""
        plain = re.compile(f"[^{re.escape(''.join({end[0] for end in ends}))}]*")
        while not (end := (yield from (self.take_tag if tags else self.take)(*ends))):
            if not (text := (yield from self.some(plain)) or self.skip(1)):
                raise MalformedError
            write(text)
        return end


class Calls(Protocol):
    """What a form reads from, and gives its calls to."""

    cursor: Cursor

    def begin_call(self, name: object) -> Tool: ...
    def write_arguments(self, piece: str) -> None:
        """The pieces join to their JSON."""

    def end_call(self, arguments: dict[str, Any]) -> None: ...


class CallForm(ABC):
    """One way of writing calls. formats.py lists them."""

    opening: str  # of a demanded call
    openings: tuple[str, ...] = ()  # the tags by which the model may open one
    markers: tuple[str, ...] = ()  # which may be special tokens
    own_tags: tuple[str, ...] = ()  # those that are tokens in the text of an assistant's message
    quote = ""  # the control token around a string, if there is one
    separator: str | None = ""  # before the opening of a further call; None if there is none
    answer_opening = ""  # what comes before an answer that is no call

    @abstractmethod
    def is_in(self, template: str) -> bool:
        """Whether a chat template teaches it to its model."""

    @abstractmethod
    def grammar(self, rules: Rules, tools: Sequence[Tool], parallel: bool) -> str:
        """Lark for what follows one opening."""

    @abstractmethod
    def read(self, calls: Calls) -> Reader[None]:
        """Reads all that `grammar` allows."""

    def or_json(
        self, rules: Rules, calls: str, tools: Sequence[Tool], answer: dict[str, Any]
    ) -> str:
        """Lark for `calls`, or else an answer that fits this schema."""
        opening = quoted(self.answer_opening) if self.answer_opening else ""
        return f"{calls} | {opening} {rules.json(answer)}"

    def bare_openings(self, names: Iterable[str], has_text: bool) -> Iterable[str]:
        """Texts with which a line may open a call without a tag. `grammar` starts with them."""
        return ()

    def write(self, calls: Sequence[ToolCall]) -> str:
        """Earlier calls as text, for a template that would leave them out."""
        bodies = (as_json({"name": call.name, "arguments": call.arguments}) for call in calls)
        return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def call_object(rules: Rules, tools: Sequence[Tool], key: str = "arguments") -> str:
    """Lark for {"name": ..., "arguments": ...}. Mistral Nemo adds an id, which is not kept."""
    none, one = rules.space(""), rules.space(" ")
    label = f'{none} "," {one} {quoted(as_json(key))} {none} ":" {one}'
    ending = '"}"' if rules.demanded else r'/(, ?"id": ?"[a-zA-Z0-9]{9}")?\}/'
    bodies = (f"{quoted(as_json(t.name))} {label} {Arguments(rules, t).whole()}" for t in tools)
    return rules.add(
        f'"{{" {none} "\\"name\\"" {none} ":" {one} {rules.add(*bodies)} {none} {ending}'
    )


def read_call_object(calls: Calls) -> Reader[dict[str, Any]]:
    """Returns the arguments of the call that it has begun."""
    cursor = calls.cursor
    head = JsonReader(cursor, str)
    yield from cursor.need("{")
    yield from head.key()
    calls.begin_call((yield from head.value()))
    yield from cursor.need(",")
    yield from head.key()
    arguments = yield from JsonReader(cursor, calls.write_arguments).object()
    yield from cursor.until(["}"], str)
    return arguments


class JsonReader:
    """With a `quote`, keys may be bare, and a string may stand unescaped between two of those."""

    def __init__(self, cursor: Cursor, write: Write, quote: str = "") -> None:
        """`write` gets the JSON of what is read, piece by piece."""
        self._cursor, self._write, self._quote = cursor, write, quote

    def value(self, depth: int = 0) -> Reader[Any]:
        cursor = self._cursor
        yield from cursor.spaces()
        if depth > _MOST_DEPTH:
            raise MalformedError
        if self._quote and (yield from cursor.take_tag(self._quote)):
            return (yield from self._string(self._write, raw=True))
        if (yield from cursor.take('"')):
            return (yield from self._string(self._write))
        if opening := (yield from cursor.sees("{", "[")):
            return (yield from (self.object if opening == "{" else self._array)(depth + 1))
        word = yield from cursor.run(_WORD)
        value = None if self._quote and word == "None" else _loaded(word)
        self._write(as_json(value))
        return value

    def key(self) -> Reader[str]:
        """With its colon."""
        yield from self._cursor.spaces()
        if (yield from self._cursor.take('"')):
            key = yield from self._string(str)
        else:
            key = (yield from self._cursor.run(_UP_TO_COLON)).strip()
        yield from self._cursor.need(":")
        return key

    def object(self, depth: int = 0) -> Reader[dict[str, Any]]:
        entries: dict[str, Any] = {}
        self._write((yield from self._cursor.need("{")))
        while not (yield from self._closes("}", first=not entries)):
            self._write(f"{as_json(key := (yield from self.key()))}: ")
            entries[key] = yield from self.value(depth)
        return entries

    def _array(self, depth: int) -> Reader[list[Any]]:
        items: list[Any] = []
        self._write((yield from self._cursor.need("[")))
        while not (yield from self._closes("]", first=not items)):
            items.append((yield from self.value(depth)))
        return items

    def _closes(self, closing: str, first: bool) -> Reader[bool]:
        """Takes the closing bracket, or the comma before another entry."""
        yield from self._cursor.spaces()
        taken = yield from (
            self._cursor.take(closing) if first else self._cursor.need(closing, ",")
        )
        self._write(", " if taken == "," else taken)
        return taken == closing

    def _string(self, write: Write, raw: bool = False) -> Reader[str]:
        cursor, pieces = self._cursor, []

        def add(piece: str) -> None:
            pieces.append(piece)
            write(as_json(piece)[1:-1])

        write('"')
        if raw:
            yield from cursor.until([self._quote], add, tags=True)
        while not raw and not (yield from cursor.take('"')):
            add((yield from cursor.some(_UNESCAPED)) or (yield from self._escape()))
        write('"')
        return "".join(pieces)

    def _escape(self) -> Reader[str]:
        """Half of a surrogate pair becomes U+FFFD."""
        text = yield from self._exactly(2)
        if text == "\\u":
            text += yield from self._exactly(4)
            if "d800" <= text[2:].lower() < "dc00" and (yield from self._cursor.sees("\\u")):
                text += yield from self._exactly(6)
        return str(
            _loaded(f'"{text}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        )

    def _exactly(self, count: int) -> Reader[str]:
        text = ""
        while len(text) < count:
            if not (yield from self._cursor.more()):
                raise MalformedError
            text += self._cursor.skip(count - len(text))
        return text


def _loaded(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        raise MalformedError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError
    return value


def whole_value(text: str) -> Any:
    """The JSON value that is all of a text. Raises MalformedError."""
    cursor = Cursor()
    cursor.feed(text.strip())
    cursor.ended = True
    try:
        next(JsonReader(cursor, str).value())
    except StopIteration as done:
        if not cursor.rest:
            return done.value
    raise MalformedError
