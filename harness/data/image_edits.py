"""Runs image operations in place on the images that drew them. All choosing is done on the host."""

from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data import image_ops

Array = NDArray[Any]

GREY = 128

# Pixels handled at once: what fits a CPU's cache, and what keeps a GPU's scratch memory under 1 GB.
CPU_SLICE_PIXELS = 1 << 16
GPU_SLICE_PIXELS = 1 << 24


class Op(IntEnum):
    """An operation that takes at most one value per image."""

    SKIP = 0
    ROTATE = auto()  # degrees, anticlockwise about the centre
    SHEAR_X = auto()  # slope, anchored at the top-left corner
    SHEAR_Y = auto()
    TRANSLATE_X = auto()  # pixels
    TRANSLATE_Y = auto()
    INVERT = auto()
    SOLARISE = auto()  # the lowest level that is inverted
    SOLARISE_ADD = auto()  # levels added below 128, at most 128
    POSTERISE = auto()  # bits kept
    AUTOCONTRAST = auto()
    EQUALISE = auto()
    BRIGHTNESS = auto()  # factor
    CONTRAST = auto()
    COLOUR = auto()
    SHARPNESS = auto()


_WARPS = (Op.ROTATE, Op.SHEAR_X, Op.SHEAR_Y, Op.TRANSLATE_X, Op.TRANSLATE_Y)
_REMAPS = (Op.INVERT, Op.SOLARISE, Op.SOLARISE_ADD, Op.POSTERISE)
_STRETCHES = {Op.AUTOCONTRAST: image_ops.autocontrast, Op.EQUALISE: image_ops.equalise}
_BLENDS = {
    Op.BRIGHTNESS: image_ops.brightness,
    Op.CONTRAST: image_ops.contrast,
    Op.COLOUR: image_ops.colour,
    Op.SHARPNESS: image_ops.sharpness,
}


def apply_ops(
    images: Tensor, ops: Array, values: Array, *, interpolation: image_ops.Interpolation = "nearest", fill: int = 0
) -> None:
    """Give image i (N x H x W x 3) the operation `ops[i]` at `values[i]`, in one call per family of operations."""
    if (rows := np.flatnonzero(np.isin(ops, _WARPS, kind="sort"))).size:
        warp = partial(image_ops.warp, interpolation=interpolation, fill=fill)
        edit(images, warp, _matrices(ops[rows], values[rows], *images.shape[1:3]), rows=rows)
    if (rows := np.flatnonzero(np.isin(ops, _REMAPS, kind="sort"))).size:
        edit(images, image_ops.remap, _remap_settings(ops[rows], values[rows]), rows=rows)
    for op, stretch in _STRETCHES.items():
        edit(images, stretch, rows=np.flatnonzero(ops == op))
    for op, blend in _BLENDS.items():
        rows = np.flatnonzero(ops == op)
        edit(images, blend, values[rows].astype(np.float32), rows=rows)


def edit(images: Tensor, operation: Callable[..., Tensor], *settings: Array, rows: Array | None = None) -> None:
    """Replace the images at the ascending `rows` (default: all) by `operation(those images, *settings)`."""
    count = len(images) if rows is None else len(rows)
    if count == 0:
        return
    tensors = [upload(setting, images.device) for setting in settings]
    index = None if rows is None or count == len(images) else upload(rows, images.device)
    for part in slices(images, count):
        arguments = [tensor[part] for tensor in tensors]
        if index is None:
            images[part] = operation(images[part], *arguments)
        else:
            images.index_copy_(0, index[part], operation(images.index_select(0, index[part]), *arguments))


def slices(images: Tensor, count: int) -> Iterator[slice]:
    """Split `count` images of this size (N x H x W x 3) into parts that suit their device."""
    pixels = CPU_SLICE_PIXELS if images.is_cpu else GPU_SLICE_PIXELS
    size = max(1, pixels // (images.shape[1] * images.shape[2]))
    return (slice(start, start + size) for start in range(0, count, size))


def upload(array: Array, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queue, which takes pinned memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _matrices(ops: Array, values: Array, height: int, width: int) -> Array:
    def value_of(op: Op) -> Array:
        return np.where(ops == op, values, 0)

    angle = np.radians(value_of(Op.ROTATE))
    cos, sin = np.cos(angle), np.sin(angle)
    shift_x = ((1 - cos) * width + sin * height) / 2 + value_of(Op.TRANSLATE_X)
    shift_y = ((1 - cos) * height - sin * width) / 2 + value_of(Op.TRANSLATE_Y)
    entries = [cos, value_of(Op.SHEAR_X) - sin, shift_x, value_of(Op.SHEAR_Y) + sin, cos, shift_y]
    return np.stack(entries, axis=1).astype(np.float32).reshape(-1, 2, 3)


def _remap_settings(ops: Array, values: Array) -> Array:
    added = np.where(ops == Op.SOLARISE_ADD, values, 0)
    threshold = np.where(ops == Op.SOLARISE, np.ceil(values), np.where(ops == Op.INVERT, 0, 256))
    bits = np.where(ops == Op.POSTERISE, values, 8)
    return np.stack([added, threshold, 256 - 2.0 ** (8 - bits)], axis=1).astype(np.int16)
