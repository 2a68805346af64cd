"""Ternary Bonsai in MLX: Qwen3.5 with rotated matrices. Its GGUF files name Qwen3.5 themselves."""

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.rotation import rotation_of, with_rotation
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.weights import usual_name
from kapitsa._models.families import qwen3_5
from kapitsa._models.family import Family


def with_rotations(stored: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    """Signs that the config does not account for are left, and refused as having no place."""
    tensors, names = dict(stored), {usual_name(name): name for name in stored}
    for entry in checks.items("modules in config.json", config.get("modules")):
        if not isinstance(entry, dict):
            raise checks.wrong_type("each of modules in config.json", "an object", entry)
        module = Config(entry, "an entry of modules in config.json")
        path = checks.text(f"path in {module.source}", module.get("path"))
        if not (block := module.size("block", allowed=range(2**31))):
            continue
        weight, signs = (names.get(usual_name(f"{path}.{part}")) for part in ("weight", "signs"))
        if weight is None or signs is None or signs not in tensors:
            raise KapitsaError(
                f"config.json lists {path[:80]!r} as rotated, but twice, or without its weight "
                "and signs among the tensors"
            )
        if module.flag("embedding") != path.endswith("embed_tokens"):
            raise KapitsaError(f"embedding in config.json is wrong for the module {path}")
        rotation = rotation_of(f"the module {path}", tensors.pop(signs).floats(), block)
        tensors[weight] = with_rotation(stored[weight], rotation)
    return tensors


FAMILIES = [
    Family(
        "prism_hadamard_qwen35",
        "Qwen3_5",
        qwen3_5.dense,
        None,
        adjust=qwen3_5.adjust,
        text=qwen3_5.TEXT,
        interpret=with_rotations,
    )
]
