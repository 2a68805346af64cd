"""Finds the family of a checkpoint, and a target's published drafter."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Mapping

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models import families
from kapitsa._models.family import Family, Gguf

_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")
_OTHER_WEIGHTS = re.compile(r"-(base|instruct-2507|thinking-2507)")


@functools.cache
def all_families() -> list[Family]:
    modules = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    return [family for found in modules for family in importlib.import_module(found.name).FAMILIES]


def family_of(config: Config) -> Family:
    kind, architecture = config.values.get("model_type"), config.architecture()
    for family in all_families():
        typed = kind in (family.model_type, f"{family.model_type}_text")
        classes = [f"{family.class_prefix}{ending}".lower() for ending in _CLASS_ENDINGS]
        named = architecture.lower() in classes
        if (typed and not architecture) or (named and (typed or kind is None)):
            return family
    known = ", ".join(family.model_type for family in all_families())
    raise KapitsaError(
        f"unknown architecture {architecture or kind} (model_type {kind}): Kapitsa runs {known}"
    )


def gguf_family(architecture: str) -> tuple[Family, Gguf]:
    known = {f.gguf.architecture: (f, f.gguf) for f in all_families() if f.gguf}
    if architecture not in known:
        raise KapitsaError(
            f"unknown GGUF architecture {architecture}: Kapitsa runs {', '.join(known)}"
        )
    return known[architecture]


def known_drafter(name: str, sizes: Mapping[str, int], chat: bool) -> str | None:
    """`name` is the hub id or the path that the target was loaded by.

    A trained drafter fits one set of weights, and successive releases often share their shapes. So
    it goes by the name, which MLX and GGUF copies keep. A path may hold another model's name too,
    so the sizes must also agree.
    """
    spelled = name.lower().replace("_", "-")
    for pair in (pair for family in all_families() for pair in family.drafters):
        rest = spelled.rpartition(pair.name)[2] if pair.name else ""
        named = pair.name in spelled and not _OTHER_WEIGHTS.match(rest)
        if named and pair.sizes.items() <= sizes.items():
            return pair.drafter if chat or pair.for_base is None else pair.for_base
    return None
