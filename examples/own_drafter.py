"""A drafter of one's own: it guesses from a document that the reply is likely to quote.

python examples/own_drafter.py MODEL DOCUMENT PROMPT
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import kapitsa


class DocumentDrafter(kapitsa.Drafter):
    """Proposes whatever followed the last few tokens in the document."""

    LONGEST_MATCH = 3

    def __init__(self) -> None:
        self._followers: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def read(self, tokens: Sequence[int]) -> None:
        for at, token in enumerate(tokens):
            for length in range(1, min(at, self.LONGEST_MATCH) + 1):
                self._followers[tuple(tokens[at - length : at])][token] += 1

    def propose(self, context: Sequence[int], path: Sequence[int]) -> list[tuple[int, float]]:
        recent = (*context[-self.LONGEST_MATCH :], *path)
        for length in range(self.LONGEST_MATCH, 0, -1):
            if followers := self._followers.get(recent[-length:]):
                # A rough figure will do: the budget learns what it is worth.
                trust = length / (length + 1) / followers.total()
                return [(token, trust * count) for token, count in followers.most_common(4)]
        return []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("document", type=Path)
    parser.add_argument("prompt")
    arguments = parser.parse_args()

    drafter = DocumentDrafter()
    llm = kapitsa.load(arguments.model, draft=drafter)
    drafter.read(llm.tokenize(arguments.document.read_text(encoding="utf-8-sig")))
    reply = llm.generate(arguments.prompt, max_tokens=48, temperature=0)
    print(reply.text)
    print(f"[{reply.stats.accepted} of {len(reply.tokens)} tokens came from the document]")


if __name__ == "__main__":
    main()
