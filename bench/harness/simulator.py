"""Replays the jobs that a thread pool recorded on one core, as the pool would share them out."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from kapitsa._core import RecordedJob

_SHARE_OF_QUEUE, _EMPTY_QUEUES = 4, 2  # as in thread_pool.cpp


@dataclass(frozen=True)
class Machine:
    """Assumed, not measured. A cache line takes about 0.1 us from one core to another."""

    gb_per_s: float
    hand_over_ms: float = 0.5e-3  # each way
    per_thread_ms: float = 0.03e-3  # for the caller to fill a queue
    look_ms: float = 0.15e-3  # at another thread's queue
    byte_ms: float = 1 / 30e6  # of input from other cores' caches


def job_ms(job: RecordedJob, machine: Machine, lead_ms: float) -> float:
    """Its hand-over began `lead_ms` ago, with its prologue."""
    if job.prologue:  # its threads take turns at one cache line
        machine = replace(machine, per_thread_ms=machine.look_ms)
        lead_ms = min(lead_ms, machine.hand_over_ms)
    ends, threads = [0.0, *accumulate(job.task_ms)], job.threads
    memory_ms = job.weight_bytes / machine.gb_per_s / 1e6
    fetch_ms = job.input_bytes * machine.byte_ms
    if threads == 1:
        return max(ends[-1], memory_ms) + fetch_ms * job.prologue
    edges = [-(-thread * (len(ends) - 1) // threads) for thread in range(threads + 1)]
    fronts, backs = edges[:-1], edges[1:]
    # For each thread: when it is free, the queue that it is at, and how many were empty.
    told = [t * machine.per_thread_ms + machine.hand_over_ms for t in range(1, threads)]
    starts = [max(ms - lead_ms, 0) + fetch_ms for ms in (threads * machine.per_thread_ms, *told)]
    free, last = sorted((ms, t, t, 0) for t, ms in enumerate(starts)), 0.0
    while free:
        now, thread, owner, empty = heapq.heappop(free)
        if (left := backs[owner] - fronts[owner]) > 0:
            count = max(1, left // _SHARE_OF_QUEUE)
            first = fronts[owner] if owner == thread else backs[owner] - count
            fronts[owner] += count * (owner == thread)
            backs[owner] -= count * (owner != thread)
            now += ends[first + count] - ends[first] + machine.look_ms * (owner != thread)
            last = max(last, now)
            heapq.heappush(free, (now, thread, owner, empty - (fronts[owner] == backs[owner])))
        elif thread == 0 and owner + 1 < threads:  # it asks for all of the queues at once
            heapq.heappush(free, (now, 0, owner + 1, 0))
        elif thread > 0 and empty < _EMPTY_QUEUES and (owner + 1) % threads != thread:
            heapq.heappush(free, (now + machine.look_ms, thread, (owner + 1) % threads, empty + 1))
    return max(last, sum(starts) / threads + memory_ms) + machine.hand_over_ms


def simulate(jobs: Sequence[RecordedJob], cores: int, machine: Machine) -> tuple[float, ...]:
    """Milliseconds in all; the share of hand-overs and serial work; that of uneven tasks."""
    total = lead_ms = 0.0
    for job in jobs:
        total += job.serial_ms + (ms := job_ms(job, machine, lead_ms))
        lead_ms = lead_ms + ms if job.prologue else 0
    shared = [job for job in jobs if job.threads > 1 or cores == 1]
    free = sum(job_ms(job, Machine(machine.gb_per_s, 0, 0, 0, 0), 0) for job in shared)
    even = sum(
        max(sum(job.task_ms) / cores, job.weight_bytes / machine.gb_per_s / 1e6) for job in shared
    )
    return total, 1 - free / total, (free - even) / total
