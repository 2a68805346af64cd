"""The program in which llguidance runs. It imports nothing of Kapitsa.

llguidance recurses and allocates without a limit of its own, so a client's grammar can end the
process that compiles or follows it. This program indexes a vocabulary once, and then keeps a fork
ready for the next socket. A fork serves one grammar, and the system ends it at a limit.
"""

import contextlib
import functools
import importlib
import os
import pickle
import resource
import select
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from typing import Any

Vocabulary = tuple[list[bytes], list[int]]  # each token's bytes or none, and the end tokens
# A point in a reply: the token that leads to it, its mask, and the tokens that must follow.
Place = tuple[int | None, bytes, list[int]]

_SAMPLE = 'start: %json {"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}'


class Channel:
    """One end of a socket, on which the two sides take turns to send a pickle. A constrained round
    waits for several exchanges, and `multiprocessing` takes a third longer over each."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._end, self._reader = end, end.makefile("rb")
        self._readable = select.poll()
        self._readable.register(end, select.POLLIN)

    def __del__(self) -> None:
        self._reader.close()
        self._end.close()

    def send(self, message: object) -> None:
        self._end.sendall(pickle.dumps(message))

    def poll(self, ms: int = 0) -> bool:
        return bool(self._readable.poll(ms))

    def receive(self) -> Any:
        return pickle.load(self._reader)


class _Tokens:
    """What llguidance reads. A token without bytes is a special one, which no text can match."""

    bos_token_id = None

    def __init__(self, spellings: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        self.special_token_ids = [token for token, text in enumerate(spellings) if not text]
        self.tokens = [text or b"\xff<[%d]>" % token for token, text in enumerate(spellings)]
        self.eos_token_id = end_tokens[0]
        self.tokenize: Callable[[bytes], list[int]] = lambda _: []

    def __call__(self, text: bytes) -> list[int]:
        return self.tokenize(text)


class _Server:
    """Its public methods are the requests. A grammar is Lark."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        import llguidance

        self._library = llguidance
        self._bytes = self._index = llguidance.LLTokenizer("byte")
        if vocabulary is not None:
            self._tokens = _Tokens(*vocabulary)
            words = llguidance.TokenizerWrapper(self._tokens)
            self._index = llguidance.LLTokenizer(words, eos_token=vocabulary[1])
        self._replies: dict[int, _Reply] = {}
        self._over_bytes = functools.cache(functools.partial(self._matcher, self._bytes))

    def _matcher(self, tokens: Any, grammar: str) -> Any:
        # Each optional property is about four items, wherever it might come next.
        limits = self._library.LLParserLimits(
            max_items_in_row=10_000, step_max_items=200_000, verbose_errors=False
        )
        text = self._library.LLMatcher.grammar_from_lark(grammar)
        return self._library.LLMatcher(tokens, text, log_level=0, limits=limits)

    def warm_up(self) -> None:
        """A new fork must copy the pages that it writes to, which takes longer than compiling a
        usual schema. This has it copy most of them."""
        self.fault(_SAMPLE)
        self._matcher(self._index, _SAMPLE).compute_bitmask()

    def serve(self, connection: Channel) -> None:
        def tokenize(text: bytes) -> Any:
            connection.send((False, text))
            return connection.receive()

        if self._index is not self._bytes:
            self._tokens.tokenize = functools.lru_cache(1024)(tokenize)
        connection.send(os.getpid())
        while True:
            seconds, request, arguments = connection.receive()
            signal.setitimer(signal.ITIMER_PROF, seconds)  # whose signal ends the process
            result = getattr(self, request)(*arguments)
            left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send((True, (result, left)))

    def fault(self, grammar: str) -> str:
        """Why it is refused, or nothing."""
        matcher = self._library.LLMatcher
        return matcher.validate_grammar(matcher.grammar_from_lark(grammar))

    def can_match(self, grammar: str) -> bool:
        matcher = self._over_bytes(grammar)
        return any(matcher.compute_bitmask()) and not (matcher.is_error() or matcher.is_stopped())

    def accepts(self, grammar: str, text: bytes) -> tuple[bool, str]:
        """And why the grammar is refused, if it is."""
        matcher = (start := self._over_bytes(grammar)).deep_copy()
        whole = matcher.try_consume_tokens(list(text)) == len(text)
        return whole and matcher.is_accepting(), start.get_error()

    def compile(self, grammar: str) -> str:
        self._start = self._matcher(self._index, grammar)
        self._start.compute_bitmask()  # so that most faults show before a reply has begun
        return str(self._start.get_error())

    def follow(
        self, number: int, tokens: list[int], ended: list[int], question: str, *arguments: Any
    ) -> tuple[Any, str]:
        """Advances one reply's matcher and asks it a question. Gives the answer, and any error."""
        for other in ended:
            self._replies.pop(other, None)
        if number not in self._replies:
            self._replies[number] = _Reply(self._start.deep_copy())
        reply = self._replies[number]
        reply.advance(tokens)
        return getattr(reply, question)(*arguments), reply.matcher.get_error() or reply.lexer_error


class _Reply:
    """One reply's matcher. Guesses are tried on copies. All copies in the process share a lexer,
    which gives wrong masks after an error, so that one is reported even if a guess caused it."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = self._ahead = matcher
        self._expected: list[int] = []  # the tokens that `_ahead` has read beyond it
        self.lexer_error = ""

    def _failed(self, copy: Any) -> bool:
        if "lexer error" in (error := copy.get_error()):
            self.lexer_error = error
        return bool(error)

    def advance(self, tokens: list[int]) -> None:
        """The copy takes over if it guessed right, since a matcher is faster where it has been."""
        if self._expected and tokens[: len(self._expected)] == self._expected:
            self.matcher, tokens = self._ahead, tokens[len(self._expected) :]
        self._expected = []
        for token in tokens:
            self.matcher.consume_token(token)

    def places(self, favourites: list[list[int]]) -> list[Place]:
        """Where it stands, and then where the first allowed favourite of each position leads."""
        places = [_place(self.matcher, None)]
        self._ahead = self.matcher.deep_copy() if favourites else self.matcher
        for ranked in favourites:
            _, mask, _ = places[-1]
            allowed = (t for t in ranked if t >> 3 < len(mask) and mask[t >> 3] >> (t & 7) & 1)
            if (token := next(allowed, None)) is None:
                break
            self._ahead.consume_token(token)
            place = _place(self._ahead, token)
            if self._failed(self._ahead):
                self._expected = []
                break
            places.append(place)
            self._expected.append(token)
            if token != ranked[-1]:
                break
        return places

    def look_ahead(self, paths: list[list[int]]) -> list[list[int] | None]:
        trial, answers = self.matcher.deep_copy(), list[list[int] | None]()
        for path in paths:
            taken = trial.try_consume_tokens(path)
            answers.append(trial.compute_ff_tokens() if taken == len(path) else None)
            if self._failed(trial) or not trial.rollback(taken):
                trial = self.matcher.deep_copy()
        return answers

    def count_allowed(self, tokens: list[int]) -> int:
        return int(self.matcher.validate_tokens(tokens))


def _place(matcher: Any, token: int | None) -> Place:
    forced = matcher.compute_ff_tokens()  # first, since the mask then reuses them
    return token, matcher.compute_bitmask(), forced


def _fork_was_taken(server: _Server, control: socket.socket, most_bytes: int) -> bool:
    """Forks, and waits until the fork has a socket to serve, or has ended without one."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            with contextlib.suppress(ValueError):  # there is a lower limit already
                resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))
            server.warm_up()
            [end] = socket.recv_fds(control, 1, 1)[1]
            control.close()
            theirs.send(b".")  # `ours` is open here too, so this works even if the parent has ended
            server.serve(Channel(socket.socket(fileno=end)))
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        return bool(ours.recv(1))


def _main() -> None:
    """The argument is llguidance's folder. Standard input is a socket that brings others: one with
    the settings, and then those to serve."""
    sys.path.append(sys.argv[1])
    importlib.import_module("llguidance")  # while the settings are being made
    control = socket.socket(fileno=0)
    [first] = socket.recv_fds(control, 1, 1)[1]
    most_bytes, vocabulary = Channel(socket.socket(fileno=first)).receive()
    server = _Server(vocabulary)
    del vocabulary
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork has to be waited for
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    while _fork_was_taken(server, control, most_bytes):
        pass


if __name__ == "__main__":
    _main()
