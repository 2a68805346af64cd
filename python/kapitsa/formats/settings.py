"""What Python needs to know about a model, gathered from its several config files."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers

from kapitsa import _checks
from kapitsa._errors import KapitsaError
from kapitsa.formats.folder import read_json, read_text
from kapitsa.text.token_bytes import strips_first_space

_SPECIAL_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")


@dataclass(frozen=True)
class Settings:
    """Stored in the native file as JSON."""

    fingerprint: str  # of the checkpoint, the quantisation and the converter
    quantize: str
    end_tokens: list[int]
    defaults: dict[str, Any]  # generation options
    chat_template: str | None
    special_tokens: dict[str, str]  # by role, for the template
    prefix_space: bool  # the tokenizer puts a space before a text, which is not part of it

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Settings":
        try:
            return cls(**json.loads(data))
        except (ValueError, TypeError) as error:
            raise KapitsaError(f"the model file's settings are damaged: {error}") from None


def read_settings(
    folder: Path, tokenizer: tokenizers.Tokenizer | None, fingerprint: str, quantize: str
) -> Settings:
    generation = read_json(folder / "generation_config.json")
    tokenizer_config = read_json(folder / "tokenizer_config.json")
    roles = [read_json(folder / "special_tokens_map.json"), tokenizer_config]
    special_tokens = _special_tokens(roles[0]) | _special_tokens(roles[1])

    # Fine-tunes often update only one of these places, so a token in any of them ends a reply.
    end_tokens = _end_tokens(generation) | _end_tokens(read_json(folder / "config.json"))
    for source in roles:
        name = _special_tokens(source).get("eos_token")
        if tokenizer is not None and name and (token := tokenizer.token_to_id(name)) is not None:
            end_tokens.add(token)

    return Settings(
        fingerprint=fingerprint,
        quantize=quantize,
        end_tokens=sorted(end_tokens),
        defaults=_defaults(generation),
        chat_template=_chat_template(folder, tokenizer_config),
        special_tokens=special_tokens,
        prefix_space=tokenizer is not None and strips_first_space(tokenizer),
    )


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    found = {}
    for role in _SPECIAL_ROLES:
        value = config.get(role)
        value = value.get("content") if isinstance(value, dict) else value
        if isinstance(value, str):
            found[role] = value
    return found


def _end_tokens(config: dict[str, Any]) -> set[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [value]
    return {_checks.integer("eos_token_id", token) for token in ids if token is not None}


def _defaults(generation: dict[str, Any]) -> dict[str, Any]:
    stated = {key: value for key, value in generation.items() if value is not None}
    defaults = {name: stated[name] for name in _SAMPLING if name in stated}
    if stated.get("do_sample"):  # without it transformers is greedy, whatever the temperature
        defaults["temperature"] = stated.get("temperature", 1.0)
    if "max_new_tokens" in stated:
        defaults["max_tokens"] = stated["max_new_tokens"]
    if defaults.get("top_k") == -1:  # how vLLM writes "off"
        del defaults["top_k"]
    return defaults


def _chat_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    template = (
        read_text(folder / "chat_template.jinja")
        or tokenizer_config.get("chat_template")
        or read_json(folder / "chat_template.json").get("chat_template")
    )
    if isinstance(template, list):
        named = {
            item.get("name"): item.get("template") for item in template if isinstance(item, dict)
        }
        template = named.get("default")
    return None if template is None else _checks.text("chat_template", template)
