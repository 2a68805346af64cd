"""Finds the checkpoint's tensor for each of the decoder's, under the names of transformers."""

from functools import partial

import numpy as np

from kapitsa._base.errors import KapitsaError, notice
from kapitsa._formats.tensors import Tensor, side_by_side
from kapitsa._formats.weights import Weights
from kapitsa._models.feed_forwards import FeedForwards
from kapitsa._models.ngram_table import hash_constants
from kapitsa._models.placed import Placed, linear, parted, scaled, under
from kapitsa._models.spec import (
    Attention,
    DeltaNet,
    Dense,
    DenseAndExperts,
    Experts,
    Indexer,
    Layer,
    NgramTable,
    ShortConvolution,
    Spec,
)

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
# The same module is the norm before the feed-forward in one, and that after attention in the other.
_PRE_NORM = {"feed_forward_norm": "post_attention_layernorm"}
_PRE_AND_POST_NORMS = {
    "mixer_post_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_post_norm": "post_feedforward_layernorm",
}
_SIDE_BY_SIDE_NORMS = {
    "dense_post_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_post_norm": "post_feedforward_layernorm_2",
}


def unused_modules(spec: Spec) -> tuple[str, ...]:
    """The starts of their names. Some checkpoints keep them, in layers that share keys."""
    return tuple(
        f"model.layers.{index}.self_attn.{module}."
        for index, layer in enumerate(spec.layers)
        if isinstance(layer.mixer, Attention) and layer.mixer.kv_source is not None
        for module in ("k_proj", "v_proj", "k_norm")
    )


def place_tensors(spec: Spec, weights: Weights) -> Placed:
    placement = Placement(spec, weights)
    placed = placement.everything()
    try:
        placed |= placement.mtp_head()
    except KapitsaError as error:  # the model itself is whole
        notice(f"leaving out the MTP head, because {error}")
    weights.check_none_left()
    return placed


class Placement:
    def __init__(self, spec: Spec, weights: Weights, attention_inputs: int = 0) -> None:
        """By default attention reads rows of the hidden size."""
        self._spec = spec
        self._attention_width = attention_inputs or spec.hidden
        self._hidden = spec.hidden
        self._weights = weights
        self._linear = partial(linear, weights)
        self._feed_forwards = FeedForwards(weights, spec.hidden)

    def everything(self) -> Placed:
        self._weights.drop_under(unused_modules(self._spec))
        placed = self._tables() | self._per_layer_tables()
        for index, layer in enumerate(self._spec.layers):
            placed |= under(f"layers.{index}", self.layer(f"model.layers.{index}", layer))
            if layer.ngrams:
                placed |= under(f"layers.{index}.ngram", self._ngrams(index, layer.ngrams))
        if self._spec.streams:
            return placed | under("final_gates", self._gates("model.hyper_connection_mixer", False))
        # The head is linear, so a factor on the logits can go into the norm before it.
        gain = scaled(self._norm("model.norm", self._hidden), self._spec.logit_scale)
        return placed | {"final_norm": gain}

    def mtp_head(self) -> Placed:
        """If the checkpoint has kept it. Of several layers it takes the first."""
        hidden, streams, peek = self._hidden, self._spec.streams, self._weights.peek
        in_halves = peek("model.mtp.fc_hidden.weight")
        if self._spec.mtp_layer is None or not (in_halves or peek("model.mtp.fc.weight")):
            return {}
        placed = {
            "embedding_norm": self._norm("model.mtp.pre_fc_norm_embedding", hidden),
            "hidden_norm": self._norm("model.mtp.pre_fc_norm_hidden", hidden * max(streams, 1)),
        }
        if in_halves:
            names = (f"model.mtp.fc_{half}.weight" for half in ("embedding", "hidden"))
            placed["join"] = side_by_side(*(self._weights.take(n, hidden, hidden) for n in names))
        else:
            placed |= self._linear("join", "model.mtp.fc", hidden, 2 * hidden)
        placed |= under("layer", self.layer("model.mtp.layers.0", self._spec.mtp_layer))
        if streams:
            placed |= under("final_gates", self._gates("model.mtp.hyper_connection_mixer", False))
        else:
            placed["final_norm"] = self._norm("model.mtp.norm", hidden)
        return under("mtp", placed)

    def _tables(self) -> Placed:
        """A tied pair may be saved under either name or both. If they differ, they are not tied."""
        take, shape = self._weights.take, (self._spec.vocabulary, self._spec.hidden)
        if self._spec.tied and not self._weights.peek(_HEAD):
            return {"embedding": take(_EMBEDDING, *shape)}
        if self._spec.tied and not self._weights.peek(_EMBEDDING):
            return {"embedding": take(_HEAD, *shape)}
        embedding, head = take(_EMBEDDING, *shape), take(_HEAD, *shape)
        same = self._spec.tied and head.equals(embedding)
        return {"embedding": embedding} | ({} if same else {"head": head})

    def _per_layer_tables(self) -> Placed:
        if not (size := self._spec.per_layer_size):
            return {}
        vocabulary, width = self._spec.vocabulary, size * len(self._spec.layers)
        found = self._weights.peek(name := "model.embed_tokens_per_layer.weight")
        rows = max(found.rows if found else 0, vocabulary)  # GGUF unpads the other table only
        placed = {
            "embedding": self._weights.take(name, rows, width).pick(np.arange(vocabulary)),
            **self._linear("projection", "model.per_layer_model_projection", width, self._hidden),
            "norm": self._norm("model.per_layer_projection_norm", size),
        }
        return under("per_layer", placed)

    def layer(self, at: str, layer: Layer) -> Placed:
        placed = self._layer_norms(at, layer)
        if isinstance(layer.mixer, DeltaNet):
            placed |= under("delta", self._delta(f"{at}.linear_attn", layer.mixer))
        elif isinstance(layer.mixer, ShortConvolution):
            placed |= under("convolution", self._convolution(f"{at}.conv", layer.mixer))
        else:
            placed |= under("attention", self._attention(f"{at}.self_attn", layer.mixer))
        placed |= self._feed_forward(at, layer.feed_forward)
        if size := self._spec.per_layer_size:
            placed |= self._linear(
                "embedding.gate", f"{at}.per_layer_input_gate", size, self._hidden
            )
            placed |= self._linear(
                "embedding.out", f"{at}.per_layer_projection", self._hidden, size
            )
            placed |= self._norms(at, {"embedding.post_norm": "post_per_layer_input_norm"})
        if layer.scaled_output:
            placed["output_scale"] = self._weights.take(f"{at}.layer_scalar", 1)
        return placed

    def _layer_norms(self, at: str, layer: Layer) -> Placed:
        if self._spec.streams:
            placed = under("mixer_gates", self._gates(f"{at}.attn_hyper_connection"))
            return placed | under("feed_forward_gates", self._gates(f"{at}.mlp_hyper_connection"))
        norms = _PRE_AND_POST_NORMS if layer.post_norms else _PRE_NORM
        if not layer.post_norms and self._weights.peek(f"{at}.pre_feedforward_layernorm.weight"):
            norms = {"feed_forward_norm": "pre_feedforward_layernorm"}
        return self._norms(at, {"mixer_norm": "input_layernorm"} | norms)

    def _gates(self, at: str, writes: bool = True) -> Placed:
        count, rank = self._spec.streams, self._spec.stream_rank
        width = count * self._hidden
        placed = {"norm": self._norm(f"{at}.hc_norm", width)}
        down = self._weights.peek(f"{at}.input_mix_weight_down.weight")
        if writes and down and down.rows == rank + count:
            both = self._linear("", f"{at}.input_mix_weight_down", rank + count, width)
            placed |= parted(both, down=np.arange(rank), inject=rank + np.arange(count))
        else:
            placed |= self._linear("down", f"{at}.input_mix_weight_down", rank, width)
            if writes:
                placed |= self._linear("inject", f"{at}.block_inject_weight", count, width)
        return placed | self._linear("up", f"{at}.input_mix_weight_up", width, rank)

    def _ngrams(self, index: int, table: NgramTable) -> Placed:
        at, width = f"model.layers.{index}.ple", self._spec.streams * self._hidden
        inputs = table.all_heads * table.width
        placed = {
            **self._linear("key", f"{at}.key_proj", width, inputs),
            **self._linear("value", f"{at}.value_proj", self._hidden, inputs),
            "key_norm": self._norm(f"{at}.norm_key", width),
            "query_norm": self._norm(f"{at}.norm_query", width),
            "convolution_norm": self._norm(f"{at}.norm_conv", width),
            "taps": self._taps(f"{at}.conv1d.weight", width, table.taps),
        }
        return placed | hash_constants(self._weights, f"{at}.ple_embedding", table, placed["taps"])

    def _indexer(self, at: str, indexer: Indexer) -> Placed:
        hidden, size, queries = self._hidden, indexer.size, indexer.heads * indexer.size
        if self._weights.peek(f"{at}.q_proj.weight"):
            placed = self._linear("query", f"{at}.q_proj", queries, hidden)
            placed |= self._linear("key", f"{at}.k_proj", size, hidden)
        else:
            both = self._linear("", f"{at}.index_qk_proj", queries + size, hidden)
            placed = parted(both, query=np.arange(queries), key=queries + np.arange(size))
        return placed | {
            "query_norm": self._norm(f"{at}.q_layernorm", size),
            "key_norm": self._norm(f"{at}.k_layernorm", size),
        }

    def _feed_forward(self, at: str, part: Dense | Experts | DenseAndExperts) -> Placed:
        if isinstance(part, Dense):
            return under("feed_forward", self._feed_forwards.dense(f"{at}.mlp", part))
        if isinstance(part, Experts):
            return self._feed_forwards.mixture(f"{at}.mlp", part)
        take, hidden = self._weights.take, self._hidden
        return {
            **self._feed_forward(at, part.dense),
            **self._feed_forward(at, part.experts),
            **self._norms(at, _SIDE_BY_SIDE_NORMS),
            "router_norm": scaled(take(f"{at}.router.scale", hidden), hidden**-0.5),
            "experts.scales": take(f"{at}.router.per_expert_scale", part.experts.count),
        }

    def _norms(self, at: str, modules: dict[str, str]) -> Placed:
        return {name: self._norm(f"{at}.{own}", self._hidden) for name, own in modules.items()}

    def _norm(self, module: str, size: int) -> Tensor:
        gain = self._weights.take(f"{module}.weight", size)
        return gain.with_values(gain.floats() + 1) if self._spec.zero_centred_norms else gain

    def _attention(self, at: str, attention: Attention) -> Placed:
        size, queries = attention.head_size, attention.heads * attention.head_size
        placed = self._attention_inputs(at, attention)
        placed |= self._linear("out", f"{at}.o_proj", self._hidden, queries, attention.out_bias)
        if attention.head_norms:
            placed["query_norm"] = self._norm(f"{at}.q_norm", size)
        if attention.head_gates:
            placed |= self._linear("head_gate", f"{at}.gate_proj", attention.heads, self._hidden)
        if attention.indexer:
            placed |= under("index", self._indexer(f"{at}.indexer", attention.indexer))
        if attention.sinks:
            placed["sinks"] = self._weights.take(f"{at}.sinks", attention.heads)
        if attention.kv_source is not None:
            return placed
        if attention.head_norms:
            placed["key_norm"] = self._norm(f"{at}.k_norm", size)
        if attention.value_norm:
            placed["value_norm"] = placed["key"].with_values(np.ones(size))
        return placed

    def _attention_inputs(self, at: str, attention: Attention) -> Placed:
        hidden, size, bias = self._attention_width, attention.head_size, attention.bias
        queries, keys = attention.heads * size, attention.kv_heads * size
        if self._weights.peek(f"{at}.qkv_proj.weight"):
            fused = self._linear("", f"{at}.qkv_proj", queries + 2 * keys, hidden, bias)
            query, key, value = np.split(np.arange(queries + 2 * keys), [queries, queries + keys])
            return parted(fused, query=query, key=key, value=value)
        if attention.gated:
            rows = np.arange(2 * queries).reshape(attention.heads, 2, size)
            both = self._linear("", f"{at}.q_proj", 2 * queries, hidden, bias)
            placed = parted(both, query=rows[:, 0], gate=rows[:, 1])
        else:
            placed = self._linear("query", f"{at}.q_proj", queries, hidden, bias)
        if attention.kv_source is None:
            placed |= self._linear("key", f"{at}.k_proj", keys, hidden, bias)
            if not attention.keys_as_values:
                placed |= self._linear("value", f"{at}.v_proj", keys, hidden, bias)
        return placed

    def _taps(self, name: str, channels: int, taps: int) -> Tensor:
        """Each format puts a convolution's axis of one in another place, or leaves it out."""
        shapes = [(channels, *rest) for rest in ((1, taps), (taps, 1), (taps,))]
        found = self._weights.peek(name)
        shape = found.shape if found and found.shape in shapes else shapes[0]
        kernel = self._weights.take(name, *shape)
        return kernel.with_values(kernel.floats().reshape(channels, taps).T)

    def _convolution(self, at: str, mixer: ShortConvolution) -> Placed:
        hidden, bias = self._hidden, mixer.bias
        return {
            **self._linear("in", f"{at}.in_proj", 3 * hidden, hidden, bias),
            **self._linear("out", f"{at}.out_proj", hidden, hidden, bias),
            "taps": self._taps(f"{at}.conv.weight", hidden, mixer.taps),
            **({"taps.bias": self._weights.take(f"{at}.conv.bias", hidden)} if bias else {}),
        }

    def _delta(self, at: str, net: DeltaNet) -> Placed:
        hidden, heads, take = self._hidden, net.value_heads, self._weights.take
        if self._weights.peek(f"{at}.A"):
            log_decay = take(f"{at}.A", heads)
        else:
            stored = take(f"{at}.A_log", heads)
            with np.errstate(over="ignore"):  # conversion refuses an infinity by name
                log_decay = stored.with_values(-np.exp(stored.floats()))
        return {
            **self._linear("mixed", f"{at}.in_proj_qkv", net.channels, hidden),
            **self._linear("gate", f"{at}.in_proj_z", net.values, hidden),
            **self._linear("time", f"{at}.in_proj_a", heads, hidden),
            **self._linear("strength", f"{at}.in_proj_b", heads, hidden),
            **self._linear("out", f"{at}.out_proj", hidden, net.values),
            "convolution": self._taps(f"{at}.conv1d.weight", net.channels, net.taps),
            "log_decay": log_decay,
            "time_bias": take(f"{at}.dt_bias", heads),
            "norm": take(f"{at}.norm.weight", net.value_size),  # never zero-centred
        }
