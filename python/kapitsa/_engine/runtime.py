"""What `load` prepares."""

from collections.abc import Callable
from dataclasses import dataclass

from kapitsa import _core
from kapitsa._formats.settings import Settings
from kapitsa._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Parts:
    """Any number of engines can be made from them, to run one at a time."""

    model: _core.Model
    settings: Settings
    tokenizer: Tokenizer
    backend: _core.Backend
    drafters: dict[str, Callable[[], _core.Drafter]]  # a maker for each label
    context: int
    room_bytes: int  # for all running sequences and the prefix cache
    cache_bytes: int

    def new_engine(self) -> _core.Engine:
        drafters = [make() for make in self.drafters.values()]
        engine = _core.Engine(self.model, self.backend, drafters, self.context)
        engine.set_room(self.room_bytes)
        engine.set_cache_capacity(self.cache_bytes)
        return engine
