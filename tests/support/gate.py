"""Puts threads in a known order, so that no test depends on their speed."""

import time

PATIENCE = 120  # seconds after which a test has hung


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_tasks(llm, count):
    """Until so many requests have been handed to a gated LLM's worker."""
    wait_until(lambda: len(llm._runtime.worker.engine.submitted) == count)


class Gate:
    """An engine that takes only as many steps as it is allowed."""

    def __init__(self, engine):
        self.engine, self.steps, self.allowed, self.widest = engine, 0, float("inf"), 0
        self.submitted = []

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
    worker = llm._runtime.worker
    gate = worker.engine = Gate(worker.engine)
    submit = worker.submit

    def submit_and_note(tasks):
        submit(tasks)
        gate.submitted += tasks

    worker.submit = submit_and_note
    return gate
