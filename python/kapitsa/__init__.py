"""A local LLM engine whose tree speculative decoding returns exactly the text of plain decoding.

The names exported here are the whole public interface.
"""

from kapitsa._base.errors import KapitsaError
from kapitsa._chat.tools import ToolCall
from kapitsa._core import VERSION as _VERSION
from kapitsa._engine.batch_generator import BatchGenerator
from kapitsa._engine.constraint import Constraint
from kapitsa._engine.drafter import Drafter
from kapitsa._engine.kflash import KfBudget, Tree, kf_accept
from kapitsa._engine.llm import LLM
from kapitsa._engine.load import load
from kapitsa._engine.reply import Chunk, Logprob, Reply, Round, Stats

__version__ = _VERSION

__all__ = [
    "LLM",
    "BatchGenerator",
    "Chunk",
    "Constraint",
    "Drafter",
    "KapitsaError",
    "KfBudget",
    "Logprob",
    "Reply",
    "Round",
    "Stats",
    "ToolCall",
    "Tree",
    "kf_accept",
    "load",
]

# So that tracebacks and pickles name the public place, which stays when the modules change.
for _name in __all__:
    globals()[_name].__module__ = __name__
