"""Training augmentation for a whole epoch at once, on the device that holds the images.

Every draw comes from a NumPy generator on the host, so all devices see the same draws and none is waited for.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.data import image_ops
from harness.data.autoaugment import autoaugment
from harness.data.image_edits import Op, apply_ops, edit, slices, upload
from harness.data.randaugment import randaugment
from harness.errors import unknown

# Changes N x H x W x 3 images in place.
Transform = Callable[[Tensor, np.random.Generator], None]


def _brightness(images: Tensor, rng: np.random.Generator) -> None:
    edit(images, image_ops.brightness, rng.uniform(1 - 63 / 255, 1 + 63 / 255, len(images)).astype(np.float32))


def _jitter(images: Tensor, rng: np.random.Generator) -> None:
    orders = rng.permuted(np.tile([Op.BRIGHTNESS, Op.CONTRAST, Op.COLOUR], (len(images), 1)), axis=1)
    for ops in orders.T:
        apply_ops(images, ops, rng.uniform(0.6, 1.4, len(images)))


def _cutout(images: Tensor, rng: np.random.Generator) -> None:
    """A black hole of half the image's side, centred anywhere and clipped at the border (DeVries and Taylor, 2017)."""
    count, height, width, _ = images.shape
    top = rng.integers(height, size=count) - height // 4
    left = rng.integers(width, size=count) - width // 4
    edit(images, image_ops.erase, np.stack([top, top + height // 2, left, left + width // 2], axis=1))


def _quarter_turns(images: Tensor, rng: np.random.Generator) -> None:
    turns = rng.integers(4, size=len(images))
    apply_ops(images, np.where(turns > 0, Op.ROTATE, Op.SKIP), 90.0 * turns)


def _tilt(images: Tensor, rng: np.random.Generator) -> None:
    """torchvision's `RandomRotation(10)`: nearest neighbour, black corners."""
    apply_ops(images, np.full(len(images), Op.ROTATE), rng.uniform(-10, 10, len(images)))


def _on_half(operation: Callable[[Tensor], Tensor], images: Tensor, rng: np.random.Generator) -> None:
    edit(images, operation, rows=np.flatnonzero(rng.random(len(images)) < 0.5))


# What follows the crop and flip. "none" skips those too.
POLICIES: Mapping[str, Sequence[Transform]] = {
    "none": (),
    "crop_flip": (),
    "origin": (_brightness,),
    "jitter": (_jitter,),
    "cutout": (_brightness, _cutout),
    "rotation": (_brightness, _quarter_turns),
    "vflip": (_brightness, partial(_on_half, image_ops.upend)),
    "randaugment": (randaugment,),
    "rotate10": (_tilt,),
    "autoaugment": (_brightness, partial(autoaugment, learned_on="cifar10"), _cutout),
    "autoaugment_imagenet": (_brightness, partial(autoaugment, learned_on="imagenet")),
}


def augment(images: Tensor, policy: str, rng: np.random.Generator, *, padding: int, flip: bool) -> Tensor:
    """A channels-last copy of uint8 N x 3 x H x W images, each cropped, flipped and augmented by its own draws."""
    if policy not in POLICIES:
        raise unknown("augmentation", policy, POLICIES)
    result = _channels_last(images).clone(memory_format=torch.contiguous_format)
    if policy != "none":
        if padding:
            edit(result, partial(image_ops.crop, padding=padding), rng.integers(2 * padding + 1, size=(len(result), 2)))
        if flip:
            _on_half(image_ops.mirror, result, rng)
    for transform in POLICIES[policy]:
        transform(result, rng)
    return result.permute(0, 3, 1, 2)


def normalise(images: Tensor, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype) -> Tensor:
    """(images / 255 - mean) / std, computed in float32 and returned channels-last in `dtype`."""
    pixels = _channels_last(images)
    # Repeating the statistics along a row lets the CPU vectorise, which it cannot over three channels.
    row_mean, row_std = upload(np.tile(np.array([mean, std], np.float32)[:, None], (pixels.shape[2], 1)), images.device)
    result = torch.empty(pixels.shape, dtype=dtype, device=images.device)
    for part in slices(pixels, len(pixels)):
        result[part] = pixels[part].float().div_(255).sub_(row_mean).div_(row_std)
    return result.permute(0, 3, 1, 2)


def _channels_last(images: Tensor) -> Tensor:
    if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
        raise ValueError(f"Expected uint8 images of shape N x 3 x H x W, not {images.dtype} {tuple(images.shape)}.")
    return images.permute(0, 2, 3, 1)
