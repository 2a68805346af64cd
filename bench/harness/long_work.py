"""The texts of a long chat: source code in the system prompt, and three questions.

They come from the standard library of this Python, on which nothing in Kapitsa was fitted.
"""

import ast
import bisect
import sysconfig
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from harness.setting import Setting
from harness.sides import Conversation
from kapitsa._chat.prompt.tokenizer import Tokenizer

_MODULES = ("smtplib", "imaplib")  # together they have over 16,000 tokens
_PAGE_CHARACTERS = 2200  # about 500 tokens
_FUNCTION_LINES = 20


def context(setting: Setting) -> int:
    return setting.size(8000, 100)


def _start_of(text: str, tokens: int, count: Callable[[str], int]) -> str:
    """The most whole lines that have no more than so many tokens."""
    lines = text.splitlines(keepends=True)
    fitting = bisect.bisect(
        range(1, len(lines) + 1), tokens, key=lambda n: count("".join(lines[:n]))
    )
    return "".join(lines[:fitting])


def chat(tokenizer: Tokenizer, tokens: int) -> Conversation:
    folder = Path(sysconfig.get_path("stdlib"))
    sources = [(folder / f"{name}.py").read_text("utf-8") for name in _MODULES]
    code = _start_of("\n".join(sources), tokens, lambda text: len(tokenizer.encode(text)))
    bodies = {
        node.name: body
        for source in sources
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and not node.name.startswith("__")
        if f"def {node.name}(" in code
        if (body := ast.get_source_segment(source, node) or "") in code
    }
    names = sorted(bodies, key=lambda name: abs(bodies[name].count("\n") - _FUNCTION_LINES))
    explained, rewritten, *_ = [*names, "sendmail", "login"]  # a short text may hold no function
    page = topics["exceptions"][: min(_PAGE_CHARACTERS, 2 * tokens)]
    system = f"You help a programmer with this Python code.\n\n```python\n{code}```"
    return (
        [{"role": "system", "content": system}],
        [
            f"Explain what `{explained}` does, and why this code needs it.",
            f"Here is a page of Python's manual.\n\n{page}\n\nWhat in the code should change, "
            "given this page? Give your advice in prose.",
            f"Rewrite `{rewritten}` with type annotations. Reply with the whole function.",
        ],
    )
