"""Choosing exemplars."""

import numpy as np
import torch
from torch.nn.functional import normalize

from harness.data.dataset import Indices


def herd(features: torch.Tensor, count: int) -> Indices:
    """DER's herding over one class's features: `count` distinct rows, the most representative first.

    With unit rows f and their mean μ, start from w = μ; pick the unpicked row of largest w·f, then add μ - f to w.
    Only the products w·f matter, so the loop runs on the Gram matrix and its cost does not grow with the width.
    """
    unit = normalize(features.double(), dim=1)
    gram = (unit @ unit.T).cpu().numpy()
    towards_mean = gram.mean(axis=1)
    scores = towards_mean.copy()
    picks = np.empty(min(count, len(gram)), dtype=np.int64)
    for rank in range(len(picks)):
        picks[rank] = pick = scores.argmax()
        scores += towards_mean - gram[pick]
        scores[pick] = -np.inf
    return picks
