from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

VERSION: str
MOST_RUNNING: int  # sequences at once
MOST_TREE_ROWS: int
MOST_THREADS: int
MOST_LOGPROBS: int
MOST_BIAS: int
LONGEST_CONTEXT: int
SHORTEST_ROTATION: int
LONGEST_ROTATION: int

class Tree:
    def __init__(self, tokens: Sequence[int], parents: Sequence[int], /) -> None: ...
    tokens: list[int]
    parents: list[int]
    depths: list[int]
    masks: list[int]

def kf_accept(tree: Tree, choices: Sequence[int], /) -> tuple[list[int], int]: ...

class Budget:
    @staticmethod
    def best_rows(sizes: Sequence[tuple[int, float, float]], rate: float | None, /) -> int: ...
    def set_rows(self, counts: Sequence[int], /) -> None: ...
    def set_wide(self, capacity: int, /) -> None: ...
    def allowed_rows(self) -> list[int]: ...
    def calibrated(self, probability: float, depth: int, /) -> float: ...
    def cost_ms(self, rows: int, context: int, /) -> float | None: ...
    def rate(self) -> float | None: ...
    def prune(
        self, tree: Tree, probabilities: Sequence[float], context: int, /
    ) -> tuple[Tree, list[float]]: ...
    def observe(
        self,
        tree: Tree,
        probabilities: Sequence[float],
        path: Sequence[int],
        context: int,
        ms: float,
        /,
    ) -> None: ...
    def save(self) -> bytes: ...
    def load(self, state: bytes, /) -> bool: ...

class RecordedJob:
    serial_ms: float
    threads: int
    weight_bytes: int
    input_bytes: int
    prologue: bool
    task_ms: list[float]

class Threads:
    """Only while no reply is in progress."""

    most: int
    nodes: int
    learned: tuple[int, int, int]  # for prompts, verifying and drafting
    def pin(self, threads: int | None, /) -> None: ...
    def start_recording(self) -> None: ...
    def stop_recording(self) -> list[RecordedJob]: ...

class Backend:
    name: str
    threads: Threads  # of the CPU only

class Device:
    def __init__(
        self,
        name: str,
        threads: int,
        notes_folder: bytes,
        progress: Callable[[str, float], None],
        /,
    ) -> None: ...
    backend: Backend
    reason: bytes
    passed_over_gpu: bool
    def take_cpu_if_faster(
        self, file: NativeFile, memory: int, clock: Callable[[], float], /
    ) -> bool: ...
    def fall_back(self, cause: bytes, /) -> bool: ...

def cpu_backend(threads: int, isa: str, /) -> Backend: ...
def cpu_isas() -> list[str]: ...
def metal_present() -> bool: ...
def metal_failed(backend: Backend, /) -> bool: ...
def test_metal(notes_folder: bytes, progress: Callable[[str, float], None], /) -> str | None: ...
def usable_cores(root: str, /) -> int: ...
def usable_memory(root: str, /) -> int: ...
def check_fits(name: str, weight_bytes: int, memory: int, /) -> None: ...
def format_size(count: int, /) -> str: ...

class NativeWriter:
    def __init__(self, path: bytes, /) -> None: ...
    def add_bytes(self, name: str, data: bytes, /) -> None: ...
    def add_vocabulary(self, tokens: Sequence[bytes], /) -> None: ...
    def add_tensor(self, name: str, dtype: str, rows: int, cols: int, /) -> int: ...
    def write_rows(
        self, tensor: int, first: int, dtype: str, rows: NDArray[np.uint8], /
    ) -> None: ...
    def write_codes(
        self, tensor: int, first: int, codes: NDArray[np.uint8], records: NDArray[np.uint8], /
    ) -> None: ...
    def finish(self) -> None: ...

class Original:
    def __init__(
        self,
        name: str,
        label: str,
        dtype: str,
        rows: int,
        cols: int,
        read: Callable[[int, int], NDArray[np.uint8]],
        /,
    ) -> None: ...

class CalibrationJob:
    def __init__(
        self,
        originals: Sequence[Original],
        head: Original | None,
        texts: Sequence[Sequence[int]],
        threads: int,
        isa: str,
        progress: Callable[[float], None],
        /,
    ) -> None: ...

def round_to_four_bits(writer: NativeWriter, job: CalibrationJob, /) -> None: ...
def widen_most_sensitive(
    writer: NativeWriter,
    job: CalibrationJob,
    candidates: Sequence[Sequence[int]],
    spare_bytes: int,
    /,
) -> None: ...

class NativeFile:
    def __init__(self, path: bytes, /) -> None: ...
    weight_bytes: int
    def checksums(self) -> dict[str, int]: ...
    def has(self, name: str, /) -> bool: ...
    def read(self, name: str, /) -> bytes: ...

class Model:
    vocabulary: int
    context: int
    weight_bytes: int
    def token_bytes(self, token: int, /) -> bytes: ...
    def kv_bytes(self, backend: Backend, tokens: int, /) -> int: ...

def tensor_bytes(dtype: str, rows: int, cols: int, /) -> int: ...
def check_spec(text: str, /) -> None: ...
def read_vocabulary(stored: bytes, /) -> list[bytes]: ...
def weight_types() -> list[tuple[str, int, int, str]]: ...
def has_mtp_head(file: NativeFile, /) -> bool: ...

class Sampling:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    ratio_rule: bool
    logit_bias: dict[int, float]

class Constraint: ...

def python_constraint(constraint: object, /) -> Constraint: ...

class Request:
    prompt: list[int]
    boundaries: list[int]
    sampling: Sampling
    constraint: Constraint | None
    max_tokens: int | None
    end_tokens: list[int]
    stop: list[str]
    special_stops: dict[int, str]
    trim_first_space: bool
    logprobs: int | None
    speculate: bool
    rows: int | None
    chain: bool
    trace: bool
    stop_token_ids: set[int]
    min_tokens: int
    prediction: list[int]
    draft_prompts: dict[int, list[int]]
    cache_salt: str
    cache_prompt: bool
    def check(self, vocabulary: int, context: int, has_drafters: bool, /) -> None: ...

class TokenLogprob:
    logprob: float
    top: list[tuple[int, float]]

class TreeOption:
    rows: int
    expected: float
    cost_ms: float

class RoundTrace:
    tree: Tree
    draft_probabilities: list[float]
    calibrated: list[float]
    proposers: list[int]
    sizes: list[TreeOption]
    path: list[int]
    ms: float

class Progress:
    cached: int
    tested: list[int]
    right: list[int]
    rounds: int
    drafted: int
    accepted: int
    prediction_accepted: int
    prediction_rejected: int
    prefill_ms: float
    draft_ms: float
    verify_ms: float
    first_token_ms: float
    last_token_ms: float

class Output:
    tokens: list[int]
    text: bytes
    logprobs: list[TokenLogprob]
    rounds: list[RoundTrace]
    finish_reason: Literal["stop", "length"] | None
    stop: str
    progress: Progress

class EngineBuilder:
    def __init__(self, file: NativeFile, backend: Backend, memory: int, /) -> None: ...
    model: Model
    backend: Backend
    bytes_per_token: int
    kv: str
    def choose_kv(self, name: str, /) -> None: ...
    def kv_loss(self) -> float: ...
    def add_context_drafter(self) -> None: ...
    def add_mtp_head(self, file: NativeFile, exact: bool, /) -> None: ...
    def add_drafter(self, file: NativeFile, exact: bool, /) -> bool: ...
    def add_python_drafter(self, open_session: Callable[[], object], /) -> None: ...
    def build(
        self, context: int | None, cache_bytes: int, clock: Callable[[], float] = ..., /
    ) -> Engine: ...

class Engine:
    def add(self, request: Request, /) -> int: ...
    def step(self) -> None: ...
    def take(self, sequence: int, /) -> Output: ...
    def cancel(self, sequence: int, /) -> None: ...
    def busy(self) -> bool: ...
    def ready(self) -> list[int]: ...
    def pending(self, sequence: int, /) -> tuple[int, bool]: ...
    def failed(self) -> list[int]: ...
    def prefilled(self, sequence: int, /) -> tuple[int, int, float]: ...
    def use_disk(self, folder: bytes, identity: str, capacity: int, /) -> None: ...
    def set_cache_entries(self, most: int, /) -> None: ...
    def set_cache_capacity(self, size: int, /) -> None: ...
    context: int
    memory_limit: int
    cache_bytes: int
    budget: Budget
    kv_blocks_in_use: int

class Scorer:
    def __init__(self, model: Model, backend: Backend, length: int = 0) -> None: ...
    def chunk_size(self) -> int: ...
    def read(self, tokens: Sequence[int], wanted: int, /) -> NDArray[np.float32]: ...
    def score(self, tokens: Sequence[int], alternatives: int, /) -> list[TokenLogprob]: ...
    def branch(self, tree: Tree, /) -> NDArray[np.float32]: ...
    def commit(self, row: int, /) -> None: ...
    def snapshot(self) -> bytes: ...
