"""The prompts that are timed."""

import json
from dataclasses import dataclass
from importlib import resources

from kapitsa import KapitsaError
from kapitsa._cli.prompts import read_text


@dataclass(frozen=True)
class BenchPrompt:
    category: str
    text: str


def read_prompt_set(name: str | None) -> list[BenchPrompt]:
    """Spec-Bench's JSON lines, or plain text with a prompt on each line. None is our own set."""
    if name is None:
        text = resources.files("kapitsa._cli.bench").joinpath("prompts.jsonl").read_text("utf-8")
    else:
        text = read_text(name)
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line]
    if not lines:
        raise KapitsaError(f"{name} holds no prompts")
    if lines[0][1].startswith('{"') or (name or "").lower().endswith((".jsonl", ".json")):
        return [_parse_line(f"{name}, line {number}", line) for number, line in lines]
    return [BenchPrompt("text", line) for _, line in lines]


def _parse_line(where: str, line: str) -> BenchPrompt:
    """Only the first turn is used: later ones would depend on the model's own replies."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise KapitsaError(f"{where} is not JSON: {error}") from None
    turns = record.get("turns") if isinstance(record, dict) else None
    if not (isinstance(turns, list) and turns and isinstance(turns[0], str) and turns[0].strip()):
        raise KapitsaError(f'{where} needs "turns", a list that starts with the prompt')
    return BenchPrompt(str(record.get("category") or "text"), turns[0])
