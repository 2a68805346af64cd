"""The flags that commands share. They are the Python options' names, with dashes."""

import argparse
import json
import os
from typing import cast

from kapitsa import KapitsaError, _core
from kapitsa._cli.prompts import argument_text, read_text
from kapitsa._engine.disk_cache import USUAL_DISK_MB
from kapitsa._engine.kv import KV_TYPES
from kapitsa._engine.load import DEVICES, QUANTIZATIONS, load_runtime
from kapitsa._engine.request import ACCEPT_RULES, OPTION_NAMES, Options
from kapitsa._engine.runtime import Runtime


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id, id:quant, a folder or a file")
    add = parser.add_argument_group("loading").add_argument
    add(
        "--draft", action="append", help="auto (default), none, context, mtp or a model; may repeat"
    )
    add(
        "--quantize",
        default="auto",
        choices=QUANTIZATIONS,
        help="auto (default) is q8, and leaves quantised weights as they are",
    )
    add(
        "--kv",
        default="auto",
        choices=KV_TYPES,
        help="of keys and values; auto is q8 if that is safe",
    )
    add("--adapter", metavar="FOLDER", help="a LoRA adapter to merge in, its hub id, or none")
    add("--device", default="auto", choices=DEVICES, help="auto is Metal if it works and pays")
    add("--threads", type=int, metavar="N", help="the most to use; default: the physical cores")
    add("--max-context", type=int, metavar="N", help="most tokens in a prompt and its reply")
    add("--cache-mb", type=int, metavar="N", help="MiB for reusing earlier prompts; 0 is off")
    add("--cache-dir", metavar="FOLDER", help="keep earlier prompts here, for the next run")
    add(
        "--cache-dir-mb",
        type=int,
        metavar="N",
        help=f"the most MiB there; default: {USUAL_DISK_MB}",
    )
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own")


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: int | None = None) -> None:
    add = parser.add_argument_group("sampling (defaults come from the model)").add_argument
    limit = max_tokens or "the end of the context"
    add("--max-tokens", type=int, default=max_tokens, metavar="N", help=f"default: {limit}")
    add("--temperature", type=float, metavar="X", help="0 is greedy")
    add("--top-k", type=int, metavar="N", help="0 is off")
    add("--top-p", type=float, metavar="X", help="1 is off")
    add("--min-p", type=float, metavar="X", help="0 is off")
    add("--seed", type=int, metavar="N", help="gives one text, with or without speculation")
    add("--repetition-penalty", type=float, metavar="X", help="1 is off")
    add("--presence-penalty", type=float, metavar="X", help="0 is off")
    add("--frequency-penalty", type=float, metavar="X", help="0 is off")
    add("--stop", action="append", metavar="TEXT", help="end the reply here; may repeat")
    add("--stop-token-ids", type=int, action="append", metavar="ID", help="likewise; may repeat")
    add("--min-tokens", type=int, metavar="N", help="do not end the reply before this many")
    add("--logit-bias", type=_json_object, metavar="JSON", help='such as {"504": -100}')
    add("--rows", type=int, metavar="N", help=f"pin the tree size, 1 to {_core.MOST_TREE_ROWS}")
    add("--chain", action="store_true", default=None, help="draft without branches")
    add("--accept", choices=ACCEPT_RULES, help="ratio keeps the distribution, not a seed's text")

    add = parser.add_argument_group("the chat template").add_argument
    add("--enable-thinking", action=argparse.BooleanOptionalAction, help="default: the template's")
    add(
        "--parse-special",
        action="store_true",
        default=None,
        help="read special tokens' names in messages as those tokens",
    )
    add("--template-options", type=_json_object, metavar="JSON", help="its other variables")


def _json_object(text: str, complaint: str = "") -> dict[str, object]:
    try:
        value = json.loads(argument_text(text))
    except (ValueError, RecursionError, KapitsaError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(complaint or f"{text!r} is not a JSON object")
    return value


def _file_text(name: str) -> str:
    try:
        return read_text(name)
    except KapitsaError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _schema(text: str) -> dict[str, object]:
    if not os.path.lexists(text):
        return _json_object(text, f"{text!r} is neither a JSON object nor a file")
    return _json_object(_file_text(text), f"{text} does not hold a JSON object")


def add_prediction_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prediction",
        type=_file_text,
        metavar="FILE",
        help="text that the reply is likely to resemble; it only adds speed",
    )


def add_schema_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--json-schema", type=_schema, metavar="JSON|FILE", help="answer in JSON that fits this")
    add(
        "--json",
        action="store_const",
        const={"type": "object"},
        dest="json_schema",
        help="answer with any JSON object",
    )


def add_reply_flags(parser: argparse.ArgumentParser) -> None:
    add_schema_flags(parser)
    add_prediction_flag(parser)
    add = parser.add_argument_group("the reply").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--ignore-eos", action="store_true", help="go on past the model's end token")
    add("--speculate", action=argparse.BooleanOptionalAction, help="default: on")
    add("--logprobs", type=int, metavar="N", help="list each token with N alternatives")
    add("--trace", action="store_true", help="list each round")


def load(arguments: argparse.Namespace, needs_grammars: bool = False) -> Runtime:
    return load_runtime(
        arguments.model,
        draft=arguments.draft or "auto",
        quantize=arguments.quantize,
        device=arguments.device,
        threads=arguments.threads,
        max_context=arguments.max_context,
        cache_mb=arguments.cache_mb,
        chat_template=arguments.chat_template,
        adapter=arguments.adapter,
        cache_dir=arguments.cache_dir,
        cache_dir_mb=arguments.cache_dir_mb,
        kv=arguments.kv,
        needs_grammars=needs_grammars or getattr(arguments, "json_schema", None) is not None,
    )


def options(arguments: argparse.Namespace) -> Options:
    given = {name: getattr(arguments, name, None) for name in OPTION_NAMES}
    return cast(Options, {name: value for name, value in given.items() if value is not None})
