"""Generation options, from keyword arguments to a request for the engine."""

import difflib
import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import KapitsaError
from kapitsa._chat.prompt.tokenizer import Tokenizer
from kapitsa._engine.constraint import Constraint, PackedConstraint
from kapitsa._formats.settings import Settings


class Options(TypedDict, total=False):
    """None is the same as leaving an option out. docs/python.md describes each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    ignore_eos: bool | None
    speculate: bool | None
    rows: int | None
    chain: bool | None
    accept: str | None
    json_schema: Mapping[str, Any] | None
    constraint: Constraint | None
    trace: bool | None
    enable_thinking: bool | None
    template_options: Mapping[str, Any] | None
    parse_special: bool | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    min_tokens: int | None
    stop_token_ids: Collection[int] | None
    prediction: str | None
    cache_salt: str | None
    cache_prompt: bool | None


OPTION_NAMES = tuple(Options.__annotations__)
ACCEPT_RULES = ("match", "ratio")
_REALS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
_FILTERS = ("top_k", "top_p", "min_p")
_SEEDS = range(2**64)


def template_options(options: Mapping[str, Any], tokenizer: Tokenizer) -> dict[str, object]:
    """What goes to the chat template. Any keyword that is neither its own nor ours is an error."""
    given = options.get("template_options")
    if not isinstance(given, Mapping | None):
        raise checks.wrong_type("template_options", "a dict", given)
    passed = dict(given or {})
    if options.get("enable_thinking") is not None:
        passed["enable_thinking"] = checks.flag("enable_thinking", options["enable_thinking"])
    for name in options.keys() - OPTION_NAMES:
        if tokenizer.template is None or name not in tokenizer.template.option_names:
            close = difflib.get_close_matches(name, OPTION_NAMES, n=1)
            hint = f"did you mean {close[0]}?" if close else "there are " + ", ".join(OPTION_NAMES)
            raise KapitsaError(f"unknown option {name}: {hint}")
        passed[name] = options[name]
    return passed


def _logit_bias(given: object) -> dict[int, float]:
    if not isinstance(given, Mapping):
        raise checks.wrong_type("logit_bias", "a dict from token ids to numbers", given)
    biases = {}
    for key, value in given.items():
        is_json_key = isinstance(key, str) and re.fullmatch("[0-9]{1,10}", key)
        token = checks.integer("each token id in logit_bias", int(key) if is_json_key else key)
        biases[token] = checks.real("each value in logit_bias", value)
    return biases


def make_request(
    options: Mapping[str, Any], settings: Settings, tokenizer: Tokenizer
) -> _core.Request:
    """A request without its prompt."""
    values = settings.defaults | {key: value for key, value in options.items() if value is not None}
    if options.get("temperature") is None and any(options.get(n) is not None for n in _FILTERS):
        values["temperature"] = values.get("temperature") or 1.0

    request = _core.Request()
    for name in values.keys() & _REALS:
        setattr(request.sampling, name, checks.real(name, values[name]))
    request.sampling.top_k = checks.integer("top_k", values.get("top_k", 0))
    request.sampling.seed = checks.integer("seed", values.get("seed", secrets.randbits(64)), _SEEDS)
    for name in values.keys() & ("max_tokens", "min_tokens", "logprobs", "rows"):
        setattr(request, name, checks.integer(name, values[name]))
    if request.max_tokens and options.get("max_tokens") is None:  # the model's own limit gives way
        request.max_tokens = max(request.max_tokens, request.min_tokens)
    suppressed = _logit_bias(settings.defaults.get("logit_bias", {}))
    request.sampling.logit_bias = suppressed | _logit_bias(values.get("logit_bias", {}))
    for name in values.keys() & ("speculate", "chain", "trace", "cache_prompt"):
        setattr(request, name, checks.flag(name, values[name]))
    if "cache_salt" in values:
        request.cache_salt = checks.text("cache_salt", values["cache_salt"])
        if not request.cache_salt:  # likely an unset variable, and it would isolate nothing
            raise KapitsaError("cache_salt must not be empty")
    rule = checks.choice("accept", values.get("accept", "match"), ACCEPT_RULES)
    request.sampling.ratio_rule = rule == "ratio"
    request.chain = request.chain or rule == "ratio"
    if (constraint := values.get("constraint")) is not None:
        if not isinstance(constraint, Constraint):
            raise checks.wrong_type("constraint", "a kapitsa.Constraint", constraint)
        request.constraint = _core.python_constraint(PackedConstraint(constraint))

    stop = values.get("stop", [])
    stops = [stop] if isinstance(stop, str) else checks.items("stop", stop, any_order=True)
    request.stop = [checks.text("each stop string", text) for text in stops]
    request.special_stops = tokenizer.special_stops(request.stop)
    ids = checks.integers("stop_token_ids", values.get("stop_token_ids", []), any_order=True)
    request.stop_token_ids = set(ids)
    if not checks.flag("ignore_eos", values.get("ignore_eos", False)):
        request.end_tokens = settings.end_tokens
    return request
