"""One view of a block drafter's config, whichever way it was packaged.

z-lab and ModelOpt keep the drafter's settings under `dflash_config` or at the top level, and
DeepSpec at the top level. speculators keeps the backbone's under `transformer_layer_config`.

A mistake here leaves the text right and only lowers acceptance, so nothing is guessed.
"""

from dataclasses import dataclass
from typing import Any

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._models.common import first_sliding_layer

KINDS = ("dflash", "dflash2", "dspark", "lilicorr")  # in the order of csrc/draft/block/block_model

_OTHER_DRAFTERS = ("eagle", "medusa")
# By key: the only value that is implemented.
_VARIANTS = {
    "attention_sink_bias": False,
    "final_logit_softcapping": 0,
    "rope_is_neox_style": True,
    "use_aux_hidden_state": True,
}


def is_block_drafter(values: dict[str, Any]) -> bool:
    """Or any other trained drafter, which `read_config` then refuses by name."""
    name = Config(values).architecture().lower()
    marked = "dflash_config" in values or "speculators_model_type" in values
    return marked or any(kind in name for kind in KINDS + _OTHER_DRAFTERS)


@dataclass(frozen=True)
class BlockConfig:
    kind: str
    values: Config  # the backbone's keys and the drafter's, at one level
    block: int
    from_anchor: bool  # the anchor's row predicts too
    target_layers: list[int]  # whose outputs it reads
    windows: list[int]  # these two for each layer; 0 for none
    causal: list[bool]


def read_config(stored: dict[str, Any]) -> BlockConfig:
    top = Config(stored)
    speculators = "speculators_model_type" in stored
    backbone = Config(top.section("transformer_layer_config")) if speculators else top
    values = backbone.merged(stored).merged(top.section("dflash_config"))
    kind = _kind(top, values)
    _refuse_variants(top, backbone, values)

    block = checks.integer("block_size in config.json", values.get("block_size"), range(1, 65))
    from_anchor = _from_anchor(top, values, kind, block)
    if block == 1 and not from_anchor:
        raise KapitsaError("block_size is 1, which leaves no row for a guess")
    sliding = _sliding_layers(values)
    windows = _windows(values, sliding)
    causal = [_is_causal(top, values, kind, slides) for slides in sliding]
    return BlockConfig(kind, values, block, from_anchor, _target_layers(values), windows, causal)


def _kind(top: Config, values: Config) -> str:
    name = str(top.values.get("speculators_model_type") or top.architecture())
    projector = str(values.values.get("projector_type", ""))
    if projector and projector not in KINDS:
        raise KapitsaError(f"drafters with projector_type {projector} are not supported")
    for kind in reversed(KINDS):
        if kind in f"{name} {projector}".lower() and kind != "dflash":
            return kind
    if "dflash" not in name.lower() and "dflash_config" not in top.values:
        raise KapitsaError(
            f"{name} drafters are not supported: Kapitsa has {', '.join(KINDS)} and eagle3"
        )
    if "lilicorr_candidate_topk" in values.values:
        return "lilicorr"
    if values.values.get("selector_rank"):
        return "dflash2"
    return "dspark" if values.values.get("markov_rank") else "dflash"


def _refuse_variants(top: Config, backbone: Config, values: Config) -> None:
    architecture, family = top.architecture(), str(backbone.get("model_type", "qwen3"))
    if architecture.startswith(("Qwen35", "Gemma")) or not family.startswith(("qwen3", "llama")):
        raise KapitsaError(
            f"the drafter's backbone ({architecture}, model_type {family}) is not supported: "
            "only the plain Qwen3 one is"
        )
    for key, implemented in _VARIANTS.items():
        if values.get(key, implemented) != implemented:
            raise KapitsaError(f"drafters with {key}={values.get(key)} are not supported")
    hidden = values.size("hidden_size")
    if values.size("target_hidden_size", hidden) != hidden:
        raise KapitsaError(
            f"a drafter whose target_hidden_size ({values.get('target_hidden_size')}) differs from "
            f"its own ({hidden}) is not supported"
        )


def _from_anchor(top: Config, values: Config, kind: str, block: int) -> bool:
    for key in ("sample_from_anchor", "shift_label"):  # the second is ModelOpt's
        if key in values.values:
            return values.flag(key)
    if "speculators_model_type" not in top.values:
        return kind == "dspark"
    methods = top.section("speculators_config").get("proposal_methods")
    if isinstance(methods, list) and methods and isinstance(methods[0], dict):
        return methods[0].get("speculative_tokens") == block
    raise KapitsaError("config.json has neither sample_from_anchor nor proposal_methods")


def _target_layers(values: Config) -> list[int]:
    """The layers whose outputs it reads, from 0."""
    if "aux_hidden_state_layer_ids" in values.values:  # these count the embedding as 0
        key, shift = "aux_hidden_state_layer_ids", 1
    elif "target_layer_ids" in values.values or "num_target_layers" not in values.values:
        key, shift = "target_layer_ids", 0
    else:
        count, layers = values.size("num_hidden_layers"), values.size("num_target_layers")
        if count == 1:
            return [layers // 2]
        return [round(1 + at * (layers - 4) / (count - 1)) for at in range(min(count, 2**16))]
    read = [layer - shift for layer in checks.integers(f"{key} in config.json", values.get(key))]
    if not read or min(read) < -1:
        raise KapitsaError(f"{key} in config.json must list layers, not {values.get(key)}")
    return read


def _sliding_layers(values: Config) -> list[bool]:
    layers = checks.integer("num_hidden_layers", values.get("num_hidden_layers"), range(1, 1025))
    if "layer_types" in values.values:
        kinds = values.layer_types(layers, "full_attention", "sliding_attention")
        return [kind == "sliding_attention" for kind in kinds]
    first = first_sliding_layer(values) if "sliding_window" in values.values else None
    return [first is not None and index >= first for index in range(layers)]


def _windows(values: Config, sliding: list[bool]) -> list[int]:
    if values.flag("use_swa"):  # it leaves each layer's type, and so its causality, as it is
        return [values.size("swa_window_size", values.values.get("sliding_window"))] * len(sliding)
    return [values.size("sliding_window") if slides else 0 for slides in sliding]


def _is_causal(top: Config, values: Config, kind: str, sliding: bool) -> bool:
    if "speculators_model_type" in top.values:
        default = Config({"sliding_window_non_causal": kind == "dflash2"})
        return sliding and not default.merged(top.values).flag("sliding_window_non_causal")
    if "is_causal" in top.values:
        return top.flag("is_causal")
    return values.flag("causal") if "causal" in values.values else sliding
