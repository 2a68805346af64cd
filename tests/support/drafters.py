"""A drafter that follows a script."""

import kapitsa
from support.llms import VOCABULARY


class Scripted(kapitsa.Drafter):
    """Knows the text to come, and is right for the first `right` tokens of each round.

    `decoys` wrong guesses rank above each right one, which puts it off the first branch. `wrong`
    is the token to guess when it is to be wrong.
    """

    def __init__(self, script=(), right=64, decoys=0, wrong=None):
        self.follow(script, right, decoys, wrong)

    def follow(self, script, right=64, decoys=0, wrong=None):
        self.script, self.right, self.decoys, self.wrong = list(script), right, decoys, wrong

    def propose(self, context, path):
        at = len(context) + len(path)
        if at >= len(self.script) or self.script[len(context) : at] != list(path):
            return []
        truth = self.script[at]
        if len(path) >= self.right:
            return [((truth + 1) % VOCABULARY if self.wrong is None else self.wrong, 0.9)]
        share = 0.9 / (self.decoys + 1)
        decoys = [((truth + n) % VOCABULARY, share * 1.05) for n in range(1, self.decoys + 1)]
        return [*decoys, (truth, share)]
