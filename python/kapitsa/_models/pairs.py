"""The published drafters for a target, from families/drafters.toml."""

import functools
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import resources

from kapitsa._base.model_names import is_named, model_words


@dataclass(frozen=True)
class Pair:
    """A line of that file, which explains the fields."""

    drafter: str
    target: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    thinks: bool = True
    base: str | None = None
    least_mb: int = 0


@functools.cache
def all_pairs() -> dict[str, list[Pair]]:
    text = (resources.files(__package__) / "families" / "drafters.toml").read_text("utf-8")
    return {kind: [Pair(**line) for line in lines] for kind, lines in tomllib.loads(text).items()}


def trained_drafter(name: str, sizes: Mapping[str, int]) -> Pair | None:
    """`name` is the hub id or the absolute path of the target. Successive releases often
    share their sizes, so those alone would not do."""
    for pair in all_pairs()["trained"]:
        if is_named(name, pair.target) and pair.sizes.items() <= sizes.items():
            return pair
    return None


def small_models(name: str, sizes: Mapping[str, int], chat: bool, megabytes: float) -> list[str]:
    """Those that may pay, the best first. The target reads `megabytes` of weights for a token."""
    spelled = "".join(model_words(name))
    fitting = [
        pair.drafter if chat else pair.base or pair.drafter
        for pair in all_pairs()["small"]
        if "".join(model_words(pair.target)) in spelled
        and pair.sizes.items() <= sizes.items()
        and megabytes >= pair.least_mb
    ]
    return list(dict.fromkeys(fitting))
