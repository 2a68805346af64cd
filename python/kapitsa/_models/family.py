"""What a file in families/ says about its family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.gguf.vocabulary import PreTokenizer
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import Weights
from kapitsa._models.spec import Spec


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's converter writes the family, beyond what _models/gguf/ knows of all."""

    architecture: str
    end_tokens: tuple[str, ...] = ()  # a file names one, where the original's configs had several
    interleaved_rope: bool = False  # the two halves of each query and key head alternate
    pre_tokenizers: Mapping[str, PreTokenizer] = field(default_factory=dict)
    keys: Mapping[str, str] = field(default_factory=dict)  # to those of config.json
    names: Mapping[str, str] = field(default_factory=dict)  # of its modules, to the usual
    # Further values for config.json, from the architecture's metadata and the file's tensors.
    config: Callable[[Config, Mapping[str, Tensor]], dict[str, Any]] = lambda *_: {}
    # Metadata that some converters leave out or get wrong, from all that a file has.
    mend: Callable[[Config], dict[str, Any]] = lambda _: {}


@dataclass(frozen=True)
class Family:
    model_type: str
    class_prefix: str  # of its classes in transformers
    spec: Callable[[Config], Spec]
    gguf: Gguf | None
    # Parts of its safetensors' names, to those that placement.py looks for.
    names: Mapping[str, str] = field(default_factory=dict)
    # For what the config says of how its safetensors are stored.
    interpret: Callable[[dict[str, Tensor], Config], dict[str, Tensor]] = lambda stored, _: stored
    # For what only the tensors tell.
    adjust: Callable[[Spec, Weights], Spec] = lambda spec, _: spec
    text: Conventions = field(default_factory=Conventions)
