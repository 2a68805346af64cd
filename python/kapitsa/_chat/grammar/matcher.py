"""Compiles and follows grammars with llguidance, each in a process of its own.

Whatever a grammar does there, only its own request fails. matcher_server.py is the other side.
"""

import contextlib
import importlib.util
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from kapitsa._base.cancellation import check_cancelled
from kapitsa._base.errors import KapitsaError, SchemaError, one_line
from kapitsa._chat.grammar.matcher_server import Channel, Place, Vocabulary

# Of processor time, so a busy machine does not count.
COMPILE_SECONDS = 5.0  # for all checks of one grammar together
STEP_SECONDS = 1.0
MOST_MIB = 768

_PROGRAM = Path(__file__).with_name("matcher_server.py")
_KEPT_GRAMMARS = 8
_POLL_MS = 50
_LONGEST_ERROR = 300


class GrammarLimitError(SchemaError):
    """The grammar ended its process."""


def first_line(error: str) -> str:
    cause = error.partition("\n")[0].rpartition("JSON schema: ")[2]
    return "no text can satisfy it" if cause.startswith("NoExtension") else cause[:_LONGEST_ERROR]


class Launcher:
    """Starts processes for one vocabulary, or for bytes. The first takes a while, since it is
    forked from one that has to index the vocabulary."""

    def __init__(
        self,
        vocabulary: Callable[[], Vocabulary | None] = lambda: None,
        tokenize: Callable[[bytes], list[int]] = list,
    ) -> None:
        self._vocabulary, self.tokenize = vocabulary, tokenize
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self.close: Callable[[], object] = lambda: None

    def start(self) -> None:
        """`connect` does this if need be, and it alone reports a failure."""
        with self._lock, contextlib.suppress(Exception):
            self._control = self._control or self._start()

    def connect(self) -> Channel:
        """To a new process."""
        with self._lock:
            for _ in range(2):
                try:
                    self._control = self._control or self._start()
                    return _channel_through(self._control)
                except OSError as error:  # something has ended it
                    self.close()
                    self._control, cause = None, one_line(error)
        raise _cannot_start(cause)

    def _start(self) -> socket.socket:
        library = importlib.util.find_spec("llguidance")
        if library is None or library.origin is None:
            raise _cannot_start("llguidance is not installed")
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.setblocking(True)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", _PROGRAM, Path(library.origin).parents[1]],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # where Ctrl-C does not reach
            )
        self.close = weakref.finalize(self, _stop, process, ours, os.getpid())
        ours.setblocking(True)
        vocabulary = self._vocabulary()  # made while it starts
        _channel_through(ours).send((MOST_MIB << 20, vocabulary))
        return ours


OVER_BYTES = Launcher()


def _channel_through(control: socket.socket) -> Channel:
    ours, theirs = socket.socketpair()
    with theirs:
        channel = Channel(ours)
        socket.send_fds(control, [b"."], [theirs.fileno()])
    return channel


def _stop(process: "subprocess.Popen[bytes]", control: socket.socket, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):  # ends its spare fork, even if our forks hold the socket
            control.shutdown(socket.SHUT_RDWR)
        process.kill()
        process.wait()
    control.close()


def _cannot_start(cause: str) -> KapitsaError:
    return KapitsaError(f"cannot start the process that follows grammars: {cause}")


class Grammar:
    """Any thread may use it, and any number of replies. Its process ends when it is dropped."""

    def __init__(self, launcher: "Launcher") -> None:
        self._launcher = launcher
        self._lock = threading.RLock()
        self._connection: Channel | None = None
        self._owner = self._process = 0
        self._seconds_left = COMPILE_SECONDS
        self._lark: str | None = None
        self._faults: dict[str, str] = {}
        self._numbers = itertools.count()
        self._followed: dict[int, int] = {}  # by matcher: the tokens that the process has read
        self.ended: list[int] = []  # matchers that the process may forget

    def schema_fault(self, schema: dict[str, Any]) -> str:
        """Why llguidance refuses a JSON schema, or nothing."""
        if (lark := f"start: %json {json.dumps(schema)}") not in self._faults:
            self._faults[lark] = first_line(self._check("fault", lark))
        return self._faults[lark]

    def can_match(self, lark: str) -> bool:
        """Whether llguidance takes another grammar, and any text fits it."""
        return bool(self._check("can_match", lark))

    def accepts(self, lark: str, text: str) -> bool:
        """Whether a text fits another grammar. Raises SchemaError if that is refused."""
        fits, error = self._check("accepts", lark, text.encode(errors="replace"))
        if error:
            raise SchemaError(first_line(error))
        return bool(fits)

    def compile(self, lark: str) -> None:
        try:
            error = self._check("compile", lark)
        except GrammarLimitError as limit:
            error = str(limit)
        if error:
            raise SchemaError(f"the schema cannot be used: {first_line(error)}")
        self._lark, self._faults = lark, {}

    def matcher(self) -> "Matcher":
        return Matcher(self, next(self._numbers))

    def follow(self, number: int, tokens: list[int], *question: object) -> Any:
        with self._lock:
            try:
                self._connect()
                ended = [self.ended.pop() for _ in range(len(self.ended))]
                new = tokens[self._followed.get(number, 0) :]
                self._followed[number] = len(tokens)
                for other in ended:
                    self._followed.pop(other, None)
                (answer, error), _ = self._ask(
                    STEP_SECONDS, "follow", number, new, ended, *question
                )
            except GrammarLimitError as limit:
                error = str(limit)
            if error:
                self._connection = None  # the error may have spoilt the lexer that replies share
                raise SchemaError(f"the schema cannot be followed: {first_line(error)}")
        return answer

    def _check(self, *request: Any) -> Any:
        with self._lock:
            self._connect()
            result, left = self._ask(self._seconds_left, *request)
            # The system's timer is coarser than a small check, and rounds up.
            self._seconds_left = max(min(left, self._seconds_left - 0.001), 0.001)
            return result

    def _connect(self) -> None:
        """Again if its process has ended, or is still in use by the parent of this one."""
        if self._connection is None or self._owner != os.getpid():
            self._connection, self._owner = self._launcher.connect(), os.getpid()
            self._process, self._followed = 0, {}
            if self._lark is not None:
                self._ask(COMPILE_SECONDS, "compile", self._lark)

    def _ask(self, seconds: float, request: str, *arguments: object) -> Any:
        """The result, and the time that was left."""
        connection = self._connection
        assert connection is not None
        try:
            self._process = self._process or _receive(connection)
            connection.send((seconds, request, arguments))
            while True:
                done, result = _receive(connection)
                if done:
                    return result
                connection.send(self._launcher.tokenize(result))
        except (EOFError, OSError, pickle.UnpicklingError):
            self._connection = None
            if not self._process:
                raise _cannot_start("it ended at once") from None
            limit = STEP_SECONDS if request == "follow" else COMPILE_SECONDS
            raise GrammarLimitError(
                f"it is too deep, or needs more than {limit:g} s or {MOST_MIB} MiB"
            ) from None
        except BaseException:  # nobody waits for the result
            self._connection = None
            if self._process and not connection.poll():
                with contextlib.suppress(OSError):
                    os.kill(self._process, signal.SIGKILL)
            raise


def _receive(connection: Channel) -> Any:
    check_cancelled()
    while not connection.poll(_POLL_MS):
        check_cancelled()
    return connection.receive()


class Matcher:
    """One reply's way through a grammar. At its end only an end token may come.

    A question to the grammar's process costs far more than its answer, so it asks few."""

    def __init__(self, grammar: Grammar, number: int) -> None:
        self._grammar, self._number = grammar, number
        self._tokens: list[int] = []
        self._places: list[Place] = []  # where it stands, and where it is expected to go
        self._may_guess = True

    def __del__(self) -> None:
        self._grammar.ended.append(self._number)

    def _ask(self, *question: object) -> Any:
        return self._grammar.follow(self._number, self._tokens, *question)

    def _ask_about_guesses(self, *question: object) -> list[Any]:
        """Empty once guesses have run into a limit, which the reply itself may never meet."""
        if self._may_guess:
            with contextlib.suppress(SchemaError):
                return list(self._ask(*question))
        self._may_guess = False
        return []

    def _here(self) -> Place:
        self._places = self._places or self._ask("places", [])
        return self._places[0]

    def advance(self, token: int) -> None:
        self._tokens.append(token)
        ahead = self._places[1:]
        self._places = ahead if ahead and ahead[0][0] == token else []

    def mask(self) -> bytes:
        """Bit t % 8 of byte t // 8 is set if token t may come next."""
        _, mask, _ = self._here()
        return mask

    def expect(self, favourites: list[list[int]]) -> None:
        """Fetches the masks on the likeliest way. Each coming position has tokens in the order of
        preference, and the next position follows the last of them."""
        if len(favourites) > 1 or not self._places:
            self._places = self._ask_about_guesses("places", favourites)

    def look_ahead(self, paths: list[list[int]]) -> list[list[int] | None]:
        """For each way to go on: the tokens that it forces next, or None if it is forbidden. It is
        empty if it cannot tell."""
        if paths == [[]]:
            _, _, forced = self._here()
            return [forced]
        return self._ask_about_guesses("look_ahead", paths)

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of these could come next."""
        return int(self._ask("count_allowed", tokens))


class Grammars:
    """The latest grammars of one vocabulary, so that equal requests share one."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, Grammar] = OrderedDict()

    def compiled(self, key: Hashable, write: Callable[[Grammar], str]) -> Grammar:
        """`write` gives its Lark, and may try parts of that on the grammar that it is passed."""
        with self._lock:
            grammar = self._kept.get(key)
        if grammar is None:
            grammar = Grammar(self._launcher)
            grammar.compile(write(grammar))
        with self._lock:
            self._kept[key] = grammar
            self._kept.move_to_end(key)
            if len(self._kept) > _KEPT_GRAMMARS:
                self._kept.popitem(last=False)
        return grammar
