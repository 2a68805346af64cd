"""Puts threads in a known order, so that no test depends on their speed."""

import time

PATIENCE = 120  # seconds after which a test has hung


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_tickets(llm, count):
    """Until so many requests are in the engine, or queued at its door."""
    shared = llm._generation.shared
    wait_until(lambda: len({*shared._arrivals.copy(), *shared._tickets.copy().values()}) == count)


class Gate:
    """An engine that takes only as many steps as it is allowed."""

    def __init__(self, engine):
        self.engine, self.steps, self.allowed, self.widest = engine, 0, float("inf"), 0

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def step(self):
        if self.engine.busy():
            wait_until(lambda: self.steps < self.allowed)
            self.engine.step()
            self.widest = max(self.widest, len(self.engine.ready()))
            self.steps += 1

    def hold_after(self, steps):
        self.allowed = self.steps + steps

    def wait(self):
        wait_until(lambda: self.steps == self.allowed)

    def open(self):
        self.allowed = float("inf")


def gated(llm):
    """Puts a gate before the LLM's engine, and returns it."""
    shared = llm._generation.shared
    shared.engine = Gate(shared.engine)
    return shared.engine
