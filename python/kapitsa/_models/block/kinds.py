"""Tells the kinds of trained drafter apart, by their configs."""

from typing import Any

from kapitsa._formats.weights import Weights
from kapitsa._models.block.assistant import assistant_spec, is_assistant, place_assistant
from kapitsa._models.block.backbone import block_spec, place_block_drafter
from kapitsa._models.block.config import is_block_drafter, read_config
from kapitsa._models.block.eagle import eagle_spec, is_eagle3, place_eagle
from kapitsa._models.block.parts import Parts


def is_trained_drafter(config: dict[str, Any]) -> bool:
    return is_assistant(config) or is_eagle3(config) or is_block_drafter(config)


def drafter_precision(config: dict[str, Any]) -> str:
    """An assistant is narrow, and at 4 bits so small a model is far from itself."""
    return "q6" if is_assistant(config) else "q4"


def check_drafter(config: dict[str, Any]) -> None:
    if is_assistant(config):
        assistant_spec(config)
    elif is_eagle3(config):
        eagle_spec(config)
    else:
        block_spec(read_config(config))


def place_drafter(config: dict[str, Any], weights: Weights) -> Parts:
    if is_assistant(config):
        parts = place_assistant(config, weights)
    elif is_eagle3(config):
        parts = place_eagle(config, weights)
    else:
        parts = place_block_drafter(read_config(config), weights)
    weights.check_none_left()
    return parts
