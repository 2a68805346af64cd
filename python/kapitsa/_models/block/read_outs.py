"""The tensors and settings of each read-out; csrc/draft/block/ has their maths."""

from collections.abc import Callable

import numpy as np

from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._models.block.parts import Parts


def _dflash2(parts: Parts) -> None:
    rank = parts.values.size("selector_rank")
    parts.values.size("conv_kernel_size")  # its convolutions are not optional
    parts.settings |= {"rank": rank, "children": parts.values.size("selector_top_k")}
    parts.linear("selector.query", "candidate_selector.hidden_projection", rank, parts.spec.hidden)
    for table in ("predecessor", "successor"):
        stored = f"candidate_selector.{table}_codebook"
        parts.matrix(f"selector.{table}", f"{stored}|{stored}.weight", parts.spec.vocabulary, rank)


def _dspark(parts: Parts) -> None:
    values, hidden = parts.values, parts.spec.hidden
    rank = checks.integer("markov_rank in config.json", values.get("markov_rank"), range(2**14))
    parts.settings["rank"] = rank

    def markov(native: str, module: str, rows: int, columns: int, bias: bool = False) -> None:
        parts.linear(f"markov.{native}", f"markov_head.{module}|{module}", rows, columns, bias)

    if rank:
        kinds = ("vanilla", "gated", "rnn")
        kind = checks.choice("markov_head_type", values.get("markov_head_type", "vanilla"), kinds)
        markov("table", "markov_w1", parts.spec.vocabulary, rank)
        markov("out", "markov_w2", parts.scored, rank)
        if kind == "gated":
            markov("gate", "gate_proj", rank, hidden + rank, bias=True)
        if kind == "rnn":
            markov("cell", "joint_proj", 3 * rank, 2 * rank + hidden, bias=True)
    head = "confidence_head.proj|confidence_proj"
    stored = parts.weights.peek(parts.find(head, ".weight"))
    if stored or values.flag("enable_confidence_head") or values.flag("use_confidence_head"):
        sees_parent = rank > 0 and (stored is None or stored.shape[-1] != hidden)
        parts.settings["confidence_sees_parent"] = int(sees_parent)
        parts.linear("confidence", head, 1, hidden + rank * sees_parent, bias=True)


def _lilicorr(parts: Parts) -> None:
    values, hidden = parts.values, parts.spec.hidden
    if parts.slots == parts.block:
        raise KapitsaError("LiLiCorr with sample_from_anchor is not supported")
    width = checks.integer("lilicorr_hidden_size", values.get("lilicorr_hidden_size")) or hidden
    wide = int(width * values.positive("lilicorr_mlp_ratio"))
    factors, layers = values.size("lilicorr_factor_dim"), values.size("lilicorr_num_layers")
    children, heads = values.size("lilicorr_candidate_topk"), values.size("lilicorr_num_heads")
    parts.settings |= {"width": width, "feed_forward": wide, "factors": factors, "layers": layers}
    parts.settings |= {"children": children, "heads": heads}

    def within(stored: str) -> str:
        return "|".join(f"lilicorr.{name}" for name in stored.split("|"))

    def linear(native: str, module: str, rows: int, columns: int) -> None:
        parts.linear(f"lattice.{native}", within(module), rows, columns, bias=True)

    def vector(native: str, stored: str, *shape: int) -> None:
        parts.vector(f"lattice.{native}", within(stored), *shape)

    if width != hidden:
        linear("token", "token_proj", width, hidden)
    linear("hidden", "pass_hidden_proj", width, hidden)
    vector("feature_norm", "feature_norm.weight|feature_mlp.0.weight", 5)
    vector("feature_norm.bias", "feature_norm.bias|feature_mlp.0.bias", 5)
    linear("feature_up", "feature_mlp.up_proj|feature_mlp.1", width, 5)
    linear("feature_down", "feature_mlp.down_proj|feature_mlp.3", width, width)
    for index in range(layers):
        at = f"layers.{index}"
        vector(f"{at}.attention_norm", f"{at}.attn_norm.weight", width)
        parts.matrix(
            f"lattice.{at}.attention_in", within(f"{at}.attn.in_proj_weight"), 3 * width, width
        )
        vector(f"{at}.attention_in.bias", f"{at}.attn.in_proj_bias", 3 * width)
        linear(f"{at}.attention_out", f"{at}.attn.out_proj", width, width)
        vector(f"{at}.feed_forward_norm", f"{at}.mlp_norm.weight", width)
        linear(f"{at}.up", f"{at}.mlp.up_proj|{at}.mlp.0", wide, width)
        linear(f"{at}.down", f"{at}.mlp.down_proj|{at}.mlp.2", width, wide)
    vector("final_norm", "output_norm.weight", width)
    linear("context", "context_proj", width, hidden)
    vector("context_norm", "anchor_norm.weight", width)
    linear("factor", "factor_input_proj", width, 3 * width)
    linear("outgoing", "out_head", factors, width)
    linear("incoming", "in_head", factors, width)
    linear("start", "anchor_out_head", factors, width)
    _lattice_tables(parts, width, children, heads)


def _lattice_tables(parts: Parts, width: int, children: int, heads: int) -> None:
    """What depends only on a candidate's place in the lattice is worked out here, once."""
    take = parts.weights.take
    by_slot = take("model.lilicorr.slot_embedding", 1, 1, parts.slots, 1, width)
    by_rank = take("model.lilicorr.rank_embedding", 1, 1, 1, children, width)
    relative = take("model.lilicorr.relative_slot_bias", heads, 2 * parts.block - 1)
    same = take("model.lilicorr.same_slot_bias", heads)
    slots = np.repeat(np.arange(parts.slots), children)
    distance = slots[:, None] - slots
    bias = relative.floats()[:, distance + parts.block - 1]
    bias += same.floats()[:, None, None] * (distance == 0)
    parts.tensors["lattice.places"] = by_slot.with_values(by_slot.floats() + by_rank.floats())
    parts.tensors["lattice.attention_bias"] = relative.with_values(bias)
    for native, key in (("length_epsilon", "vector_eps"), ("scale", "logit_scale")):
        value = np.array([parts.values.positive(f"lilicorr_{key}")])
        parts.tensors[f"lattice.{native}"] = same.with_values(value)


READ_OUTS: dict[str, Callable[[Parts], None]] = {
    "dflash": lambda _: None,
    "dflash2": _dflash2,
    "dspark": _dspark,
    "lilicorr": _lilicorr,
}
