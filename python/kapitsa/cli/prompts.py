"""Prompts from files and pipes."""

import codecs
import json
import sys
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from kapitsa import LLM, KapitsaError
from kapitsa._llm import Prompt

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass(frozen=True)
class BenchPrompt:
    category: str
    text: str


def read_text(name: str) -> str:
    """A file's text, or for "-" that of standard input, with Unix line ends."""
    label = "standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise KapitsaError(f"cannot read {label}: {error.strerror}") from None
    encoding = next((kind for mark, kind in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise KapitsaError(f"{label} is not UTF-8 text: see byte {error.start}") from None
    if "\0" in text:
        raise KapitsaError(f"{label} is not UTF-8 text: it holds a zero byte")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def has_template(llm: LLM) -> bool:
    return llm._parts.tokenizer.template is not None


def as_prompt(llm: LLM, text: str) -> Prompt:
    """A user's message for a chat model, and text to continue for any other."""
    return [{"role": "user", "content": text}] if has_template(llm) else text


def read_prompt_set(name: str | None) -> list[BenchPrompt]:
    """Spec-Bench's JSON lines, or plain text with a prompt on each line. None is our own set."""
    if name is None:
        text = resources.files("kapitsa.cli").joinpath("prompts.jsonl").read_text("utf-8")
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
