"""The texts of a long sitting: source code in the system prompt, and three questions.

They come from the standard library of this Python, on which nothing in Kapitsa was fitted.
"""

import ast
import bisect
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

# For each sitting: modules that have over 16,000 tokens together, and a page of the manual.
SUBJECTS = {
    "mail": (("smtplib", "imaplib"), "exceptions"),
    "files": (("tempfile", "shutil", "zipapp"), "with"),
    "text": (("gettext", "configparser"), "string-methods"),
}
_PAGE_CHARACTERS = 2200  # about 500 tokens
_FUNCTION_LINES = 20


@dataclass(frozen=True)
class Sitting:
    system: str
    questions: Sequence[str]


def _start_of(text: str, tokens: int, count: Callable[[str], int]) -> str:
    """The most whole lines that have no more than so many tokens."""
    lines = text.splitlines(keepends=True)
    fitting = bisect.bisect(
        range(1, len(lines) + 1), tokens, key=lambda n: count("".join(lines[:n]))
    )
    return "".join(lines[:fitting])


def sitting(subject: str, tokens: int, count: Callable[[str], int]) -> Sitting:
    """`count` gives the number of tokens in a text."""
    modules, topic = SUBJECTS[subject]
    folder = Path(sysconfig.get_path("stdlib"))
    sources = [(folder / f"{name}.py").read_text("utf-8") for name in modules]
    code = _start_of("\n".join(sources), tokens, count)
    bodies = {
        node.name: body
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__")
        if f"def {node.name}(" in code
        if (body := ast.get_source_segment(source, node) or "") in code
    }
    if len(bodies) < 2:
        sys.exit(f"the first {tokens} tokens about {subject} hold fewer than two functions")
    explained, rewritten, *_ = sorted(
        bodies, key=lambda name: abs(bodies[name].count("\n") - _FUNCTION_LINES)
    )
    page = topics[topic][:_PAGE_CHARACTERS]
    return Sitting(
        f"You help a programmer with this Python code.\n\n```python\n{code}```",
        [
            f"Explain what `{explained}` does, and why this code needs it.",
            f"Here is a page of Python's manual.\n\n{page}\n\nWhat in the code should change, "
            "given this page? Give your advice in prose.",
            f"Rewrite `{rewritten}` with type annotations. Reply with the whole function.",
        ],
    )
