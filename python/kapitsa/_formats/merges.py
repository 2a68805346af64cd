"""BPE merges for a vocabulary that lists none."""


def merges_by_rank(words: list[str]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join the pair that makes the best word, so any split is a merge.

    `words` has the best first.
    """
    known = set(words)
    return [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]
