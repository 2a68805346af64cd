"""A language that a tiny model learns in seconds, and whose next word is always uncertain.

Each word is a few tokens, and may be followed by three others. Which of them is likeliest depends
on the text's topic, which only its first token names. So the target knows more than its drafters:
one that matched it exactly would always be right, and would have no use for a tree.
"""

import random

VOCABULARY = 64
MASK = VOCABULARY - 1  # which no text holds

_TOPICS = 24  # the first ids
_WORDS = 40
_LENGTHS = (1, 2, 3)  # with longer words, a chain is already the best tree of 8 rows
_CHANCES = (0.7, 0.2, 0.1)  # of a word's successors


class Language:
    def __init__(self) -> None:
        dice, letters = random.Random(0), range(_TOPICS, MASK)
        self._words = [dice.choices(letters, k=dice.choice(_LENGTHS)) for _ in range(_WORDS)]
        successors = [dice.sample(range(_WORDS), len(_CHANCES)) for _ in range(_WORDS)]
        self._successors = [
            [dice.sample(words, len(words)) for words in successors] for _ in range(_TOPICS)
        ]

    def text(self, length: int, dice: random.Random) -> list[int]:
        topic, word = dice.randrange(_TOPICS), dice.randrange(_WORDS)
        tokens = [topic]
        while len(tokens) < length:
            tokens += self._words[word]
            (word,) = dice.choices(self._successors[topic][word], _CHANCES)
        return tokens[:length]
