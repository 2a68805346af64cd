"""Answer one prompt."""

import argparse

from kapitsa._cli import flags
from kapitsa._cli.prompts import Question, add_prompt_arguments
from kapitsa._cli.reply import stream_reply


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add_prompt_arguments(parser)
    flags.add_sampling_flags(parser)
    flags.add_reply_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    question = Question(arguments)
    runtime = arguments.spent = flags.load(arguments)
    stream_reply(runtime, question.prompt(runtime), flags.options(arguments), [])
    question.check_nothing_was_missed()
    return 0
