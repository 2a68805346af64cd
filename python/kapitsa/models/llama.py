"""Llama 2 and 3, and the models that borrow their type, such as SmolLM2."""

from kapitsa.models.config import Config
from kapitsa.models.dense import ATTENTION, FEED_FORWARD, map_dense
from kapitsa.models.mapping import ModelMapping


def map_llama(config: Config) -> ModelMapping:
    attention = ATTENTION if config.flag("attention_bias") else ()
    feed_forward = FEED_FORWARD if config.flag("mlp_bias") else ()
    return map_dense(config, biased=attention + feed_forward)
