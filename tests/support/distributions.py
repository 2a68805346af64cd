"""The distribution that sampling should have, and whether tokens were drawn from it."""

import numpy as np
import scipy.stats
import torch
import transformers

# For a log softmax in f32, and so for a probability too. Two roundings of values below 16 give
# 2 * 2**-21, and the sum of 320 exponentials in 16 lanes about 30 * 2**-24: together under 3e-6.
SOFTMAX_ROUNDING = 1e-5

_WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


def distribution(logits, options):
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for name, warper in _WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    return scores.softmax(-1)[0].numpy()


def assert_drawn_from(tokens, probabilities):
    counts = np.bincount(tokens, minlength=len(probabilities))
    expected = probabilities * len(tokens)
    assert not counts[expected == 0].any()
    assert counts[expected > 12].all()
    common, rare = expected >= 5, (expected > 0) & (expected < 5)
    observed, wanted = list(counts[common]), list(expected[common])
    if rare.any():
        observed.append(counts[rare].sum())
        wanted.append(expected[rare].sum())
    assert len(observed) > 2
    assert scipy.stats.chisquare(observed, wanted).pvalue > 0.001
