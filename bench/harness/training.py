"""Training a tiny Qwen3.5, and each kind of drafter for it, and writing their checkpoints."""

import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from harness.synthetic import MASK, VOCABULARY
from support import authors
from support.checkpoints import edit_tensors
from support.trained import save

BLOCK = 8
LENGTH = 48  # of each text
MTP = "MTP"

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
_TARGET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e3, "partial_rotary_factor": 0.5},
    "initializer_range": 0.05,
}
_BACKBONE = _SIZES | {
    "num_hidden_layers": 2,
    "num_target_layers": 3,
    "target_layer_ids": [0, 1],
    "rope_theta": 1e3,
    "block_size": BLOCK,
    "mask_token_id": MASK,
    "initializer_range": 0.05,
    # As far as any text in training reaches, so that a longer one shows it nothing new.
    "use_sliding_window": True,
    "sliding_window": 2 * BLOCK,
    "layer_types": ["sliding_attention"] * 2,
    "is_causal": False,
}
DRAFTERS: dict[str, dict[str, Any]] = {
    "DFlash": {"architectures": ["DFlashDraftModel"]},
    "DFlash2": {
        "architectures": ["DFlash2DraftModel"],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 32,
        "selector_top_k": 16,
    },
    "DSpark": {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": BLOCK - 1,
        "markov_rank": 32,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
    "LiLiCorr": {
        "architectures": ["LiLiCorrDraftModel"],
        "layer_types": ["full_attention"] * 2,
        "use_swa": True,
        "swa_window_size": 2 * BLOCK,
        "causal": False,
        "lilicorr_candidate_topk": 6,
        "lilicorr_hidden_size": 32,
        "lilicorr_num_layers": 1,
        "lilicorr_num_heads": 2,
        "lilicorr_mlp_ratio": 2.0,
        "lilicorr_factor_dim": 32,
        "lilicorr_vector_eps": 1e-4,
        "lilicorr_logit_scale": 8.0,
    },
    MTP: {},
}


def _fit(name: str, model: Any, steps: int, loss_of: Callable[[], Tensor]) -> None:
    started = time.process_time()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 6e-3, total_steps=steps, pct_start=0.1
    )
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
    model.eval().requires_grad_(False)
    seconds = time.process_time() - started
    print(f"{name}: loss {loss.item():.2f} after {seconds:.0f} s", file=sys.stderr)


def train_target(texts: Tensor, steps: int) -> Any:
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_SIZES, **_TARGET)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def loss() -> Tensor:
        batch = texts[torch.randint(len(texts), (16,))]
        return model(batch, labels=batch, use_cache=False).loss

    _fit("target", model, steps, loss)
    return model


def hidden_states(target: Any, texts: Tensor) -> tuple[Tensor, ...]:
    return tuple(target.model(texts, output_hidden_states=True, use_cache=False).hidden_states)


def new_drafter(name: str, target: Any) -> authors.Reference:
    if name == MTP:
        return authors.MtpReference(target)
    drafter = authors.BlockReference(_BACKBONE | DRAFTERS[name], target, name == "DSpark")
    for key, tensor in drafter.tensors().items():
        if key.endswith("base_kernel"):  # its authors leave it uninitialised
            tensor.zero_()[:, 0] = 1
    return drafter


def _loss(guesses: authors.Guesses, truth: Tensor) -> Tensor:
    """Early depths count for more. A read-out learns only where the truth is a candidate."""
    weights = torch.exp(-torch.arange(truth.shape[1]) / 4)
    offered = guesses.scores.gather(-1, truth[..., None])[..., 0] > authors.NEVER
    losses = functional.cross_entropy(guesses.scores.mT, truth, reduction="none") * offered
    if guesses.scores is not guesses.logits:
        losses = losses + functional.cross_entropy(guesses.logits.mT, truth, reduction="none")
    if guesses.confidence is not None:
        right = (guesses.scores.argmax(-1) == truth).float()
        losses = losses + functional.binary_cross_entropy_with_logits(
            guesses.confidence, right, reduction="none"
        )
    return (losses * weights).sum(1).mean() / weights.sum()


def train_drafter(
    name: str, drafter: authors.Reference, texts: Tensor, states: tuple[Tensor, ...], steps: int
) -> None:
    features, dice = drafter.features(states), random.Random(0)
    depth, context = (3, 8) if name == MTP else (BLOCK - 1, 2 * BLOCK)

    def loss() -> Tensor:
        picked, anchor = torch.randint(len(texts), (32,)), dice.randrange(4, LENGTH - depth)
        first = max(0, anchor - dice.choice([context] * 7 + [LENGTH]))
        text = texts[picked, first : anchor + depth + 1]
        guesses = drafter.guess(features[picked, first:anchor], text[:, :-1])
        return _loss(guesses, text[:, -depth:])

    _fit(name, drafter.model, steps, loss)


def save_drafter(name: str, drafter: authors.Reference, target: Path) -> Path | str:
    """Beside the target or, for the MTP head, within it. Returns what `load` takes as its draft."""
    if name == MTP:
        edit_tensors(target, drafter.tensors())
        return "mtp"
    return Path(save(target.with_name(name), _BACKBONE | DRAFTERS[name], drafter.tensors()))
