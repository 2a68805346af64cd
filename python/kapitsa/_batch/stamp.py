"""What decides a job's results, and whether the results of two runs belong in one file."""

import hashlib
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import kapitsa
from kapitsa import _core
from kapitsa._base.home import digest
from kapitsa._embedding.encoder import Encoder
from kapitsa._engine.kv import arithmetic_of
from kapitsa._engine.runtime import Runtime

_UNRECORDED = "unrecorded"


@dataclass(frozen=True)
class JobStamp:
    """The model, the options and the input are digests."""

    started: str  # in ISO 8601, with the time zone
    input: str
    options: str
    precision: str
    model: str
    build: str = _UNRECORDED  # as in the outputs of version 0.1.0
    backend: str = _UNRECORDED  # with its instruction set and KV type

    def other_job(self, new: "JobStamp", same_name: bool) -> str | None:
        """What this came from, if `new` asks for something else. Builds may convert a model
        differently, so between two builds its name counts in place of its digest."""
        if self.precision != new.precision:
            return f"precision {self.precision}, not {new.precision}"
        if self.model != new.model and (self.build == new.build or not same_name):
            return "another model"
        return "other options on the command line" if self.options != new.options else None

    def other_engine(self, new: "JobStamp") -> str | None:
        """What this came from, if `new` asks for the same but may give other bits."""
        if self.build != new.build:
            weights = ", with weights that differ" if self.model != new.model else ""
            return f"another build of Kapitsa ({self.build}, not {new.build}){weights}"
        if self.backend != new.backend:
            return f"the backend {self.backend}, not {new.backend}"
        return None


def stamp_of(
    runtime: Runtime | Encoder, started: str, input_digest: str, options_digest: str
) -> JobStamp:
    """The model's digest is of its contents, so a copy or a new download is the same model."""
    if isinstance(runtime, Encoder):
        model, backend = runtime.digest()[:16], f"onnxruntime {metadata.version('onnxruntime')}"
        return JobStamp(started, input_digest, options_digest, "onnx", model, this_build(), backend)
    settings = runtime.settings
    model = digest(runtime.weights_digest, asdict(settings) | {"fingerprint": ""})[:16]
    backend = arithmetic_of(runtime.builder)
    return JobStamp(
        started, input_digest, options_digest, settings.precision, model, this_build(), backend
    )


@cache
def this_build() -> str:
    """Of the code itself, since builds of one version differ too."""
    code = hashlib.sha256()
    for path in (Path(_core.__file__), *sorted(Path(kapitsa.__file__).parent.rglob("*.py"))):
        code.update(path.read_bytes())
    return f"{kapitsa.__version__}+{code.hexdigest()[:12]}"
