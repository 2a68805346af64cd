"""Tells a caller how much of its prompt has been read, and how long the rest will take."""

from collections.abc import Callable

import numpy as np

from kapitsa._engine.worker import Prefilled

OnProgress = Callable[[int, int, float], object]  # tokens read, all tokens, seconds left

_CHUNKS_FOR_A_TREND = 8


class PromptProgress:
    def __init__(self, callback: OnProgress, total: int) -> None:
        self._callback, self._total = callback, total
        self._last: Prefilled | None = None
        self._chunks: list[tuple[float, float, int]] = []  # middle, ms for a token, tokens

    def advance(self, now: Prefilled) -> None:
        """`now` is further than any before it, and short of the end."""
        start, started = (self._last.tokens, self._last.ms) if self._last else (now.cached, 0)
        if (count := now.tokens - start) > 0:
            self._chunks.append((start + count / 2, (now.ms - started) / count, count))
            self._last = now
            self._callback(now.tokens, self._total, self._seconds_left(now.tokens))

    def finish(self) -> None:
        self._callback(self._total, self._total, 0.0)

    def _seconds_left(self, done: int) -> float:
        """A token attends to all before it, so its cost rises in a line. Only as much of the slope
        counts as stands out from the noise, which a long extrapolation would multiply."""
        places, costs, counts = np.array(self._chunks).T
        slope = 0.0
        if len(places) >= _CHUNKS_FOR_A_TREND:
            line, covariance = np.polyfit(places, costs, 1, w=np.sqrt(counts), cov=True)
            slope = max(0.0, line[0] - 2 * np.sqrt(covariance[0, 0]))
        ahead = (done + self._total) / 2 - np.average(places, weights=counts)
        cost = np.average(costs, weights=counts) + slope * ahead
        return float(cost * (self._total - done) / 1000)
