"""What a family says about a checkpoint."""

import re
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kapitsa import _core


@dataclass(frozen=True)
class Spec:
    """The decoder's sizes; see csrc/model/spec.h."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    feed_forward: int
    vocabulary: int
    context: int

    def __post_init__(self) -> None:
        _core.check_spec(self.to_text())

    def to_text(self) -> str:
        return "".join(f"{name}={value}\n" for name, value in asdict(self).items())

    @classmethod
    def from_text(cls, text: str) -> "Spec":
        pairs = (line.split("=") for line in text.splitlines())
        return cls(**{name: int(value) for name, value in pairs})


class Expected(NamedTuple):
    """A tensor that the checkpoint must have."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class ModelMapping:
    spec: Spec
    tensors: dict[str, Expected]  # by native name
    constants: dict[str, NDArray[np.float32]]  # native vectors that follow from the config
    tied: bool  # the head is the embedding

    @staticmethod
    def usual_name(name: str) -> str:
        """A tensor's name as transformers saves a causal model, however it was wrapped."""
        name = re.sub(r"^(_orig_mod\.|module\.)+", "", name)  # torch.compile, DDP
        return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"

    @staticmethod
    def is_spare(name: str) -> bool:
        """Older checkpoints carry RoPE tables, which transformers ignores too."""
        return ".rotary_emb." in name
