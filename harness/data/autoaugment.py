"""AutoAugment (Cubuk et al., 2019): torchvision's policies and magnitudes, with the original's grey fill."""

from functools import cache
from typing import Literal

import numpy as np
from torch import Tensor

from harness.data.image_edits import GREY, Array, Op, apply_ops

LearnedOn = Literal["cifar10", "imagenet"]


def autoaugment(images: Tensor, rng: np.random.Generator, *, learned_on: LearnedOn) -> None:
    """Augment N x H x W x 3 images in place."""
    for ops, values in zip(*draw(rng, learned_on, *images.shape[:3]), strict=True):
        apply_ops(images, ops, values, interpolation="nearest", fill=GREY)


def draw(rng: np.random.Generator, learned_on: LearnedOn, count: int, height: int, width: int) -> tuple[Array, Array]:
    """Each image's operations and their values, both 2 x count."""
    table = _table(learned_on, height, width)
    ops, probability, positive, negative = table[rng.integers(len(table), size=count)].T
    applied = rng.random(ops.shape) < probability
    return np.where(applied, ops, Op.SKIP).astype(np.int64), np.where(rng.random(ops.shape) < 0.5, positive, negative)


@cache
def _table(learned_on: LearnedOn, height: int, width: int) -> Array:
    """Per sub-policy and stage: the operation, its probability and its value for either sign."""
    # Importing torchvision takes seconds, and only these policies need it.
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    def row(name: str, probability: float, level: int | None) -> tuple[float, ...]:
        strength = (level or 0) / 9
        op, positive = _meaning(name, strength, strength, height, width)
        _, negative = _meaning(name, strength, -strength, height, width)
        return op, probability, positive, negative

    return np.array([[row(*stage) for stage in pair] for pair in AutoAugment(AutoAugmentPolicy(learned_on)).policies])


def _meaning(name: str, strength: float, signed: float, height: int, width: int) -> tuple[Op, float]:
    factor, shift = 1 + 0.9 * signed, 150 / 331 * signed
    return {
        "Rotate": (Op.ROTATE, 30 * signed),
        "ShearX": (Op.SHEAR_X, 0.3 * signed),
        "ShearY": (Op.SHEAR_Y, 0.3 * signed),
        "TranslateX": (Op.TRANSLATE_X, int(shift * width)),
        "TranslateY": (Op.TRANSLATE_Y, int(shift * height)),
        "Invert": (Op.INVERT, 0),
        "Solarize": (Op.SOLARISE, round(255 * (1 - strength), 6)),
        "Posterize": (Op.POSTERISE, 8 - round(4 * strength)),
        "AutoContrast": (Op.AUTOCONTRAST, 0),
        "Equalize": (Op.EQUALISE, 0),
        "Brightness": (Op.BRIGHTNESS, factor),
        "Contrast": (Op.CONTRAST, factor),
        "Color": (Op.COLOUR, factor),
        "Sharpness": (Op.SHARPNESS, factor),
    }[name]
