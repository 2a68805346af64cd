"""From a model's name to an LLM."""

from functools import partial

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.errors import UnfitError, notice
from kapitsa._base.home import budget_file
from kapitsa._engine.drafter import Drafter
from kapitsa._engine.drafting import Draft, Drafting, Location, labelled, wanted_drafters
from kapitsa._engine.llm import LLM
from kapitsa._engine.runtime import Parts
from kapitsa._loading.device import open_backend
from kapitsa._loading.loader import load_model
from kapitsa._loading.memory import memory_limit

QUANTIZATIONS = ("auto", "none", "q8", "q4")

_MB = 1 << 20
_USUAL_CACHE_BYTES = 2048 * _MB
_ROOM_SHARE = 0.75  # of what the weights leave; the rest is for drafters and other programs


def load(
    model: Location,
    draft: Draft = "auto",
    quantize: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    max_context: int | None = None,
    cache_mb: int | None = None,
) -> LLM:
    """Loads a model. The first time, that downloads and converts it.

    Args:
        model: A Hugging Face hub id, a folder of safetensors, a GGUF file, "hub/id:quant" for one
            on the hub, or a native file.
        draft: "auto", "none", "context", "mtp", a trained drafter, a smaller model with the same
            vocabulary, a Drafter, or a list of them. "auto" is "context" plus the model's known
            partner or its MTP head, if it has one.
        quantize: "none", "q8" or "q4". "auto" is "q8", and leaves quantised weights and
            native files as they are.
        device: "cpu" or "metal". "auto" is Metal if it passes its self-test and can run the model.
        threads: By default, the physical cores that the process may use.
        max_context: The most tokens in a prompt and its reply; by default, the model's limit, or
            as many as fit in memory.
        cache_mb: The most memory, in MiB, for keeping what was read of earlier prompts; 0 for none.
            By default 2048, or an eighth of the machine's memory if that is less.
    """
    name = checks.location("model", model)
    quantize = checks.choice("quantize", quantize, QUANTIZATIONS)
    wanted = wanted_drafters(draft)
    if max_context is not None:
        max_context = checks.integer("max_context", max_context)
    cache_bytes = min(_USUAL_CACHE_BYTES, memory_limit() // 8)
    if cache_mb is not None:
        cache_bytes = checks.integer("cache_mb", cache_mb, range(2**31)) * _MB
    load_on = partial(_load_on, name, quantize, wanted, max_context, cache_bytes)
    try:
        return load_on(open_backend(device, threads))
    except UnfitError as error:
        if device != "auto":
            raise
        notice(f"running on the CPU, because Metal cannot run {name}: {error}")
    # Outside the handler, whose traceback holds what was loaded on the GPU.
    return load_on(open_backend("cpu", threads))


def _load_on(
    name: str,
    quantize: str,
    wanted: list[str | Drafter],
    max_context: int | None,
    cache_bytes: int,
    backend: _core.Backend,
) -> LLM:
    target = load_model(name, quantize, backend)
    drafting = Drafting(name, target, backend, exact=quantize == "none")
    entries = [entry for item in wanted for entry in drafting.resolve(item)]
    memory = memory_limit()
    spare = min(memory, backend.memory_share or memory) - target.model.weight_bytes
    longest = max(2, spare // max(1, target.model.kv_bytes_per_token(backend)))
    parts = Parts(
        model=target.model,
        settings=target.settings,
        tokenizer=target.read_tokenizer(),
        backend=backend,
        drafters=labelled(entries),
        context=min(target.model.context, longest) if max_context is None else max_context,
        room_bytes=int(spare * _ROOM_SHARE),
        cache_bytes=cache_bytes,
    )
    keys = [entry.key for entry in entries]
    if None in keys:
        return LLM(parts)
    return LLM(parts, budget_file(target.settings.fingerprint, keys, backend.name))
