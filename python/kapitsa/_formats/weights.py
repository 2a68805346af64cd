"""A checkpoint's tensors, as a family claims them one by one."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kapitsa._base.errors import KapitsaError
from kapitsa._formats import mlx
from kapitsa._formats.folder import NOT_TEXT
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weight_types import FLOATS

# RoPE tables of older checkpoints, and what is not used of an MTP head.
_SPARE = re.compile(r"\.(rotary_emb|mtp)\.")


def usual_name(name: str) -> str:
    """A tensor's name as transformers saves a causal text model, however it was wrapped."""
    name = re.sub(r"^(_orig_mod\.|module\.)+", "", name)  # torch.compile, DDP
    name = re.sub(r"^(model\.)?(language_model\.)+", "", name)  # multimodal: original, and MLX
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


class Weights:
    """Every tensor that is claimed must fit, and in the end none but spares may be left."""

    def __init__(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        source: Path,
        config: str,
        own_names: Callable[[str], list[str]] = lambda _: [],
    ) -> None:
        """`own_names` gives what the file would call a tensor, where that is not its usual name."""
        self._own_names = own_names
        self._source = source
        self._config = config  # what to call the place that the sizes came from
        self._left: dict[str, Tensor] = {}
        for name, tensor in tensors:
            if (first := self._left.setdefault(usual_name(name), tensor)) is not tensor:
                raise KapitsaError(
                    f"{source} has one tensor under two names: {first.name} and {tensor.name}"
                )

    def peek(self, name: str) -> Tensor | None:
        return self._left.get(name)

    def missing(self, *names: str) -> KapitsaError:
        """For a tensor that may come under these names, of which the first is the most usual."""
        own = [own for name in names for own in self._own_names(name)]
        return KapitsaError(
            f"tensor {' or '.join(own or names[:1])} is missing from {self._source}"
        )

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._left:
            raise self.missing(name)
        tensor = self._left.pop(name)
        module = name.removesuffix(".weight")
        if len(shape) > 1 and (scales := self._left.pop(f"{module}.scales", None)):
            biases = self._left.pop(f"{module}.biases", None)
            tensor = mlx.combine(tensor, scales, biases, shape[-1])
            tensor = mlx.without_biases(tensor, scales, biases)
        if tensor.dtype not in FLOATS and not (tensor.quantized_bits and len(shape) > 1):
            raise KapitsaError(
                f"tensor {tensor.name} is {tensor.dtype}, not one of {', '.join(FLOATS)}"
            )
        if tensor.shape != shape:
            raise KapitsaError(
                f"tensor {tensor.name} in {tensor.file} has shape {list(tensor.shape)}, "
                f"but {self._config} implies {list(shape)}"
            )
        return tensor

    def take_integers(self, name: str, count: int) -> NDArray[np.int64]:
        tensor = self._left.pop(name, None)
        if tensor is None or tensor.dtype not in ("i32", "i64") or tensor.shape != (count,):
            raise KapitsaError(f"{self._source} needs a tensor {name} of {count} integers")
        return tensor.integers()

    def drop(self, *names: str) -> None:
        for name in names:
            self._left.pop(name, None)

    def drop_under(self, starts: tuple[str, ...]) -> None:
        self.drop(*[name for name in self._left if name.startswith(starts)])

    def check_none_left(self) -> None:
        for name, tensor in self._left.items():
            if not (tensor.spare or _SPARE.search(name) or NOT_TEXT.search(name)):
                raise KapitsaError(
                    f"tensor {tensor.name} in {tensor.file} has no place under {self._config}"
                )
