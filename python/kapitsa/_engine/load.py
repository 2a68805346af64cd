"""From a model's name to an LLM."""

from contextvars import ContextVar
from typing import Any

from kapitsa import _core
from kapitsa._base import checks
from kapitsa._base.home import budget_file, expand
from kapitsa._engine.device import BackendFor, load_on_device
from kapitsa._engine.disk_cache import open_disk_cache
from kapitsa._engine.drafting import Draft, Drafting, Location, wanted_drafters
from kapitsa._engine.kv import KV_TYPES, choose_kv
from kapitsa._engine.llm import LLM
from kapitsa._engine.runtime import Runtime
from kapitsa._engine.target import load_target
from kapitsa._formats.settings import read_template_file
from kapitsa._loading.remote import waiting_once

QUANTIZATIONS = ("auto", "none", "q8", "q4")
DEVICES = ("auto", "cpu", "metal")
THREADS = range(1, _core.MOST_THREADS + 1)

_MB = 1 << 20
_USUAL_CACHE_BYTES = 2048 * _MB
_NEEDS_GRAMMARS = ContextVar("needs_grammars", default=False)


@waiting_once()
def load(
    model: Location,
    draft: Draft = "auto",
    quantize: str = "auto",
    device: str = "auto",
    threads: int | None = None,
    max_context: int | None = None,
    cache_mb: int | None = None,
    chat_template: Location | None = None,
    adapter: Location | None = None,
    cache_dir: Location | None = None,
    cache_dir_mb: int | None = None,
    kv: str = "auto",
) -> LLM:
    """Loads a model. The first time, that downloads and converts it.

    Args:
        model: A Hugging Face hub id, a folder of safetensors, a GGUF file, "hub/id:quant" for one
            on the hub, or a native file.
        draft: "auto", "none", "context", "mtp", a trained drafter, any smaller model,
            a Drafter, or a list of up to 8. "auto" is "context" plus the model's trained drafter
            or MTP head, or else a small model if that can pay.
        quantize: "none", "q8" or "q4". "auto" is "q8", and leaves quantised weights and
            native files as they are. Drafters are quantised too, unless this is "none".
        device: "cpu" or "metal". "auto" is Metal if it passes its self-test and can run the model,
            unless the CPU is clearly faster at the first load.
        threads: The most to use: the engine learns whether fewer are faster. By default, the
            physical cores that the process's affinity and cgroup quota allow.
        max_context: The most tokens in a prompt and its reply; by default, the model's limit, or
            as many as fit in memory. Memory is taken only as it is used.
        cache_mb: The most memory, in MiB, for keeping what was read of earlier prompts; 0 for none.
            By default 2048, or an eighth of the machine's memory if that is less.
        chat_template: A file whose template replaces the model's own: Jinja, or JSON with the key
            "chat_template". The end tokens stay the model's.
        adapter: The folder or hub id of a LoRA adapter from PEFT or mlx-lm, to merge in; or
            "none", for the base alone where its folder holds an adapter too.
        cache_dir: A folder that keeps what was read of prompts from one run to the next. It then
            holds their text in a subfolder "snapshots", readable by its owner alone. Other files
            are never touched.
        cache_dir_mb: The most that this folder may hold, in MiB; by default 16384.
        kv: How keys and values are kept: "f16", or "q8", which is faster on long texts and half as
            large. "auto" is "q8" if the weights are quantised and a short measurement shows that
            this model loses next to nothing by it. Drafters keep theirs as the model does.
    """
    name = checks.location("model", model)
    quantize = checks.choice("quantize", quantize, QUANTIZATIONS)
    if checks.choice("kv", kv, KV_TYPES) == "auto" and quantize == "none":
        kv = "f16"
    lora = None if adapter is None else checks.location("adapter", adapter)
    wanted = wanted_drafters(draft)
    if max_context is not None:
        max_context = checks.integer("max_context", max_context)
    cache_bytes = min(_USUAL_CACHE_BYTES, _core.usable_memory("/") // 8)
    if cache_mb is not None:
        cache_bytes = checks.integer("cache_mb", cache_mb, range(2**31)) * _MB
    template = None
    if chat_template is not None:
        template = read_template_file(expand(checks.location("chat_template", chat_template)))
    disk = open_disk_cache(cache_dir, cache_dir_mb)

    def load_on(backend_for: BackendFor) -> Runtime:
        target = load_target(name, quantize, backend_for, lora, template, _NEEDS_GRAMMARS.get())
        backend = target.builder.backend
        choose_kv(target.builder, kv, target.weights_digest)
        drafting = Drafting(target, exact=quantize == "none")
        for item in wanted:
            drafting.add(item)
        settings, keys = target.settings, drafting.keys
        runtime = Runtime(
            target.builder,
            settings,
            target.grammars,
            drafting.labels,
            max_context,
            cache_bytes,
            None
            if None in keys
            else budget_file(settings.fingerprint, keys, backend.name, target.builder.kv),
            drafting.tokenizers,
            target.weights_digest,
            drafting.weight_bytes,
        )
        if disk is not None:
            weights = (runtime.weights_digest, keys)
            runtime.worker.call(disk.attach, runtime.worker.engine, target.builder, *weights)
        return runtime

    count = 0 if threads is None else checks.integer("threads", threads, THREADS)
    return LLM(load_on_device(checks.choice("device", device, DEVICES), count, name, load_on))


def load_runtime(*arguments: Any, needs_grammars: bool = False, **options: Any) -> Runtime:
    """`load`, for the command line and the server. They may know that a grammar will be needed."""
    token = _NEEDS_GRAMMARS.set(needs_grammars)
    try:
        return load(*arguments, **options)._runtime  # noqa: SLF001
    finally:
        _NEEDS_GRAMMARS.reset(token)
