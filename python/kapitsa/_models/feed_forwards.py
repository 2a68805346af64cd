"""Finds the tensors of dense feed-forwards and of experts, in each layout that they come in."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from kapitsa._formats.tensors import Block, Bytes, Tensor, stack
from kapitsa._formats.weights import Weights
from kapitsa._models.placed import Placed, linear, parted, under
from kapitsa._models.spec import Dense, Experts


class FeedForwards:
    def __init__(self, weights: Weights, hidden: int) -> None:
        self._weights = weights
        self._hidden = hidden
        self._linear = partial(linear, weights)

    def dense(self, at: str, dense: Dense) -> Placed:
        hidden, width, bias = self._hidden, dense.width, dense.bias
        if self._weights.peek(f"{at}.shared_expert.gate_up_proj.weight"):  # and no other experts
            at = f"{at}.shared_expert"
        fused = self._weights.peek(f"{at}.gate_up_proj.weight")
        if not fused and not self._weights.peek(f"{at}.gate_proj.weight"):
            raise self._weights.missing(f"{at}.gate_proj.weight", f"{at}.gate_up_proj.weight")
        if fused:
            both = self._linear("", f"{at}.gate_up_proj", 2 * width, hidden, bias)
            placed = parted(both, gate=np.arange(width), up=np.arange(width, 2 * width))
        else:
            placed = self._linear("gate", f"{at}.gate_proj", width, hidden, bias)
            placed |= self._linear("up", f"{at}.up_proj", width, hidden, bias)
        return placed | self._linear("down", f"{at}.down_proj", hidden, width, bias)

    def mixture(self, at: str, experts: Experts) -> Placed:
        count, width, hidden = experts.count, experts.width, self._hidden
        placed = self._linear("router", f"{at}.gate", count, hidden, experts.bias)
        if experts.by_sigmoid:
            bias = placed["router"].with_values(np.zeros(count))
            if experts.choice_bias:
                bias = self._weights.take(f"{at}.expert_bias", count)
            placed["experts.choice_bias"] = bias
            placed["experts.scales"] = bias.with_values(np.full(count, experts.scale))
        if experts.shared_gate:
            placed |= self._linear("shared_gate", f"{at}.shared_expert_gate", 1, hidden)
        if experts.shared_width:
            shared = self.dense(f"{at}.shared_expert", Dense(experts.shared_width))
            placed |= under("shared", shared)

        if self._weights.peek(f"{at}.experts.gate_up_proj"):
            both = self._stack(at, experts, "", "gate_up_proj", 2 * width, hidden)
            rows = np.arange(count * 2 * width)
            halves = rows.reshape(-1, 2) if experts.interleaved else rows.reshape(count, 2, width)
            stacks = parted(both, gate=halves[:, 0], up=halves[:, 1])
        else:
            stacks = self._stack(at, experts, "gate", "gate_proj", width, hidden)
            stacks |= self._stack(at, experts, "up", "up_proj", width, hidden)
        stacks |= self._stack(at, experts, "down", "down_proj", hidden, width)
        return placed | under("experts", stacks)

    def _stack(
        self, at: str, experts: Experts, native: str, name: str, rows: int, columns: int
    ) -> Placed:
        """Experts come stacked, under two names, or singly."""
        take, peek, count = self._weights.take, self._weights.peek, experts.count
        plain, switch = f"{at}.experts.{name}", f"{at}.switch_mlp.{name}"
        singles = [f"{at}.experts.{expert}.{name}.weight" for expert in range(count)]
        if (found := peek(plain)) and experts.interleaved and not found.quantized_bits:
            matrices = _transposed(take(plain, count, columns, rows))
        elif found or peek(f"{switch}.weight"):
            matrices = take(plain if found else f"{switch}.weight", count, rows, columns)
        elif any(map(peek, singles)):
            matrices = stack([take(single, rows, columns) for single in singles])
        else:
            raise self._weights.missing(plain, f"{switch}.weight")
        if not experts.bias:
            return {native: matrices}
        bias = take(f"{plain}_bias" if found else f"{switch}.bias", count, rows)
        return {native: matrices, f"{native}.bias": bias.with_values(bias.floats())}


@lru_cache(maxsize=1)
def _stored_matrix(stacked: Tensor, index: int) -> Bytes:
    """Calibration asks for a few rows at a time, and each time would read all of it."""
    height = stacked.shape[1]
    return stacked.read(slice(index * height, (index + 1) * height)).values


def _transposed(floats: Tensor) -> Tensor:
    """Each matrix of a stack. A row of the result is read from all rows of one matrix."""
    count, height, width = floats.shape

    def matrix(index: int) -> Tensor:
        def reader(rows: slice) -> Block:
            stored = _stored_matrix(floats, index)
            turned = stored.reshape(height, width, -1)[:, rows].swapaxes(0, 1)
            return Block.plain(np.ascontiguousarray(turned).reshape(len(turned), -1))

        return replace(floats, shape=(width, height), reader=reader)

    return stack([matrix(index) for index in range(count)])
