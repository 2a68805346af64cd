"""Finds the checkpoint's tensor for each of the decoder's, under the names of transformers."""

import numpy as np
from numpy.typing import NDArray

from kapitsa._base.errors import KapitsaError, notice
from kapitsa._formats.tensors import Tensor, stack
from kapitsa._formats.weights import Weights
from kapitsa._models.spec import Attention, DeltaNet, Dense, Experts, Layer, Spec

Placed = dict[str, Tensor]  # by native name

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def place_tensors(spec: Spec, weights: Weights) -> Placed:
    placement = Placement(spec, weights)
    placed = placement.everything()
    try:
        placed |= placement.mtp_head()
    except KapitsaError as error:  # the model itself is whole
        notice(f"leaving out the MTP head, because {error}")
    weights.check_none_left()
    return placed


def under(prefix: str, placed: Placed) -> Placed:
    return {f"{prefix}.{name}": tensor for name, tensor in placed.items()}


def scaled(vector: Tensor, factor: float) -> Tensor:
    return vector if factor == 1 else vector.with_values(vector.floats() * factor)


class Placement:
    def __init__(self, spec: Spec, weights: Weights) -> None:
        self._spec = spec
        self._hidden = spec.hidden
        self._weights = weights

    def everything(self) -> Placed:
        placed = self._tables()
        for index, layer in enumerate(self._spec.layers):
            placed |= under(f"layers.{index}", self.layer(f"model.layers.{index}", layer))
        # The head is linear, so a factor on the logits can go into the norm before it.
        gain = scaled(self._norm("model.norm", self._hidden), self._spec.logit_scale)
        return placed | {"final_norm": gain}

    def mtp_head(self) -> Placed:
        """If the checkpoint has kept it. Of several layers it takes the first."""
        if self._spec.mtp_layer is None or not self._weights.peek("model.mtp.fc.weight"):
            return {}
        hidden = self._hidden
        placed = {
            "embedding_norm": self._norm("model.mtp.pre_fc_norm_embedding", hidden),
            "hidden_norm": self._norm("model.mtp.pre_fc_norm_hidden", hidden),
            **self._linear("join", "model.mtp.fc", hidden, 2 * hidden),
            **under("layer", self.layer("model.mtp.layers.0", self._spec.mtp_layer)),
            "final_norm": self._norm("model.mtp.norm", hidden),
        }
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

    def layer(self, at: str, layer: Layer) -> Placed:
        placed = {"mixer_norm": self._norm(f"{at}.input_layernorm", self._hidden)}
        if isinstance(layer.mixer, DeltaNet):
            placed |= under("delta", self._delta(f"{at}.linear_attn", layer.mixer))
        else:
            placed |= under("attention", self._attention(f"{at}.self_attn", layer.mixer))
        placed["feed_forward_norm"] = self._norm(f"{at}.post_attention_layernorm", self._hidden)
        if isinstance(layer.feed_forward, Experts):
            return placed | self._mixture(f"{at}.mlp", layer.feed_forward)
        return placed | under("feed_forward", self._dense(f"{at}.mlp", layer.feed_forward))

    def _norm(self, module: str, size: int) -> Tensor:
        gain = self._weights.take(f"{module}.weight", size)
        return gain.with_values(gain.floats() + 1) if self._spec.zero_centred_norms else gain

    def _linear(
        self, native: str, module: str, rows: int, columns: int, bias: bool = False
    ) -> Placed:
        placed = {native: self._weights.take(f"{module}.weight", rows, columns)}
        if bias:
            placed[f"{native}.bias"] = self._weights.take(f"{module}.bias", rows)
        return placed

    def _attention(self, at: str, attention: Attention) -> Placed:
        hidden, size, bias = self._hidden, attention.head_size, attention.bias
        queries, keys = attention.heads * size, attention.kv_heads * size
        if attention.gated:
            rows = np.arange(2 * queries).reshape(attention.heads, 2, size)
            both = self._linear("", f"{at}.q_proj", 2 * queries, hidden, bias)
            placed = _parted(both, query=rows[:, 0], gate=rows[:, 1])
        else:
            placed = self._linear("query", f"{at}.q_proj", queries, hidden, bias)
        placed |= self._linear("key", f"{at}.k_proj", keys, hidden, bias)
        placed |= self._linear("value", f"{at}.v_proj", keys, hidden, bias)
        placed |= self._linear("out", f"{at}.o_proj", hidden, queries, attention.out_bias)
        if attention.head_norms:
            placed["query_norm"] = self._norm(f"{at}.q_norm", size)
            placed["key_norm"] = self._norm(f"{at}.k_norm", size)
        return placed

    def _delta(self, at: str, net: DeltaNet) -> Placed:
        hidden, heads, take = self._hidden, net.value_heads, self._weights.take
        # Each format puts the convolution's axis of one in another place, or leaves it out.
        shapes = [(net.channels, *rest) for rest in ((1, net.taps), (net.taps, 1), (net.taps,))]
        found = self._weights.peek(name := f"{at}.conv1d.weight")
        kernel = take(name, *(found.shape if found and found.shape in shapes else shapes[0]))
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
            "convolution": kernel.with_values(kernel.floats().reshape(net.channels, net.taps).T),
            "log_decay": log_decay,
            "time_bias": take(f"{at}.dt_bias", heads),
            "norm": take(f"{at}.norm.weight", net.value_size),  # never zero-centred
        }

    def _dense(self, at: str, dense: Dense) -> Placed:
        hidden, width, bias = self._hidden, dense.width, dense.bias
        fused = self._weights.peek(f"{at}.gate_up_proj.weight")
        if not fused and not self._weights.peek(f"{at}.gate_proj.weight"):
            raise self._weights.missing(f"{at}.gate_proj.weight", f"{at}.gate_up_proj.weight")
        if fused:
            both = self._linear("", f"{at}.gate_up_proj", 2 * width, hidden, bias)
            placed = _parted(both, gate=np.arange(width), up=np.arange(width, 2 * width))
        else:
            placed = self._linear("gate", f"{at}.gate_proj", width, hidden, bias)
            placed |= self._linear("up", f"{at}.up_proj", width, hidden, bias)
        return placed | self._linear("down", f"{at}.down_proj", hidden, width, bias)

    def _mixture(self, at: str, experts: Experts) -> Placed:
        count, width, hidden = experts.count, experts.width, self._hidden
        placed = self._linear("router", f"{at}.gate", count, hidden)
        if experts.shared_gate:
            placed |= self._linear("shared_gate", f"{at}.shared_expert_gate", 1, hidden)
        if experts.shared_width:
            shared = self._dense(f"{at}.shared_expert", Dense(experts.shared_width))
            placed |= under("shared", shared)

        if self._weights.peek(fused := f"{at}.experts.gate_up_proj"):
            both = self._weights.take(fused, count, 2 * width, hidden)
            rows = np.arange(both.rows).reshape(count, 2, width)
            gate, up = both.pick(rows[:, 0]), both.pick(rows[:, 1])
        else:
            gate, up = (
                self._stacked(at, f"{x}_proj", count, width, hidden) for x in ("gate", "up")
            )
        down = self._stacked(at, "down_proj", count, hidden, width)
        return placed | under("experts", {"gate": gate, "up": up, "down": down})

    def _stacked(self, at: str, name: str, count: int, *shape: int) -> Tensor:
        """Experts come stacked, under two names, or singly."""
        stacked = (f"{at}.experts.{name}", f"{at}.switch_mlp.{name}.weight")
        if found := next(filter(self._weights.peek, stacked), None):
            return self._weights.take(found, count, *shape)
        singles = [f"{at}.experts.{expert}.{name}.weight" for expert in range(count)]
        if not any(map(self._weights.peek, singles)):
            raise self._weights.missing(*stacked)
        return stack([self._weights.take(single, *shape) for single in singles])


def _parted(fused: Placed, **rows: NDArray[np.intp]) -> Placed:
    """A projection and its bias, taken apart into those that have these rows."""
    return {
        name + suffix: tensor.pick(order)
        for name, order in rows.items()
        for suffix, tensor in fused.items()
    }
