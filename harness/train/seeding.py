"""Every draw is decided by the run's seed and by where in the run it is made, so no random state needs storing."""

import random
from zlib import crc32

import numpy as np
import torch

Place = tuple[int | str, ...]


def generator(place: Place) -> np.random.Generator:
    # The length tells (1,) from (1, 0), which NumPy would seed alike.
    entropy = [crc32(part.encode()) if isinstance(part, str) else part for part in place]
    return np.random.default_rng([len(place), *entropy])


def seed_globals(place: Place) -> None:
    """Seeds what initialisers, dropout and a user's own code draw from."""
    seed = int(generator((*place, "globals")).integers(2**32))
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
