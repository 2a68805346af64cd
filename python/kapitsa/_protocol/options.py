"""The fields that all APIs share, under their own names and those of other local servers."""

from typing import Any

from kapitsa._protocol.conversation import History
from kapitsa._protocol.endpoint import ApiRequest, Json
from kapitsa._protocol.fields import ApiError, Fields, checked, parse_json, refuse

MOST_STOPS = 64
LONGEST_STOP = 256
MOST_CHOICES = 128

_NO_LIMIT = 2**31 - 1
_MOST_BIAS = 100
_OPTIONS = {
    "max_tokens": int,
    "min_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "seed": int,
    "repetition_penalty": float,
    "presence_penalty": float,
    "frequency_penalty": float,
    "stop_token_ids": list,
    "ignore_eos": bool,
    "speculate": bool,
    "rows": int,
    "parse_special": bool,
    "cache_salt": str,
    "cache_prompt": bool,
}
_SPELLINGS = {
    "max_tokens": (
        "max_completion_tokens",
        "max_output_tokens",
        "max_new_tokens",
        "n_predict",
        "num_predict",
    ),
    "min_tokens": ("min_new_tokens",),
    "repetition_penalty": ("repeat_penalty", "rep_pen"),
    "seed": ("random_seed",),
    "ignore_eos": ("ban_eos_token",),
}
# Each promises something about the reply that would not hold. Empty, false or 0 is off.
_UNENFORCED = (
    "grammar",
    "grammar_string",
    "ebnf",
    "regex",
    "guided_grammar",
    "guided_regex",
    "guided_choice",
    "structural_tag",
    "allowed_token_ids",
    "bad_words",
    "banned_strings",
    "banned_tokens",
    "custom_token_bans",
    "stop_regex",
    "include_stop_str_in_output",
    "no_stop_trim",
    "use_beam_search",
    "prompt_logprobs",
    "chat_template",
    "documents",
    "lora",
    "lora_path",
    "images",
    "image_data",
    "audio",
    "functions",
)


def start_request(body: Fields, prompts: list[Any], stop_key: str = "stop") -> ApiRequest:
    """A request with the sampling options and the schema that the body gives."""
    if not body.tolerance.strict and isinstance(body.peek("options"), dict):  # Ollama's
        for name, value in body.take("options").items():
            body.offer(name, value)
    for name, others in _SPELLINGS.items():
        body.respell(name, *others)
    body.respell(stop_key, *{"stop", "stop_sequences"} - {stop_key})
    for name in _UNENFORCED:
        if body.take(name):
            refuse(name, "is not supported")

    options: Json = {name: body.get(name, kind) for name, kind in _OPTIONS.items()}
    if (seed := options["seed"]) is not None:
        options["seed"] = None if seed == -1 else seed % 2**64
    limit = options["max_tokens"]
    if limit is not None and (limit in (-1, -2) or limit > _NO_LIMIT) and not body.tolerance.strict:
        options["max_tokens"] = _NO_LIMIT
    if options["repetition_penalty"] == 0 and not body.tolerance.strict:  # meant as none
        options["repetition_penalty"] = 1
    if options["top_k"] == -1:
        options["top_k"] = 0
    if options["top_p"] == 0:
        options |= {"top_p": None, "top_k": 1}
    options["stop"] = _stops(stop_key, body.take(stop_key))
    options["logit_bias"] = _logit_bias(body.take("logit_bias"))
    options["prediction"] = _prediction(body)
    given = {name: value for name, value in options.items() if value is not None}
    request = ApiRequest(prompts, given, stream=bool(body.get("stream", bool)))
    request.schema = None if body.tolerance.strict else _others_schema(body)
    return request


def read_choices(body: Fields, request: ApiRequest) -> None:
    request.n = 1 if (n := body.get("n", int)) is None else n
    if not 1 <= request.n <= MOST_CHOICES:
        refuse("n", f"must be from 1 to {MOST_CHOICES}, not {request.n}")
    body.only("best_of", request.n, 1)


def read_logprobs(body: Fields, request: ApiRequest) -> None:
    """Chat has a switch and `top_logprobs`, and completions a count. Clients mix the two up."""
    kind: type[int] = bool if request.chat else int
    if type(body.peek("logprobs")) in (bool, int) and not body.tolerance.strict:
        kind = type(body.peek("logprobs"))
    wanted, alternatives = body.get("logprobs", kind), body.get("top_logprobs", int)
    if wanted is not None and wanted is not False and (wanted or not request.chat):
        request.options["logprobs"] = alternatives or (0 if wanted is True else wanted)
    elif alternatives:
        refuse("top_logprobs", "needs logprobs to be true")


def allow_no_tokens(request: ApiRequest) -> None:
    """For the APIs in which a limit of 0 asks only that the prompt be read."""
    if request.options.get("max_tokens") == 0:
        request.prompt_only = True
        request.options |= {"max_tokens": 1, "min_tokens": 0}


def _stops(name: str, value: object) -> list[str] | None:
    if value is None:
        return None
    listed = [value] if isinstance(value, str) else checked(name, value, list)
    stops = [checked(f"each item of {name}", item, str) for item in listed]
    if len(stops) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in stops):
        refuse(name, f"may have at most {MOST_STOPS} strings of {LONGEST_STOP} characters")
    return [text for text in stops if text]


def _logit_bias(value: Any) -> Json | None:
    """llama.cpp also takes a list of pairs, and false for a ban."""
    if isinstance(value, list) and all(isinstance(p, list) and len(p) == 2 for p in value):
        value = {str(token): bias for token, bias in value}
    if value is None:
        return None
    biases = checked("logit_bias", value, dict).items()
    return {token: -_MOST_BIAS if bias is False else bias for token, bias in biases}


def _prediction(body: Fields) -> str | None:
    if isinstance(body.peek("prediction"), str):
        return body.get("prediction", str)
    return History().text(body.child("prediction"), "content", "") or None


def _others_schema(body: Fields) -> Json | None:
    """As llama.cpp, vLLM and Ollama take one."""
    structured = body.child("structured_outputs")
    body.offer("json_schema", structured.take("json"))
    body.offer("format", "json" if structured.take("json_object") else None)
    for name in ("regex", "choice", "grammar", "structural_tag"):
        structured.only(name)
    structured.finish()
    body.respell("json_schema", "guided_json", "format")
    if not isinstance(body.peek("json_schema"), str):
        return body.get("json_schema", dict)
    if (text := body.take("json_schema")) in ("json", "text", ""):
        return {"type": "object"} if text == "json" else None
    try:
        return checked("json_schema", parse_json(text.encode(), mend=True), dict)
    except ApiError:
        refuse("json_schema", "must be a schema, or its JSON as a string")


def read_format(wanted: Fields, request: ApiRequest) -> None:
    """A format of any of the APIs. Without a schema, JSON is any object."""
    if wanted.choice("type", "text", "json_object", "json_schema", default="text") != "text":
        inner = wanted.child("json_schema") if "json_schema" in wanted else wanted
        inner.ignore("name", "description", "strict")
        schema = inner.get("schema", dict)
        request.schema = {"type": "object"} if schema is None else schema
    wanted.finish()


def set_effort(request: ApiRequest, effort: str | None) -> None:
    if effort:
        variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        request.optional_variables |= variables


def read_thinking(body: Fields, request: ApiRequest) -> str | None:
    """The switches of reasoning, and the template's other options. Returns Anthropic's `display`,
    whose `thinking` OpenAI's clients send to other servers too."""
    body.respell("chat_template_kwargs", "chat_template_args")
    request.variables = body.get("chat_template_kwargs", dict) or {}
    for name in request.variables.keys() & ("tools", "add_generation_prompt"):
        refuse(f"chat_template_kwargs.{name}", "is set by the server")
    if not body.tolerance.strict and isinstance(body.peek("think"), str):  # Ollama's
        set_effort(request, body.take("think"))
    body.respell(
        "enable_thinking", "think", *["thinking"] * isinstance(body.peek("thinking"), bool)
    )
    if (thinks := body.get("enable_thinking", bool)) is not None:
        request.optional_variables["enable_thinking"] = thinks

    thinking = body.child("thinking")
    if thinking.rest():
        if "budget_tokens" in thinking and not body.tolerance.strict:
            thinking.offer("type", "enabled")
        kind = thinking.choice("type", "enabled", "adaptive", "disabled", "between_tools")
        request.optional_variables["enable_thinking"] = kind in ("enabled", "adaptive")
    if not body.tolerance.strict:
        body.respell("thinking_budget", "thinking_budget_tokens", "thinking_token_budget")
        if (budget := body.get("thinking_budget", int)) == 0:
            request.optional_variables["enable_thinking"] = False
        thinking.offer("budget_tokens", budget if budget and budget > 0 else None)
    request.reasoning_tokens = thinking.get("budget_tokens", int)
    if request.reasoning_tokens is not None and request.reasoning_tokens < 1:
        refuse("thinking.budget_tokens", "must be at least 1")
    display = thinking.get("display", str)
    thinking.finish()
    return display


def read_reasoning(body: Fields, request: ApiRequest) -> None:
    """The `reasoning` of responses, which OpenRouter's clients send in chat too."""
    reasoning = body.child("reasoning")
    if (thinks := reasoning.get("enabled", bool)) is not None:
        request.optional_variables["enable_thinking"] = thinks
    set_effort(request, reasoning.get("effort", str))
    if not body.tolerance.strict:
        body.offer("thinking_budget", reasoning.get("max_tokens", int))
    reasoning.ignore("summary", "generate_summary")
    reasoning.finish()
