"""The trained drafters as their authors' packages compute them, behind one interface.

The tests compare Kapitsa's scores with these, and training.py trains them.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor

# The names in a checkpoint, and in the authors' modules.
_MODULE_NAMES = {
    r"_codebook$": "_codebook.weight",
    r"feature_norm\.": "feature_mlp.0.",
    r"feature_mlp\.up_proj": "feature_mlp.1",
    r"feature_mlp\.down_proj": "feature_mlp.3",
    r"(lilicorr\.layers\.\d+\.mlp)\.up_proj": r"\1.0",
    r"(lilicorr\.layers\.\d+\.mlp)\.down_proj": r"\1.2",
}
_MTP_NAMES = {
    "input_proj.weight": "mtp.fc.weight",
    "token_layernorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "hidden_layernorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "final_layernorm.weight": "mtp.norm.weight",
}
NEVER = -1e9  # the score of a token that a drafter does not consider


def _module(name: str) -> Any:
    """Leaves out its packages' __init__ files, which import trainers and dozens of libraries."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            if (spec := importlib.util.find_spec(package)) is None:
                raise ModuleNotFoundError(f"{package} is not installed: `make oracles` does that")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def module_names(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A block drafter's tensors, under the names that its authors' modules have for them."""
    for pattern, name in _MODULE_NAMES.items():
        tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
    return tensors


@dataclass
class Guesses:
    """Each is [texts, depths, ...], given the text's own tokens as the parents."""

    scores: Tensor  # for each of the target's ids, before the softmax
    logits: Tensor  # the backbone's, before the read-out
    confidence: Tensor | None = None  # before the sigmoid


class Reference(Protocol):
    model: Any

    def features(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        """What it reads of the target, from transformers' hidden states."""

    def guess(self, features: Tensor, text: Tensor) -> Guesses:
        """The text starts with the features' positions, and goes on with the anchor and a path."""

    def tensors(self) -> dict[str, Tensor]: ...


class BlockReference:
    """`settings` is a config with the backbone's keys and the drafter's at one level."""

    def __init__(self, settings: dict[str, Any], target: Any, from_anchor: bool = False) -> None:
        self._config = config = transformers.Qwen3Config(**settings, attn_implementation="sdpa")
        self._first_row = 0 if from_anchor else 1
        self.slots: int = config.block_size - self._first_row
        self.embedding, self.head = target.get_input_embeddings(), target.lm_head
        self.target_ids: Tensor | None = None  # of the head's rows, for a reduced vocabulary
        self._read_out: Callable[[Tensor, Tensor, Tensor], Guesses]
        if "lilicorr_num_layers" in settings:
            lilicorr = _module("modelopt.torch.speculative.plugins.modeling_lilicorr")
            self.model, self._read_out = lilicorr.LiLiCorrModule(config), self._lattice
            return
        dflash = _module("dflash.model")
        if "selector_rank" in settings:
            self.model, self._read_out = dflash.DFlash2DraftModel(config), self._selector
            return
        self.model, self._read_out = dflash.DFlashDraftModel(config), self._heads
        heads = _module("speculators.models.dspark.model_definitions")
        if rank := settings.get("markov_rank", 0):
            self.model.markov_head = heads.MarkovHead(
                verifier_vocab_size=config.vocab_size,
                draft_vocab_size=settings.get("draft_vocab_size", config.vocab_size),
                markov_rank=rank,
                hidden_size=config.hidden_size,
                head_type=config.markov_head_type,
            )
        if settings.get("enable_confidence_head"):
            width = config.hidden_size + rank * config.confidence_head_with_markov
            self.model.confidence_head = heads.ConfidenceHead(width)

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())

    def features(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        taps = getattr(self.model, "target_layer_ids", None) or self._config.target_layer_ids
        return _module("dflash.model").extract_context_feature(hidden_states, taps)

    def guess(self, features: Tensor, text: Tensor) -> Guesses:
        config, anchor = self._config, features.shape[1]
        block = torch.full((len(text), config.block_size), config.mask_token_id)
        block[:, 0] = text[:, anchor]
        positions = torch.arange(anchor + config.block_size)
        hidden = self.model(
            noise_embedding=self.embedding(block) * getattr(config, "input_embedding_scale", 1),
            target_hidden=features,
            position_ids=positions[None],
            attention_mask=self._shared_mask(positions, anchor),
        )[:, self._first_row :]
        return self._read_out(hidden, features, text[:, anchor : anchor + self.slots])

    def _shared_mask(self, positions: Tensor, anchor: int) -> Tensor | None:
        """ModelOpt's backbone takes one mask for all layers. That of dflash makes its own."""
        if not getattr(self._config, "use_swa", False):
            return None
        distance = positions[anchor:, None] - positions
        visible = distance.abs() < self._config.swa_window_size
        return (visible & (distance >= 0) if self._config.causal else visible)[None, None]

    def _heads(self, hidden: Tensor, _: Tensor, parents: Tensor) -> Guesses:
        logits = scores = self.model.compute_logits(hidden, self.head)
        confidence, seen = None, hidden
        if markov := getattr(self.model, "markov_head", None):
            scores = logits + markov.block_bias(prev_token_ids=parents, hidden_states=hidden)
            if self._config.confidence_head_with_markov:
                seen = torch.cat([hidden, markov.prev_embeddings(parents)], -1)
        if hasattr(self.model, "confidence_head"):
            confidence = self.model.confidence_head(seen)
        if self.target_ids is not None:
            scores = self._spread(self.target_ids.expand_as(scores), scores)
        return Guesses(scores, logits, confidence)

    def _selector(self, hidden: Tensor, _: Tensor, parents: Tensor) -> Guesses:
        """Its walk takes one step from each parent, so that it cannot choose its own."""
        steps = hidden.flatten(0, 1)[:, None]
        _, tokens, probabilities = self.model.propose(steps, parents.flatten(), self.head, 1.0)
        scores = self._spread(tokens, probabilities.clamp(min=1e-30).log())
        return Guesses(
            scores.view(*parents.shape, -1), self.model.compute_logits(hidden, self.head)
        )

    def _lattice(self, hidden: Tensor, features: Tensor, parents: Tensor) -> Guesses:
        logits = self.head(hidden)
        log_probs, tokens = logits.log_softmax(-1).topk(self._config.lilicorr_candidate_topk)
        start, pairs = self.model.score_lattice(
            candidate_token_ids=tokens[:, None],
            candidate_log_probs=log_probs[:, None].detach(),
            pass_hidden=hidden[:, None],
            embed_tokens=self.embedding,
            target_hidden=features,
            anchor_positions=torch.full((len(hidden), 1), features.shape[1]),
        )
        start, pairs = self.model.lilicorr.compose_log_factors(
            start_scores=start, pair_scores=pairs
        )
        is_parent = tokens[:, :-1] == parents[:, 1:, None]
        steps = (pairs[:, 0] * is_parent[..., None]).sum(-2)
        steps = steps.masked_fill(~is_parent.any(-1, keepdim=True), NEVER)
        return Guesses(self._spread(tokens, torch.cat([start, steps], 1)), logits)

    def _spread(self, tokens: Tensor, scores: Tensor) -> Tensor:
        nothing = torch.full((*scores.shape[:-1], self._config.vocab_size), NEVER)
        return nothing.scatter(-1, tokens, scores)


class MtpReference:
    def __init__(self, target: Any) -> None:
        classes = _module("speculators.models.mtp.model_definitions").mtp_model_classes
        self.model = classes[target.config.model_type].first_layer_class(target.config)
        self._target = target

    def tensors(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict().items()
        return {_MTP_NAMES.get(name, f"mtp.layers.0.{name}"): tensor for name, tensor in tensors}

    def features(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        return hidden_states[-1]  # which is after the final norm

    def guess(self, features: Tensor, text: Tensor) -> Guesses:
        cache, states, done, outputs = transformers.DynamicCache(), features, 0, []
        for end in range(features.shape[1], text.shape[1]):
            positions = torch.arange(done, end).expand(3, len(text), -1)
            states = self.model(
                states,
                self._target.get_input_embeddings()(text[:, done + 1 : end + 1]),
                position_embeddings=self._target.model.rotary_emb(states, positions),
                cache=cache,
            )[:, -1:]
            outputs.append(states)
            done = end
        logits = self._target.lm_head(torch.cat(outputs, 1))
        return Guesses(logits, logits)


def _eagle_core() -> Any:
    """It takes two names from the __init__ files that `_module` leaves out."""
    base = _module("speculators.config").SpeculatorModelConfig
    vars(sys.modules["speculators"])["SpeculatorModelConfig"] = base
    own = _module("speculators.models.eagle3.config").Eagle3SpeculatorConfig
    own.model_rebuild(_types_namespace={"torch": torch})
    vars(sys.modules["speculators.models.eagle3"])["Eagle3SpeculatorConfig"] = own
    return _module("speculators.models.eagle3.core")


class EagleReference:
    """`settings` is a config in the format of speculators."""

    def __init__(self, settings: dict[str, Any], tensors: dict[str, Tensor], target: Any) -> None:
        layer = transformers.AutoConfig.for_model(**settings["transformer_layer_config"])
        layer._attn_implementation = "sdpa"
        core = _eagle_core()
        known = core.Eagle3SpeculatorConfig.model_fields.keys() & settings.keys()
        own = {key: settings[key] for key in known} | {"transformer_layer_config": layer}
        self.model = core.Eagle3DraftModel(core.Eagle3SpeculatorConfig(**own)).eval()
        self.model.fc = torch.nn.Linear(*reversed(tensors["fc.weight"].shape), bias=False)
        given = {"embed_tokens.weight": target.get_input_embeddings().weight} | tensors
        missing, unexpected = self.model.load_state_dict(given, strict=False)
        assert not unexpected
        assert all(name.startswith("verifier") for name in missing)

        layers = target.config.num_hidden_layers
        self._taps = settings.get("eagle_aux_hidden_state_layer_ids", [2, layers // 2, layers - 3])
        self._ids = torch.arange(settings["draft_vocab_size"]) + tensors.get("d2t", 0)
        self._vocabulary = layer.vocab_size

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())

    def features(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        return torch.cat([hidden_states[tap] for tap in self._taps], -1)

    def guess(self, features: Tensor, text: Tensor) -> Guesses:
        """Its training pass takes each further step with the text's own next token."""
        anchor, steps = features.shape[1], text.shape[1] - features.shape[1]
        outputs: list[Tensor] = []
        ids, padded = text[:, 1:], torch.nn.functional.pad(features, (0, 0, 0, steps - 1))
        with (  # it shifts the tokens of one text only, so the first hook does that for all
            self.model.embed_tokens.register_forward_pre_hook(
                lambda *_: ids.roll(-len(outputs), 1)
            ),
            self.model.lm_head.register_forward_hook(
                lambda _, __, logits: outputs.append(logits[:, anchor - 1])
            ),
        ):
            self.model(padded, ids[:1], torch.zeros_like(ids[:1]), ttt_steps=steps)
        logits = torch.stack(outputs, 1)
        scores = torch.full((*logits.shape[:-1], self._vocabulary), NEVER)
        return Guesses(scores.scatter(-1, self._ids.expand_as(logits), logits), logits)


class AssistantReference:
    """Steps as transformers' assisted generation does, after a pass of one token."""

    def __init__(self, model: Any, target: Any) -> None:
        self.model, self._target = model, target

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())

    def features(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        return hidden_states[-1]

    def guess(self, features: Tensor, text: Tensor) -> Guesses:
        anchor, window = features.shape[1], self._target.config.sliding_window
        read = self._target.model(text[:1, :anchor], use_cache=False, return_shared_kv_states=True)
        seen = {"full_attention": anchor, "sliding_attention": window}
        shared = {
            kind: [half[:, :, -seen[kind] :].expand(len(text), -1, -1, -1) for half in halves]
            for kind, halves in read.shared_kv_states.items()
        }
        state, outputs = features[:, -1:], []
        for tokens in text[:, anchor:].split(1, 1):
            result = self.model(
                inputs_embeds=torch.cat([self._target.get_input_embeddings()(tokens), state], -1),
                position_ids=torch.tensor([[anchor]]),
                shared_kv_states=shared,
            )
            state = result.last_hidden_state
            outputs.append(result.logits)
        logits = scores = torch.cat(outputs, 1)
        if self.model.config.use_ordered_embeddings:  # it gives the other tokens one low score
            scores = logits.masked_fill(logits == logits.amin(-1, keepdim=True), NEVER)
        return Guesses(scores, logits)
