"""Who proposed each token of a traced reply."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from kapitsa._base.terminal import visible
from kapitsa._engine.reply import Round
from kapitsa._engine.runtime import Runtime

TARGET = "the model itself"


@dataclass(frozen=True)
class Piece:
    """One token of the reply. A character that spans tokens is in the text of the last."""

    text: str
    proposer: str
    round: int  # from 1; the prompt's pass is 0


def short_name(drafter: str) -> str:
    return visible(PurePath(drafter).name or drafter, keep="")


def proposer_of(item: Round, row: int) -> str:
    return " + ".join(map(short_name, item.proposers[row])) if row else TARGET


def spelling(runtime: Runtime, token: int) -> bytes:
    """A special token by its name."""
    return runtime.model.token_bytes(token) or runtime.tokenizer.name_of(token).strip("'").encode()


class PieceReader:
    """Takes a whole reply, or its chunks in order."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._rounds = runtime, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def read(self, tokens: Sequence[int], rounds: Sequence[Round], final: bool) -> Iterator[Piece]:
        origins = [(TARGET, self._rounds)] * (len(tokens) - sum(len(r.path) for r in rounds))
        for item in rounds:
            self._rounds += 1
            origins += [(proposer_of(item, row), self._rounds) for row in (*item.path[1:], 0)]
        for count, (token, origin) in enumerate(zip(tokens, origins, strict=True), 1):
            last = final and count == len(tokens)
            text = self._decoder.decode(spelling(self._runtime, token), last)
            yield Piece(visible(text), *origin)
