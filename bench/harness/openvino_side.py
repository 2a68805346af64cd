"""Runs OpenVINO GenAI for the benchmarks, in an environment of its own.

    python openvino_side.py THREADS MODE GGUF [DRAFT_GGUF]

Each line of input is [ids, most tokens], and is answered by the fields of a Turn.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai


def as_folder(gguf: Path) -> Path:
    """Only a model in OpenVINO's own format can draft, or be drafted for."""
    folder = gguf.with_suffix("")
    if not (folder / "openvino_model.xml").exists():
        folder.mkdir(exist_ok=True)
        (link := folder / gguf.name).unlink(missing_ok=True)
        link.symlink_to(gguf)
        genai.LLMPipeline(link, "CPU", enable_save_ov_model=True)
    return folder


def main() -> None:
    threads, mode, *files = sys.argv[1:]
    target, *draft = (as_folder(Path(name)) for name in files)
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": int(threads)}
    options: dict[str, Any] = {"do_sample": False, "apply_chat_template": False}
    if mode == "draft":
        settings["draft_model"] = genai.draft_model(draft[0], "CPU", **settings)
        options["num_assistant_tokens"] = 3
    elif mode == "lookup":
        settings["prompt_lookup"] = True
        options |= {"num_assistant_tokens": 5, "max_ngram_size": 3}
    scheduler = genai.SchedulerConfig()  # which, unlike the default, keeps no prompts
    scheduler.max_num_batched_tokens = 2048
    pipeline = genai.LLMPipeline(target, "CPU", scheduler_config=scheduler, **settings)
    for line in sys.stdin:
        ids, max_tokens = json.loads(line)
        prompt = openvino.Tensor(np.array([ids], np.int64))
        result = pipeline.generate(prompt, max_new_tokens=max_tokens, **options)
        first = result.perf_metrics.get_ttft().mean / 1000
        whole = result.perf_metrics.get_generate_duration().mean / 1000
        print(
            json.dumps(["", len(ids), first, len(result.tokens[0]) - 1, whole - first]), flush=True
        )


if __name__ == "__main__":
    main()
