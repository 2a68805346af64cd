"""Which type each tensor of a checkpoint gets in the native file."""

from kapitsa import _core
from kapitsa._formats.tensors import Tensor
from kapitsa._models.checkpoint import Checkpoint

CALIBRATED = "q4g64"  # some of these then become q6g64
ROTATION, ROTATION_BLOCK = ".rotation", ".rotation.block"

# Tiny matrices whose errors would tip a choice of expert or key, or pile up in a recurrent state.
_NEVER_QUANTIZED = (
    ".router",
    ".shared_gate",
    "_gates.inject",
    ".index.query",
    ".index.key",
    ".delta.time",
    ".delta.strength",
    "confidence",
    ".feature_up",
)
# A drafter's read-out is small, and its errors reorder the children directly.
_AT_LEAST_8_BITS = ("selector.", "markov.", "lattice.")
# A rare token, such as the one that opens a tool call, rests on a single row of these.
_AT_LEAST_6_BITS = ("embedding", "head", "per_layer.embedding")

# The bits for a weight in llama.cpp's usual Q4_0, and in its head. Our q4 is never larger.
_Q4_0_BITS, _Q4_0_HEAD_BITS = 4.5, 6.5625


def can_rotate(tensor: Tensor) -> bool:
    return tensor.shape[-1] % 64 == 0


def head_of(checkpoint: Checkpoint) -> str:
    return "head" if "head" in checkpoint.tensors else "embedding"


def native_types(checkpoint: Checkpoint, quantize: str) -> dict[str, str]:
    is_model = "drafter" not in checkpoint.entries

    def type_of(name: str, tensor: Tensor) -> str:
        if len(tensor.shape) == 1:
            return "f32"
        if quantize == "none" or name.endswith(_NEVER_QUANTIZED):
            return tensor.requantize or tensor.dtype
        if name.startswith(_AT_LEAST_8_BITS):
            return "q8"
        if quantize == "q4" and is_model and name in _AT_LEAST_6_BITS:
            return "q6"
        # A trained drafter or an MTP head cannot read a text by itself, and a rotation without
        # calibration does more harm than good.
        in_a_pass = is_model and name.startswith("layers.")
        return CALIBRATED if quantize == "q4" and in_a_pass and can_rotate(tensor) else quantize

    return {name: type_of(name, tensor) for name, tensor in checkpoint.tensors.items()}


def _bytes(dtype: str, tensor: Tensor) -> int:
    rotation = 4 * tensor.shape[-1] if dtype == CALIBRATED else 0
    if tensor.rotation:
        rotation = len(tensor.rotation.factors) + 4
    return _core.tensor_bytes(dtype, tensor.rows, tensor.shape[-1]) + rotation


def spare_bytes(checkpoint: Checkpoint, types: dict[str, str]) -> int:
    """What may go into giving some calibrated matrices 6 bits."""
    head, room = head_of(checkpoint), 0.0
    for name, tensor in checkpoint.tensors.items():
        if types[name] in (CALIBRATED, "q6"):
            bits = _Q4_0_HEAD_BITS if name == head else _Q4_0_BITS
            room += tensor.rows * tensor.shape[-1] * bits / 8 - _bytes(types[name], tensor)
    return max(0, int(room))


def weight_bytes(checkpoint: Checkpoint, quantize: str) -> int:
    """What NativeFile.weight_bytes will be; for q4, at most."""
    types = native_types(checkpoint, quantize)
    constants = sum(4 * len(values) for values in checkpoint.spec.constants().values())
    tensors = sum(_bytes(types[name], tensor) for name, tensor in checkpoint.tensors.items())
    return constants + tensors + spare_bytes(checkpoint, types)
