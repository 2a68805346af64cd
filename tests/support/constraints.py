"""A constraint that allows even and odd tokens in turn."""

import numpy as np

import kapitsa
from support.llms import VOCABULARY


class Alternating(kapitsa.Constraint):
    def __init__(self):
        self.seen = []

    def mask(self):
        return np.arange(VOCABULARY - 9) % 2 == len(self.seen) % 2

    def advance(self, token):
        self.seen.append(token)
