"""Answer one prompt."""

import argparse

from kapitsa._cli import flags
from kapitsa._cli.prompts import add_prompt_arguments, make_prompt, prompt_text
from kapitsa._cli.reply import stream_reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add_prompt_arguments(parser)
    flags.add_sampling_flags(parser)
    flags.add_reply_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    text = prompt_text(arguments)
    runtime = flags.load(arguments)
    stream_reply(runtime, make_prompt(runtime, text, arguments), flags.options(arguments), [])
    return 0
