"""From texts to the token ids of an encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._embedding.source import EncoderSource

CHARACTERS_PER_TOKEN = 64  # Text beyond so many is never read, so a huge one costs little.

Tokens = NDArray[np.int32]  # two rows: the ids, and the segment of each


class TooLongError(Exception):
    def __init__(self, index: int, size: str) -> None:
        super().__init__(size)
        self.index = index


class InputReader:
    def __init__(self, source: EncoderSource) -> None:
        try:
            self._tokenizer = Tokenizer.from_str(source.tokenizer.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise KapitsaError(f"cannot read {source.tokenizer}: {one_line(error)}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True  # so that their names stay text
        self._source = source

    def read(self, inputs: Sequence[tuple[str, ...]], cut_to: int | None) -> list[Tokens]:
        """An input is a text, or a query and a document. Without `cut_to`, one that is beyond the
        model's length is an error."""
        length = cut_to or self._source.length
        most = length * CHARACTERS_PER_TOKEN
        heads: list[Any] = []
        for index, texts in enumerate(inputs):
            if cut_to is None and (size := max(map(len, texts))) > most:
                raise TooLongError(index, f"{size} characters")
            head = [t[:most].lower() if self._source.lower_case else t[:most] for t in texts]
            heads.append(tuple(head) if len(head) > 1 else head[0])
        read = []
        for index, encoding in enumerate(self._tokenizer.encode_batch(heads)):
            tokens = np.array([encoding.ids, encoding.type_ids], np.int32)
            if len(encoding) > length:
                if cut_to is None:
                    raise TooLongError(index, f"{len(encoding)} tokens")
                tokens = tokens[:, _kept(encoding.sequence_ids, length)]
            read.append(tokens)
        return read


def _kept(owners: list[int | None], length: int) -> NDArray[np.bool_]:
    """The special tokens, which have no owner, and the start of each text. Of two texts, the
    longer gives way first."""
    first, second = ([at for at, owner in enumerate(owners) if owner == n] for n in (0, 1))
    room = max(0, length - owners.count(None))
    half = (room + (len(first) > len(second))) // 2
    for_first = min(len(first), max(room - len(second), half))
    kept = np.ones(len(owners), bool)
    kept[first[for_first:] + second[room - for_first :]] = False
    return kept
