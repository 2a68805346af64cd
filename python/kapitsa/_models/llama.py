"""Llama 2 and 3, and the models that borrow their type, such as SmolLM2."""

from dataclasses import replace

from kapitsa._models.config import Config
from kapitsa._models.layout import ATTENTION, FEED_FORWARD, Layout, basic_layout


def map_llama(config: Config) -> Layout:
    attention = ATTENTION if config.flag("attention_bias") else ()
    feed_forward = FEED_FORWARD if config.flag("mlp_bias") else ()
    layout = basic_layout(config, feed_forward=config.size("intermediate_size"))
    return replace(layout, biased=attention + feed_forward)
