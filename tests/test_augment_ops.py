"""Every batched operation against Pillow."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from harness.data.image_edits import Op, apply_ops

RESAMPLING = {"bilinear": Image.Resampling.BILINEAR, "nearest": Image.Resampling.NEAREST}
FACTORS = [0.1, 0.19, 0.753, 1.0, 1.247, 1.81, 1.9]
POINT_VALUES = {
    Op.SKIP: [0],
    Op.INVERT: [0],
    Op.SOLARISE: [0, 1, 26, 113.3, 128, 255, 256],
    Op.SOLARISE_ADD: [0, 1, 99, 110, 128],
    Op.POSTERISE: [0, 1, 2, 4, 7, 8],
    Op.EQUALISE: [0],
    Op.BRIGHTNESS: FACTORS,
    Op.CONTRAST: FACTORS,
    Op.COLOUR: FACTORS,
    Op.SHARPNESS: FACTORS,
}
WARP_VALUES = {
    Op.ROTATE: [-30, -26.3, -4.1, 0, 9.7, 27.2],
    Op.SHEAR_X: [-0.3, -0.271, 0.037, 0.283],
    Op.SHEAR_Y: [-0.3, -0.271, 0.037, 0.283],
    Op.TRANSLATE_X: [-12.96, -3, -0.3, 2.7, 14.4],
    Op.TRANSLATE_Y: [-12.96, -3, -0.3, 2.7, 14.4],
}


@pytest.fixture(params=[(8, 8), (32, 32), (24, 40), (224, 224)], ids=str)
def pictures(request):
    """Noise, a tinted noisy ramp of low contrast, two-level specks, and a flat colour."""
    shape = (*request.param, 3)
    rng = np.random.default_rng(0)
    ramp = np.linspace(0, 60, shape[1])[:, None] + [20, 90, 140] + rng.integers(30, size=shape)
    specks = np.where(rng.random(shape) < 0.1, 30, 200)
    return np.stack([rng.integers(256, size=shape), ramp, specks, np.full(shape, [0, 77, 255])]).astype(np.uint8)


def with_pillow(pixels, op, value, interpolation="nearest", fill=0):
    image = Image.fromarray(pixels)
    options = {"resample": RESAMPLING[interpolation], "fillcolor": (fill,) * 3}

    def affine(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, **options)

    operations = {
        Op.SKIP: lambda: image,
        Op.ROTATE: lambda: image.rotate(value, **options),
        Op.SHEAR_X: lambda: affine(1, value, 0, 0, 1, 0),
        Op.SHEAR_Y: lambda: affine(1, 0, 0, value, 1, 0),
        Op.TRANSLATE_X: lambda: affine(1, 0, value, 0, 1, 0),
        Op.TRANSLATE_Y: lambda: affine(1, 0, 0, 0, 1, value),
        Op.INVERT: lambda: ImageOps.invert(image),
        Op.SOLARISE: lambda: ImageOps.solarize(image, value),
        Op.SOLARISE_ADD: lambda: image.point(lambda level: level + value if level < 128 else level),
        Op.POSTERISE: lambda: ImageOps.posterize(image, value) if value else Image.new("RGB", image.size),
        Op.AUTOCONTRAST: lambda: ImageOps.autocontrast(image),
        Op.EQUALISE: lambda: ImageOps.equalize(image),
        Op.BRIGHTNESS: lambda: ImageEnhance.Brightness(image).enhance(value),
        Op.CONTRAST: lambda: ImageEnhance.Contrast(image).enhance(value),
        Op.COLOUR: lambda: ImageEnhance.Color(image).enhance(value),
        Op.SHARPNESS: lambda: ImageEnhance.Sharpness(image).enhance(value),
    }
    return np.asarray(operations[op]())


def errors(pictures, settings, **options):
    """The difference from Pillow when all pictures take all (operation, value) settings in one batch."""
    cases = [(picture, op, value) for picture in pictures for op, value in settings]
    batch, ops, values = (np.array(column) for column in zip(*cases, strict=True))
    apply_ops(torch.from_numpy(batch), ops, values, **options)
    return np.abs(batch.astype(np.int16) - np.stack([with_pillow(*case, **options) for case in cases]))


@pytest.mark.parametrize("op", POINT_VALUES, ids=lambda op: op.name)
def test_colour_operations_are_exact(pictures, op):
    assert errors(pictures, [(op, value) for value in POINT_VALUES[op]]).max() == 0


def test_autocontrast_differs_only_by_pillows_rounding_error(pictures):
    error = errors(pictures, [(Op.AUTOCONTRAST, 0)])
    assert error.max() <= 1
    assert error[[0, 3]].mean() < 0.05


@pytest.mark.parametrize("op", WARP_VALUES, ids=lambda op: op.name)
def test_bilinear_warps_are_within_a_level_border_and_fill_included(pictures, op):
    error = errors(pictures, [(op, value) for value in WARP_VALUES[op]], interpolation="bilinear", fill=128)
    assert error.max() <= 1
    assert error.mean() < 0.05


@pytest.mark.parametrize("op", WARP_VALUES, ids=lambda op: op.name)
def test_nearest_warps_pick_pillows_pixels(pictures, op):
    error = errors(pictures, [(op, value) for value in WARP_VALUES[op]], interpolation="nearest", fill=0)
    # Pillow steps through the source in fixed point, so a position almost between two pixels can go either way.
    assert (error > 0).mean() < 0.002


def test_a_mixed_batch_gives_each_image_its_own_operation(pictures):
    values = POINT_VALUES | WARP_VALUES | {Op.AUTOCONTRAST: [0]}
    settings = [(op, values[op][len(values[op]) // 3]) for op in Op]
    assert errors(pictures, settings, interpolation="bilinear", fill=128).max() <= 1
