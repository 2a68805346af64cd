"""LoRA adapters, as PEFT and mlx-lm save them, merged into a checkpoint's tensors."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats import mlx
from kapitsa._formats.config import Config
from kapitsa._formats.folder import ADAPTER_CONFIG, NOT_TEXT, model_safetensors, read_json
from kapitsa._formats.module_patterns import ModulePatterns
from kapitsa._formats.safetensors_file import list_tensors
from kapitsa._formats.tensors import Block, Tensor, as_floats
from kapitsa._formats.weight_types import FLOATS
from kapitsa._formats.weights import usual_name

Floats = NDArray[np.float32]

WEIGHTS = ("adapter_model.safetensors", "adapters.safetensors")  # PEFT's, and mlx-lm's

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_magnitude_vector": "length",
    "lora_magnitude_vector.weight": "length",
    "lora_embedding_A": "up",
    "lora_embedding_B": "down",
    "lora_a": "down",
    "lora_b": "up",
    "m": "length",
}
_PART = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _ROLES))})")
_LONGEST_NAME, _HIGHEST_RANK = 512, 4096
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "fine_tune_type": ("lora", "dora"),
    # Other ways to start change the base's weights too, which the adapter's files do not record.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(_UNSUPPORTED, (False, [], {})),
}


def weights_among(where: str, names: Collection[str]) -> str:
    if ADAPTER_CONFIG not in names:
        raise KapitsaError(f"{where} is not an adapter: it has no {ADAPTER_CONFIG}")
    if (found := next((name for name in WEIGHTS if name in names), None)) is None:
        raise KapitsaError(f"the adapter {where} has no {' or '.join(WEIGHTS)}")
    return found


def _names_in(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise KapitsaError(f"cannot read {folder}: {error.strerror}") from None


def is_alone(folder: Path) -> bool:
    """Whether it holds an adapter and no model."""
    names = _names_in(folder)
    return ADAPTER_CONFIG in names and not model_safetensors(names)


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file = folder / weights_among(str(folder), _names_in(folder))
        if not self.file.is_file():
            raise KapitsaError(f"{self.file} is not a plain file")
        self._config = config = Config(read_json(folder / ADAPTER_CONFIG), ADAPTER_CONFIG)
        self._from_mlx = self.file.name == WEIGHTS[1]
        for key, allowed in _ALLOWED.items():
            if key in config and config.get(key) not in allowed:
                raise KapitsaError(
                    f"{key} in {folder / ADAPTER_CONFIG} is {config.get(key)!r}, which is not "
                    "supported: merge this adapter with the program that made it"
                )
        self._alphas = Config(config.section("alpha_pattern"), ADAPTER_CONFIG)
        self._patterns = ModulePatterns(self._alphas.values, f"alpha_pattern in {ADAPTER_CONFIG}")

    def base(self) -> tuple[str, str | None]:
        """The path or hub id of the model that it was trained on, and the revision if noted."""
        values = self._config.values
        base = values.get("base_model_name_or_path") or values.get("model")
        if not base:
            raise KapitsaError(
                f"the adapter {self.folder} names no base: load that, with this as adapter"
            )
        revision = checks.text(f"revision in {ADAPTER_CONFIG}", values.get("revision", ""))
        return checks.text(f"the base model in {ADAPTER_CONFIG}", base), revision or None

    def merged_into(self, stored: dict[str, Tensor], unused: tuple[str, ...]) -> dict[str, Tensor]:
        """Nothing is worked out until a tensor's rows are read. `unused` has the starts of names
        that the model never reads, and that a checkpoint may therefore lack."""
        tensors, names = dict(stored), {usual_name(name): name for name in stored}
        pairs: dict[str, dict[str, Tensor]] = defaultdict(dict)
        whole: dict[str, Tensor] = {}  # PEFT's modules_to_save, biases and resized tables
        for name, tensor in list_tensors([self.file], {}).items():
            if NOT_TEXT.search(name):
                continue
            if len(name) > _LONGEST_NAME or 0 in tensor.shape:
                raise KapitsaError(f"tensor {name[:80]} in {self.file} is empty or misnamed")
            name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if usual_name(name).startswith(unused):
                continue
            if match := _PART.fullmatch(name):
                pairs[match[1]][match[2]] = tensor
            else:
                whole[usual_name(name)] = tensor
        if not pairs and not whole:
            raise KapitsaError(f"{self.file} has no tensors for the text model")

        changed = {*(usual_name(f"{module}.weight") for module in pairs), *whole}
        if _HEAD in changed or (_EMBEDDING in changed and not self._keeps_tables_tied()):
            _untie(tensors, names)
        for name, tensor in whole.items():
            tensors[self._place(names, name, tensor)] = tensor
            for kind in ("scales", "biases") if name.endswith(".weight") else ():
                tensors.pop(names[name].removesuffix("weight") + kind, None)
        for module, parts in pairs.items():
            own = self._place(names, usual_name(f"{module}.weight"), next(iter(parts.values())))
            tensors[own] = self._merged(module, parts, tensors, own)
        return tensors

    def _keeps_tables_tied(self) -> bool:
        """Otherwise a change to the embedding leaves a head that shared its weights as it was."""
        return self._from_mlx or self._config.flag("ensure_weight_tying")

    def _place(self, names: dict[str, str], name: str, tensor: Tensor) -> str:
        if name not in names:
            raise KapitsaError(
                f"tensor {tensor.name} in {self.file} has no place in the model: "
                "the adapter is for another one"
            )
        return names[name]

    def _scale(self, module: str, rank: int) -> float:
        config = self._config
        if self._from_mlx:
            return Config(config.section("lora_parameters"), ADAPTER_CONFIG).positive("scale")
        own = self._patterns.first_for(module)
        alpha = config.positive("lora_alpha", 8) if own is None else self._alphas.positive(own)
        return alpha / float(rank**0.5 if config.flag("use_rslora") else rank)

    def _merged(
        self, module: str, parts: dict[str, Tensor], tensors: dict[str, Tensor], name: str
    ) -> Tensor:
        """weight + scale * up @ down. DoRA then gives each row a length of its own."""
        roles = {_ROLES[kind]: tensor for kind, tensor in parts.items()}
        is_table = "lora_embedding_A" in parts or (self._from_mlx and "embed_tokens" in module)
        if not roles.keys() >= {"up", "down"} or (
            "lora_embedding_A" in parts and "length" in roles
        ):
            raise KapitsaError(f"{self.file} has only {' and '.join(parts)} for {module}")
        up, down = roles["up"].floats(), roles["down"].floats()
        if self._from_mlx and is_table:
            up, down = down, up
        elif is_table or (self._from_mlx and up.ndim == 2):
            up, down = up.T, down.T
        length = roles["length"].floats().reshape(-1, 1) if "length" in roles else None

        base, stem = tensors[name], name.removesuffix("weight")
        if (scales := tensors.pop(f"{stem}scales", None)) and down.ndim > 1:
            base = mlx.combine(base, scales, tensors.pop(f"{stem}biases", None), down.shape[-1])
        fits = (
            up.ndim == down.ndim == len(base.shape) > 1
            and up.shape[:-1] == base.shape[:-1]
            and down.shape == (*base.shape[:-2], up.shape[-1], base.shape[-1])
            and (length is None or len(length) == base.rows)
        )
        if not fits:
            raise KapitsaError(
                f"the adapter's {module} in {self.file} does not fit the model's, of shape "
                f"{list(base.shape)}: the adapter is for another model"
            )
        if (rank := up.shape[-1]) > _HIGHEST_RANK:
            raise KapitsaError(f"{module} in {self.file} has rank {rank}, over {_HIGHEST_RANK}")
        scale, downs = self._scale(module, rank), down.reshape(-1, *down.shape[-2:])
        ups, height = up.reshape(base.rows, -1), base.shape[-2]

        def reader(rows: slice) -> Block:
            weights = _floats(base, rows)
            for matrix in range(rows.start // height, -(-rows.stop // height)):  # of a stack
                first, last = (
                    max(rows.start, matrix * height),
                    min(rows.stop, (matrix + 1) * height),
                )
                weights[first - rows.start : last - rows.start] += scale * (
                    ups[first:last] @ downs[matrix]
                )
            if length is not None:
                weights *= length[rows] / np.linalg.norm(weights, axis=1, keepdims=True)
            return Block.plain(weights.view(np.uint8))

        # At 4 bits, most of an adapter's change would be rounded away.
        requantize = "q8" if base.quantized_bits else ""
        return replace(
            base, dtype="f32", reader=reader, quantized_bits=0, requantize=requantize, rotation=None
        )


def _untie(tensors: dict[str, Tensor], names: dict[str, str]) -> None:
    for kind in ("weight", "scales", "biases"):
        head, embedding = (name.replace("weight", kind) for name in (_HEAD, _EMBEDDING))
        if embedding in names and head not in names:
            names[head], tensors[head] = head, tensors[names[embedding]]


def _floats(tensor: Tensor, rows: slice) -> Floats:
    if tensor.dtype in FLOATS:
        return as_floats(tensor.read(rows).values, tensor.dtype)
    return mlx.dequantize(tensor, rows)
