"""A job on Ray Data, with one engine for each worker. Ray does the scheduling and the retries."""

import itertools
import logging
import os
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pyarrow
import ray

from kapitsa import _core
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._batch.answerer import Answerer, JobSpec
from kapitsa._batch.output import Result
from kapitsa._batch.rows import Row
from kapitsa._batch.stamp import JobStamp

_LARGEST_BLOCK = 128  # rows: enough to keep the passes full, and little to lose with a worker
_BLOCKS_PER_WORKER = 4


class Cluster:
    """A worker takes `spec.threads` CPUs, or else as many as the smallest node has."""

    def __init__(self, spec: JobSpec) -> None:
        sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        self._cpus = spec.threads or min(filter(None, sizes), default=1)
        self._workers = sum(size // self._cpus for size in sizes)
        if self._workers == 0:
            raise KapitsaError(f"no node of the Ray cluster has {self._cpus} CPUs")
        self._arguments = (spec, Path.cwd(), self._cpus)
        # One worker loads the model first, so that a bad name or option fails once, in one line.
        first = ray.remote(num_cpus=self._cpus, max_calls=1)(_stamp_on_worker)
        self.job: JobStamp = ray.get(first.remote(*self._arguments))

    def answer(self, rows: Iterator[Row], count: int, deliver: Callable[[Result], None]) -> None:
        size = max(1, min(_LARGEST_BLOCK, count // (_BLOCKS_PER_WORKER * self._workers)))
        blocks = []  # in Ray's object store, which spills to disk, so no node needs the input file
        while block := list(itertools.islice(rows, size)):
            blocks.append(ray.put(_packed(block)))
        if not blocks:
            return
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        results = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=self._arguments,
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=self._cpus,
            compute=ray.data.ActorPoolStrategy(
                min_size=1, initial_size=min(self._workers, len(blocks)), max_size=self._workers
            ),
        )
        for table in results.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for item in table["item"].to_pylist():
                deliver(pickle.loads(item))


@contextmanager
def open_cluster(address: str, spec: JobSpec) -> Iterator[Cluster]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise KapitsaError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None
    try:
        yield Cluster(spec)
    except ray.exceptions.RayTaskError as error:
        raise KapitsaError(f"on a Ray worker: {one_line(error.cause)}") from None
    except ray.exceptions.RayError as error:
        raise KapitsaError(f"Ray failed: {one_line(error)}") from None
    finally:
        ray.shutdown()


def _packed(items: Iterable[Row | Result]) -> pyarrow.Table:
    return pyarrow.table({"item": pyarrow.array(map(pickle.dumps, items), pyarrow.large_binary())})


class _Worker:
    def __init__(self, spec: JobSpec, folder: Path, cpus: int) -> None:
        with suppress(OSError):  # where a node has the command's folder, relative paths work
            os.chdir(folder)
        threads = spec.threads or min(cpus, _core.usable_cores("/"))
        self.answerer = Answerer(replace(spec, threads=threads))

    def __call__(self, table: pyarrow.Table) -> pyarrow.Table:
        results: list[Result] = []
        rows = map(pickle.loads, table["item"].to_pylist())
        self.answerer.answer(rows, len(table), results.append)
        return _packed(results)


def _stamp_on_worker(spec: JobSpec, folder: Path, cpus: int) -> JobStamp:
    return _Worker(spec, folder, cpus).answerer.job
