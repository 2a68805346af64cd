"""A model from any format, ready to be written as a native file."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tokenizers

from kapitsa._formats.config import Config
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.folder import INDEX, read_json, weight_files
from kapitsa._formats.lora import Adapter
from kapitsa._formats.safetensors_file import list_tensors
from kapitsa._formats.scaled import check_quantization, with_scales_applied
from kapitsa._formats.settings import Settings, read_settings
from kapitsa._formats.tensors import Tensor
from kapitsa._formats.tokenizer_files import read_tokenizer
from kapitsa._formats.weights import Weights
from kapitsa._models.block.kinds import check_drafter, is_trained_drafter, place_drafter
from kapitsa._models.block.parts import Parts
from kapitsa._models.ngram_table import Shard, take_tables
from kapitsa._models.placement import place_tensors, unused_modules
from kapitsa._models.registry import family_of
from kapitsa._models.spec import Spec


@dataclass(frozen=True)
class Checkpoint:
    spec: Spec
    tensors: dict[str, Tensor]  # by native name
    tokenizer: tokenizers.Tokenizer | None
    settings: Settings
    entries: dict[str, bytes] = field(default_factory=dict)  # further ones for the native file
    tables: dict[str, list[Shard]] = field(default_factory=dict)  # which stay on disk

    @classmethod
    def of_drafter(cls, parts: Parts) -> "Checkpoint":
        no_text = Settings([], {}, None, {}, prefix_space=False)
        return cls(parts.spec, parts.tensors, None, no_text, parts.entries())

    def quantized_bits(self) -> int:
        """What most of its quantised weights have, or 0 if there are none."""
        weights: Counter[int] = Counter()
        for tensor in self.tensors.values():
            if tensor.quantized_bits:
                weights[tensor.quantized_bits] += tensor.rows * tensor.shape[-1]
        return max(weights, key=weights.__getitem__, default=0)


def check_config(config: dict[str, Any]) -> None:
    """Refuses what cannot be loaded, from its config alone."""
    check_quantization(Config(config))
    if is_trained_drafter(config):
        check_drafter(config)
    else:
        family_of(Config(config)).spec(Config(config))


def read_folder(folder: Path, adapter: Adapter | None = None) -> Checkpoint:
    config = read_json(folder / "config.json")
    check_config(config)
    files = weight_files(folder)
    homes = read_json(folder / INDEX).get("weight_map", {}) if len(files) > 1 else {}
    stored = with_scales_applied(list_tensors(files, homes), Config(config))
    if is_trained_drafter(config):
        weights = Weights(stored.items(), folder, "config.json")
        return Checkpoint.of_drafter(place_drafter(config, weights))

    family = family_of(Config(config))
    spec = family.spec(Config(config))
    stored = family.interpret(stored, Config(config))
    if adapter is not None:
        stored = adapter.merged_into(stored, unused_modules(spec))
    weights = _renamed(stored, family.names, folder)
    spec = family.adjust(spec, weights)
    table = weights.peek("model.embed_tokens.weight")
    if adapter is not None and table is not None and table.file == adapter.file:
        spec = replace(spec, vocabulary=table.rows)  # it may have been resized for new tokens
    tables = take_tables(spec, weights)
    tensors = place_tensors(spec, weights)
    tokenizer = read_tokenizer(folder, family.text)
    settings = read_settings(folder, tokenizer, family.text)
    base = Checkpoint(spec, tensors, tokenizer, settings, tables=tables)
    return base if adapter is None else _with_text_of(adapter, base, family.text)


def _renamed(stored: dict[str, Tensor], names: Mapping[str, str], folder: Path) -> Weights:
    """Each of `names` applies in turn."""

    def usual(name: str) -> str:
        for old, new in names.items():
            name = name.replace(old, new)
        return name

    def own(name: str) -> list[str]:
        return [name.replace(new, old) for old, new in names.items() if new in name][:1]

    return Weights([(usual(name), t) for name, t in stored.items()], folder, "config.json", own)


def _with_text_of(adapter: Adapter, checkpoint: Checkpoint, text: Conventions) -> Checkpoint:
    """Fine-tuning often adds tokens or a chat template, and saves them with the adapter."""
    tokenizer = read_tokenizer(adapter.folder, text) or checkpoint.tokenizer
    base, own = checkpoint.settings, read_settings(adapter.folder, tokenizer, text)
    stated = own.defaults and (adapter.folder / "generation_config.json").exists()
    settings = replace(
        own,
        end_tokens=sorted({*base.end_tokens, *own.end_tokens}),
        defaults=own.defaults if stated else own.defaults | base.defaults,
        chat_template=own.chat_template or base.chat_template,
        special_tokens=base.special_tokens | own.special_tokens,
    )
    return replace(checkpoint, tokenizer=tokenizer, settings=settings)
