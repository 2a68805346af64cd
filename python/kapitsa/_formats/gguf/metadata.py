"""What a GGUF file's metadata asks for beyond what was read of it, and other writers' spellings."""

import os
import re
from collections.abc import Iterable
from typing import Any

from kapitsa._base.errors import KapitsaError
from kapitsa._formats.config import Config
from kapitsa._formats.tensors import Tensor

IGNORE_VARIABLE = "KAPITSA_IGNORE_GGUF_KEYS"

_OFF, _ONE = (0,), (0, 1)  # for a factor or a count, 0 stands for "not set"
# Keys under the architecture's name that change the maths, with the values at which they do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    r"attention\.(causal|rope_pattern)|ssm\.v_head_reordered": (True,),
    r"hidden_activation": ("silu", "swish"),
    r"attention\.(max_alibi_bias|clamp_kqv|qk_clip|scale|temperature_scale|shared_kv_layers)": _OFF,
    r"\w+_(soft|sigmoid_)capping|swiglu_clamp\w*|use_parallel_residual|swin_norm": _OFF,
    r"rope\.scaling\.alpha|realtime_delay_tokens|ssm\.dt_b_c_rms": _OFF,
    r"(loop|hyper_connection|attention\.indexer|adapters)\..*": _OFF,
    r"(logit|embedding|residual|expert_weights|attention\.(output|value))_scale": _ONE,
    r"rope\.scaling\.attn_factor|num_loops|expert_(gating_func|group_count)": _ONE,
}
_NEUTRAL_ANYWHERE: dict[str, tuple[object, ...]] = {
    r"prism\..*": (),  # any that rotations.py has not read
    r"general\.type": ("model",),
    r"tokenizer\.ggml\.(normalizer\.(lowercase|strip_accents)|remove_extra_whitespaces)": _OFF,
}
# Sizes that the tensors show too, settings of a kind of RoPE that is off, and what is for images.
_HARMLESS = re.compile(
    r"vocab_size|pooling_type|expert_(shared|group_used)_count|expert_weights_norm|norm_top_k_prob"
    r"|attention\.(value_length(_swa)?|recurrent_layers|layer_norm_epsilon)|full_attention_interval"
    r"|rope\.(dimension_(count_swa|sections)|freq_base_swa|section_order)|.*mrope.*"
    r"|rope\.scaling\.(original_context_length|finetuned|extrapolation_factor|mscale(_all_dim)?)"
    r"|rope\.scaling\.(type|factor|(yarn_)?beta_(fast|slow))"
    r"|rope\.scaling\.yarn_(truncate|(ext|attn)_factor|log_multiplier)"
    r"|(vision|audio|mm)[._].*|\w+_token_(id|index)|(n_)?deepstack_\w+|spatial_merge_size"
    r"|tensor_data_layout|ssm\.(conv_kernel|state_size|group_count|inner_size|time_step_rank)"
)
_SEES_OR_HEARS = ("v.", "a.", "mm.")
_BY_LAYER = (".attention.head_count", ".attention.head_count_kv")


class _WatchedValues(dict[str, Any]):
    """Notes which keys have been asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.unread = dict(values)

    def __getitem__(self, key: str) -> Any:
        self.unread.pop(key, None)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.pop(key, None)
        return super().get(key, default)


def _is_listed(name: str, key: str, value: object, table: dict[str, tuple[object, ...]]) -> bool:
    """Raises if it is, and its value is not a neutral one."""
    neutral = next((each for pattern, each in table.items() if re.fullmatch(pattern, key)), None)
    values = value if isinstance(value, list) and value else [value]
    if neutral is not None and any(each not in neutral for each in values):
        raise KapitsaError(f"{name} is {str(value)[:40]}, which is not supported")
    return neutral is not None


def check_general(metadata: Config) -> None:
    for key, value in metadata.values.items():
        _is_listed(f"{key} in {metadata.source}", key, value, _NEUTRAL_ANYWHERE)


class OwnMetadata(Config):
    """The keys under the architecture's name, without it."""

    def __init__(self, metadata: Config, architecture: str) -> None:
        self._prefix = prefix = f"{architecture}."
        own = {
            k.removeprefix(prefix): v for k, v in metadata.values.items() if k.startswith(prefix)
        }
        super().__init__({}, metadata.source)
        self.values = self._watched = _WatchedValues(own)

    def check_unread(self) -> list[str]:
        """Refuses keys that were not read and may matter. Returns those that the user ignores."""
        unknown = [
            self._prefix + key
            for key, value in self._watched.unread.items()
            if not _is_listed(f"{self._prefix}{key} in {self.source}", key, value, _NEUTRAL)
            and not _HARMLESS.fullmatch(key)
            and (value or value is False)  # writers put 0 for a size that is not set
        ]
        refuse_unknown(unknown, self.source)
        return unknown


def refuse_unknown(keys: Iterable[str], source: str) -> None:
    """Unless the user has chosen to ignore them."""
    ignored = os.environ.get(IGNORE_VARIABLE, "").replace(",", " ").split()
    if unknown := [key for key in keys if key not in ignored]:
        raise KapitsaError(
            f"{source} has metadata that Kapitsa does not know, and that may change the maths: to "
            f"run it regardless, set {IGNORE_VARIABLE}={','.join([*ignored, *unknown[:16]])}"
        )


def in_usual_form(metadata: Config, stored: dict[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """Some writers keep the image encoder in the model's file, list the heads of each layer with 0
    for one that has no attention, and name a delta layer's time bias without its suffix."""
    counts = {
        key: [count for count in value if count != 0]
        for key, value in metadata.values.items()
        if key.endswith(_BY_LAYER) and isinstance(value, list)
    }
    alike = {key: each[0] for key, each in counts.items() if each and each == each[:1] * len(each)}
    return metadata.merged(alike), {
        name + ".bias" * (name.endswith(".ssm_dt") and f"{name}.bias" not in stored): tensor
        for name, tensor in stored.items()
        if not name.startswith(_SEES_OR_HEARS)
    }
