"""RandAugment (Cubuk et al., 2020) as timm's `rand-m9-mstd0.5-inc1` defines it, with bilinear interpolation."""

import numpy as np
from torch import Tensor

from harness.data.image_edits import GREY, Array, Op, apply_ops

LAYERS = 2
PROBABILITY = 0.5
MAGNITUDE, MAGNITUDE_STD, MAGNITUDE_MAX = 9, 0.5, 10


def randaugment(images: Tensor, rng: np.random.Generator) -> None:
    """Augment N x H x W x 3 images in place."""
    for ops, values in zip(*draw(rng, *images.shape[:3]), strict=True):
        apply_ops(images, ops, values, interpolation="bilinear", fill=GREY)


def draw(rng: np.random.Generator, count: int, height: int, width: int) -> tuple[Array, Array]:
    """Each image's operations and their values, both LAYERS x count."""
    shape = (LAYERS, count)
    ops = np.where(rng.random(shape) < PROBABILITY, rng.integers(1, len(Op), shape), Op.SKIP)
    strength = rng.normal(MAGNITUDE, MAGNITUDE_STD, shape).clip(0, MAGNITUDE_MAX) / MAGNITUDE_MAX
    signed = strength * rng.choice((-1, 1), shape)
    factor, slope = 1 + 0.9 * signed, 0.3 * signed
    values_of = {
        Op.ROTATE: 30 * signed,
        Op.SHEAR_X: slope,
        Op.SHEAR_Y: slope,
        Op.TRANSLATE_X: 0.45 * width * signed,
        Op.TRANSLATE_Y: 0.45 * height * signed,
        Op.SOLARISE: 256 - np.floor(256 * strength),
        Op.SOLARISE_ADD: np.floor(110 * strength),
        Op.POSTERISE: 4 - np.floor(4 * strength),
        Op.BRIGHTNESS: factor,
        Op.CONTRAST: factor,
        Op.COLOUR: factor,
        Op.SHARPNESS: factor,
    }
    return ops, np.select([ops == op for op in values_of], list(values_of.values()))
