from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

VERSION: str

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

class Backend:
    name: str

def cpu_backend(threads: int, isa: str, /) -> Backend: ...
def cpu_isas() -> list[str]: ...
def usable_cores(root: str, /) -> int: ...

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

class NativeFile:
    def __init__(self, path: bytes, /) -> None: ...
    size: int
    def has(self, name: str, /) -> bool: ...
    def read(self, name: str, /) -> bytes: ...

class Model:
    vocabulary: int
    context: int
    weight_bytes: int

def tensor_bytes(dtype: str, rows: int, cols: int, /) -> int: ...
def check_spec(text: str, /) -> None: ...
def load_model(file: NativeFile, backend: Backend, /) -> Model: ...

class Drafter: ...

def context_drafter() -> Drafter: ...
def model_drafter(target: Model, draft: Model, backend: Backend, /) -> Drafter: ...
def python_drafter(open_session: Callable[[], object], vocabulary: int, /) -> Drafter: ...
def check_same_vocabulary(target: Model, draft: Model, /) -> None: ...

class Sampling:
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float

class Request:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int | None
    end_tokens: list[int]
    stop: list[str]
    trim_first_space: bool
    logprobs: int | None
    speculate: bool
    rows: int | None
    trace: bool
    def check(self, vocabulary: int, context: int, has_drafters: bool, /) -> None: ...

class TokenLogprob:
    logprob: float
    top: list[tuple[int, float]]

class RoundTrace:
    tree: Tree
    draft_probabilities: list[float]
    path: list[int]
    ms: float

class Progress:
    rounds: int
    drafted: int
    accepted: int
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
    progress: Progress

class Engine:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        drafters: Sequence[Drafter],
        context: int,
        clock: Callable[[], float] = ...,
        /,
    ) -> None: ...
    def add(self, request: Request, /) -> int: ...
    def step(self) -> None: ...
    def take(self, sequence: int, /) -> Output: ...
    def cancel(self, sequence: int, /) -> None: ...
    def busy(self) -> bool: ...
    last_stepped: int
    budget: Budget
    kv_blocks_in_use: int

class Scorer:
    def __init__(self, model: Model, backend: Backend, /) -> None: ...
    def pace(self) -> int: ...
    def read(self, tokens: Sequence[int], wanted: int, /) -> NDArray[np.float32]: ...
    def branch(self, tree: Tree, /) -> NDArray[np.float32]: ...
    def commit(self, row: int, /) -> None: ...
    def snapshot(self) -> bytes: ...
