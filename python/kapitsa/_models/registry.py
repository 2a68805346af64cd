"""Finds the family of a checkpoint."""

import functools
import importlib
import pkgutil

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models import families
from kapitsa._models.family import Family, Gguf

_CLASS_ENDINGS = ("ForCausalLM", "ForConditionalGeneration", "Model", "TextModel")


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
    if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
        known += ". For embedding and reranking models, use `kapitsa serve` or `kapitsa batch`"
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
