"""What Python needs to know about a model, gathered from its several config files."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tokenizers

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError, one_line
from kapitsa._chat.prompt.sandbox import Sandbox
from kapitsa._chat.prompt.template import with_tool_template
from kapitsa._chat.prompt.token_bytes import strips_first_space
from kapitsa._formats.conventions import Conventions
from kapitsa._formats.folder import TEKKEN, TOOL_TEMPLATE, read_json, read_text
from kapitsa._formats.tekken import ROLES

_SPECIAL_ROLES = tuple(
    f"{role}_token" for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
)
_GENERATION: dict[str, Callable[[str, Any], object]] = {
    "do_sample": checks.flag,
    "max_new_tokens": checks.integer,
    "temperature": checks.real,
    "top_k": checks.integer,
    "top_p": checks.real,
    "min_p": checks.real,
    "repetition_penalty": checks.real,
    "presence_penalty": checks.real,
    "frequency_penalty": checks.real,
}


@dataclass(frozen=True)
class Settings:
    """Stored in the native file as JSON."""

    end_tokens: list[int]
    defaults: dict[str, Any]  # generation options
    chat_template: str | None
    special_tokens: dict[str, str]  # by role, for the template
    prefix_space: bool  # the tokenizer puts a space before a text, which is not part of it
    # Conversion fills in the rest.
    fingerprint: str = ""  # of the checkpoint, the quantisation and the converter
    quantize: str = "none"  # what conversion did to the weights
    published_bits: int = 0  # of most codes, if the checkpoint was quantised already

    @property
    def precision(self) -> str:
        return f"q{self.published_bits}" if self.published_bits else self.quantize

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Settings | None":
        """None if they are damaged."""
        try:
            settings = cls(**json.loads(data))
        except (ValueError, TypeError, RecursionError):
            return None
        return settings if _is_well_formed(settings) else None


def _is_well_formed(settings: Settings) -> bool:
    return (
        isinstance(settings.end_tokens, list)
        and all(isinstance(token, int) and token in checks.INT32 for token in settings.end_tokens)
        and isinstance(settings.defaults, dict)
        and isinstance(settings.chat_template, str | None)
        and isinstance(settings.special_tokens, dict)
        and all(isinstance(text, str) for text in settings.special_tokens.values())
        and isinstance(settings.prefix_space, bool)
        and isinstance(settings.fingerprint, str)
        and isinstance(settings.quantize, str)
        and isinstance(settings.published_bits, int)
    )


def read_settings(
    folder: Path, tokenizer: tokenizers.Tokenizer | None, conventions: Conventions
) -> Settings:
    mapped = ROLES if (folder / TEKKEN).is_file() else {}
    mapped = mapped | special_tokens(folder / "special_tokens_map.json")
    configured = special_tokens(folder / "tokenizer_config.json")

    # Fine-tunes often update only one of these places, so a token in any of them ends a reply.
    generation = folder / "generation_config.json"
    end_tokens = _end_tokens(generation) | _end_tokens(folder / "config.json")
    for name in (mapped.get("eos_token"), configured.get("eos_token"), *conventions.end_tokens):
        if tokenizer is not None and name and (token := tokenizer.token_to_id(name)) is not None:
            end_tokens.add(token)

    template = read_chat_template(folder)
    return Settings(
        end_tokens=sorted(end_tokens),
        defaults=_defaults(generation, conventions, template),
        chat_template=template,
        special_tokens=mapped | configured,
        prefix_space=tokenizer is not None and strips_first_space(tokenizer),
    )


def special_tokens(path: Path) -> dict[str, str]:
    """By role."""
    config = read_json(path)
    found = {}
    for role in _SPECIAL_ROLES:
        value = config.get(role)
        value = value.get("content") if isinstance(value, dict) else value
        if value is not None:
            found[role] = checks.text(f"{role} in {path.name}", value)
    return found


def _end_tokens(path: Path) -> set[int]:
    config = read_json(path)
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    values = [level.get("eos_token_id") for level in levels]
    ids = [token for value in values for token in (value if isinstance(value, list) else [value])]
    name = f"eos_token_id in {path.name}"
    return {checks.integer(name, token) for token in ids if token is not None}


def _defaults(path: Path, conventions: Conventions, template: str | None) -> dict[str, Any]:
    config = read_json(path)
    defaults = {
        key: _GENERATION[key](f"{key} in {path.name}", value)
        for key, value in config.items()
        if key in _GENERATION and value is not None
    }
    if defaults.get("top_k") == -1:  # how vLLM writes "off"
        del defaults["top_k"]
    samples = defaults.pop("do_sample", None)  # without it transformers is greedy
    if samples is None and "temperature" in conventions.with_sampling({}, template):
        samples = True
    if samples:
        defaults = {"temperature": 1.0} | conventions.with_sampling(defaults, template)
    else:
        defaults.pop("temperature", None)
    if "max_new_tokens" in defaults:
        defaults["max_tokens"] = defaults.pop("max_new_tokens")
    return defaults | suppressing(f"suppress_tokens in {path.name}", config.get("suppress_tokens"))


def suppressing(name: str, tokens: object) -> dict[str, Any]:
    """The default options that keep these tokens out of replies."""
    banned = [] if tokens is None else checks.integers(name, tokens)
    return {"logit_bias": dict.fromkeys(map(str, banned), -_core.MOST_BIAS)} if banned else {}


def read_chat_template(folder: Path) -> str | None:
    return (
        with_tool_template(
            read_text(folder / "chat_template.jinja"), read_text(folder / TOOL_TEMPLATE)
        )
        or _template_in(folder / "tokenizer_config.json")
        or _template_in(folder / "chat_template.json")
    )


def read_template_file(path: Path) -> str:
    """One that the user names: Jinja, or a JSON file such as tokenizer_config.json."""
    if not path.exists():
        raise KapitsaError(f"the chat template {path} does not exist")
    template = _template_in(path) if path.suffix.lower() == ".json" else read_text(path)
    if not (template and template.strip()):
        raise KapitsaError(f"{path} holds no chat template")
    try:
        Sandbox(template).variables()
    except Exception as error:
        raise KapitsaError(f"{path} is not a valid template: {one_line(error)}") from None
    return template


def _template_in(path: Path) -> str | None:
    """Of several named templates, the default and the one for tools."""
    name = f"chat_template in {path.name}"
    template = read_json(path).get("chat_template")
    if isinstance(template, list):
        template = {
            checks.text(f"each name of {name}", item.get("name")): item.get("template")
            for item in template
            if isinstance(item, dict)
        }
    if isinstance(template, dict):
        named = (template.get(key) for key in ("default", "tool_use"))
        return with_tool_template(*(t if t is None else checks.text(name, t) for t in named))
    return None if template is None else checks.text(name, template)
