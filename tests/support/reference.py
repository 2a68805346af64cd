"""transformers as the reference for logits, and how far from it a correct engine can be."""

import math

import numpy as np
import torch
import transformers

IDS = np.random.default_rng(0).integers(0, 300, 100).tolist()

# Only the KV cache is narrower than f32, and the reference rounds its own to f16 too. What is left
# is the rare entry that falls on the other side of a rounding boundary, and moves by one step. Even
# if all did, values would change by 2**-10 of their size at most.
TOLERANCE = 2**-10

_KEPT_AS_FLOATS = ("conv1d", "mlp.gate.", "router", "shared_expert_gate", "in_proj_a", "in_proj_b")


class _HalfCache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


class _RoundedInputs(torch.overrides.TorchFunctionMode):
    """Experts are slices of a parameter and no modules, so a hook would miss them."""

    def __init__(self, parameters):
        super().__init__()
        self._storages = {parameter.untyped_storage().data_ptr() for parameter in parameters}

    def __torch_function__(self, function, types, arguments=(), options=None):
        linear = function in (torch.nn.functional.linear, torch.Tensor.matmul)
        if linear and arguments[1].untyped_storage().data_ptr() in self._storages:
            arguments = (rounded(arguments[0], 8), *arguments[1:])
        return function(*arguments, **(options or {}))


def rounded(values, bits):
    """To the nearest step, with one scale for each 32 values of a row."""
    width = values.shape[-1]
    groups = torch.nn.functional.pad(values, (0, -width % 32)).unflatten(-1, (-1, 32))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return ((groups / steps).round() * steps).flatten(-2)[..., :width].contiguous()


def is_matrix(name, values):
    """Whether quantisers usually take it."""
    return values.ndim > 1 and not any(word in name for word in _KEPT_AS_FLOATS)


@torch.no_grad()
def reference(model, quantized=(), ids=IDS):
    """Inputs to the `quantized` parameters are rounded to 8 bits."""
    model.set_experts_implementation("eager")
    with _RoundedInputs(map(model.get_parameter, quantized)):
        return model(torch.tensor([ids]), cache=_HalfCache(config=model.config)).logits[0].numpy()


def errors(ours, theirs):
    """Relative, for each position."""
    return np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)


def median_margin(samples):
    """Three deviations of the ratio of two medians, of samples that vary by their own size."""
    return 1 + 3 * math.sqrt(math.pi / samples)


def assert_implied(ours, model, quantized=(), ids=IDS):
    """`ours` are the logits of the model's weights, of which these are quantised.

    Rounding activations is chaotic: one code that tips the other way changes all later ones. So
    our distance from the exact logits is another draw of the reference's own with its activations
    rounded. Medians are compared, since that noise now and then picks another expert.
    """
    exact = reference(model, ids=ids)
    if not quantized:
        assert errors(ours, exact).max() < TOLERANCE
        return
    noise = np.median(errors(reference(model, quantized, ids), exact))
    error = np.median(errors(ours, exact))
    print(f"median error {error:.2e}, against the reference's own {noise:.2e}")
    assert error < noise * median_margin(len(ids))
