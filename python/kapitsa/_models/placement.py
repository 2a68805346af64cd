"""Finds the checkpoint's tensor for each of the decoder's, under the names of transformers."""

import numpy as np

from kapitsa._errors import KapitsaError, notice
from kapitsa._formats.tensors import Tensor, stack
from kapitsa._formats.weights import Weights
from kapitsa._models.layout import Layout

Placed = dict[str, Tensor]  # by native name

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def place_tensors(layout: Layout, weights: Weights) -> Placed:
    placement = Placement(layout, weights)
    placed = placement.everything()
    try:
        placed |= placement.mtp_head()
    except KapitsaError as error:  # the model itself is whole
        notice(f"leaving out the MTP head, because {error}")
    weights.check_none_left()
    return placed


def under(prefix: str, placed: Placed) -> Placed:
    return {f"{prefix}.{name}": tensor for name, tensor in placed.items()}


class Placement:
    def __init__(self, layout: Layout, weights: Weights) -> None:
        self._layout = layout
        self._spec = layout.spec
        self._weights = weights
        # A converter that adds the 1 to the norms also moves the convolution's axis of one to the
        # end. Nothing else tells: such files may or may not keep the MTP head.
        first = min(layout.delta_layers, default=0)
        convolution = weights.peek(f"model.layers.{first}.linear_attn.conv1d.weight")
        self._converted = (
            convolution is not None and convolution.shape[-1:] == (1,) and self._spec.delta_taps > 1
        )

    def everything(self) -> Placed:
        placed = self._tables()
        for index in range(self._spec.layers):
            delta, experts = index in self._layout.delta_layers, index in self._layout.expert_layers
            placed |= under(f"layers.{index}", self.layer(f"model.layers.{index}", delta, experts))
        return placed | {"final_norm": self._norm("model.norm", self._spec.hidden)}

    def mtp_head(self) -> Placed:
        """Qwen3.5's, if the checkpoint has kept it. Of several layers it takes the first."""
        if not self._layout.gated_attention or not self._weights.peek("model.mtp.fc.weight"):
            return {}
        hidden = self._spec.hidden
        placed = {
            "embedding_norm": self._norm("model.mtp.pre_fc_norm_embedding", hidden),
            "hidden_norm": self._norm("model.mtp.pre_fc_norm_hidden", hidden),
            **self._linear("join", "model.mtp.fc", hidden, 2 * hidden),
            **under("layer", self.layer("model.mtp.layers.0", False, self._spec.experts > 0)),
            "final_norm": self._norm("model.mtp.norm", hidden),
        }
        return under("mtp", placed)

    def _tables(self) -> Placed:
        """A tied pair may be saved under either name or both. If they differ, they are not tied."""
        take, shape = self._weights.take, (self._spec.vocabulary, self._spec.hidden)
        if self._layout.tied and not self._weights.peek(_HEAD):
            return {"embedding": take(_EMBEDDING, *shape)}
        if self._layout.tied and not self._weights.peek(_EMBEDDING):
            return {"embedding": take(_HEAD, *shape)}
        embedding, head = take(_EMBEDDING, *shape), take(_HEAD, *shape)
        same = self._layout.tied and head.equals(embedding)
        return {"embedding": embedding} | ({} if same else {"head": head})

    def layer(self, at: str, delta: bool, experts: bool) -> Placed:
        hidden = self._spec.hidden
        placed = {"mixer_norm": self._norm(f"{at}.input_layernorm", hidden)}
        if delta:
            placed |= under("delta", self._delta(f"{at}.linear_attn"))
        else:
            placed |= under("attention", self._attention(f"{at}.self_attn"))
        placed["feed_forward_norm"] = self._norm(f"{at}.post_attention_layernorm", hidden)
        if experts:
            return placed | self._mixture(f"{at}.mlp")
        return placed | under("feed_forward", self._dense(f"{at}.mlp", self._spec.feed_forward))

    def _norm(self, module: str, size: int) -> Tensor:
        gain = self._weights.take(f"{module}.weight", size)
        shift = self._layout.zero_centred_norms and not self._converted
        return gain.with_values(gain.floats() + 1) if shift else gain

    def _linear(self, native: str, module: str, rows: int, columns: int) -> Placed:
        placed = {native: self._weights.take(f"{module}.weight", rows, columns)}
        if module.rpartition(".")[2] in self._layout.biased:
            placed[f"{native}.bias"] = self._weights.take(f"{module}.bias", rows)
        return placed

    def _attention(self, at: str) -> Placed:
        spec = self._spec
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        if self._layout.gated_attention:
            rows = np.arange(2 * queries).reshape(spec.heads, 2, spec.head_size)
            both = self._linear("", f"{at}.q_proj", 2 * queries, spec.hidden)
            placed = {
                name + suffix: tensor.pick(rows[:, half])
                for half, name in enumerate(("query", "gate"))
                for suffix, tensor in both.items()
            }
        else:
            placed = self._linear("query", f"{at}.q_proj", queries, spec.hidden)
        placed |= self._linear("key", f"{at}.k_proj", keys, spec.hidden)
        placed |= self._linear("value", f"{at}.v_proj", keys, spec.hidden)
        placed |= self._linear("out", f"{at}.o_proj", spec.hidden, queries)
        if self._layout.head_norms:
            placed["query_norm"] = self._norm(f"{at}.q_norm", spec.head_size)
            placed["key_norm"] = self._norm(f"{at}.k_norm", spec.head_size)
        return placed

    def _delta(self, at: str) -> Placed:
        spec, take = self._spec, self._weights.take
        heads, taps = spec.delta_value_heads, spec.delta_taps
        values = heads * spec.delta_value_size
        channels = 2 * spec.delta_key_heads * spec.delta_key_size + values
        kernel = take(
            f"{at}.conv1d.weight", channels, *((taps, 1) if self._converted else (1, taps))
        )
        if self._weights.peek(f"{at}.A"):
            log_decay = take(f"{at}.A", heads)
        else:
            stored = take(f"{at}.A_log", heads)
            with np.errstate(over="ignore"):  # conversion refuses an infinity by name
                log_decay = stored.with_values(-np.exp(stored.floats()))
        return {
            **self._linear("mixed", f"{at}.in_proj_qkv", channels, spec.hidden),
            **self._linear("gate", f"{at}.in_proj_z", values, spec.hidden),
            **self._linear("time", f"{at}.in_proj_a", heads, spec.hidden),
            **self._linear("strength", f"{at}.in_proj_b", heads, spec.hidden),
            **self._linear("out", f"{at}.out_proj", spec.hidden, values),
            "convolution": kernel.with_values(kernel.floats().reshape(channels, taps).T),
            "log_decay": log_decay,
            "time_bias": take(f"{at}.dt_bias", heads),
            "norm": take(f"{at}.norm.weight", spec.delta_value_size),  # never zero-centred
        }

    def _dense(self, at: str, width: int) -> Placed:
        hidden = self._spec.hidden
        return {
            **self._linear("gate", f"{at}.gate_proj", width, hidden),
            **self._linear("up", f"{at}.up_proj", width, hidden),
            **self._linear("down", f"{at}.down_proj", hidden, width),
        }

    def _mixture(self, at: str) -> Placed:
        spec = self._spec
        placed = self._linear("router", f"{at}.gate", spec.experts, spec.hidden)
        if spec.shared_expert_size:
            placed |= self._linear("shared_gate", f"{at}.shared_expert_gate", 1, spec.hidden)
            placed |= under("shared", self._dense(f"{at}.shared_expert", spec.shared_expert_size))

        width, hidden = spec.expert_size, spec.hidden
        if self._weights.peek(fused := f"{at}.experts.gate_up_proj"):
            both = self._weights.take(fused, spec.experts, 2 * width, hidden)
            rows = np.arange(both.rows).reshape(spec.experts, 2, width)
            gate, up = both.pick(rows[:, 0]), both.pick(rows[:, 1])
        else:
            gate, up = (self._experts(at, name, width, hidden) for name in ("gate_proj", "up_proj"))
        down = self._experts(at, "down_proj", hidden, width)
        return placed | under("experts", {"gate": gate, "up": up, "down": down})

    def _experts(self, at: str, name: str, *shape: int) -> Tensor:
        """They come stacked, under two names, or singly."""
        count = self._spec.experts
        for stacked in (f"{at}.experts.{name}", f"{at}.switch_mlp.{name}.weight"):
            if self._weights.peek(stacked):
                return self._weights.take(stacked, count, *shape)
        singles = [f"{at}.experts.{expert}.{name}.weight" for expert in range(count)]
        if not any(map(self._weights.peek, singles)):
            raise KapitsaError(f"tensor {at}.experts.{name} is missing, stacked or singly")
        return stack([self._weights.take(single, *shape) for single in singles])
