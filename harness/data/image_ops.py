"""Pillow's image operations on whole batches, with one setting per image.

Each takes uint8 images of shape N x H x W x 3 and a tensor with one row of settings per image, returns new images and
never waits for the device. None uses a convolution or a matrix product, so autocast and TF32 cannot change a result.
Blends are truncated, as in Pillow before 13.1 and so in the published runs, whichever Pillow is installed.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

Interpolation = Literal["bilinear", "nearest"]

# Pillow truncates what it interpolates. Without this margin, rounding error would darken flat regions by one level.
_TRUNCATION_MARGIN = 1e-3


def crop(images: Tensor, corners: Tensor, *, padding: int) -> Tensor:
    """Pad with black, then cut the original size out at each (top, left) corner."""
    count, height, width, _ = images.shape
    padded = functional.pad(images.flatten(2), (3 * padding, 3 * padding, padding, padding))
    windows = padded.unfold(1, height, 1).unfold(2, 3 * width, 3)
    return windows[torch.arange(count, device=images.device), corners[:, 0], corners[:, 1]].reshape(images.shape)


def mirror(images: Tensor) -> Tensor:
    return images.flip(2)


def upend(images: Tensor) -> Tensor:
    return images.flip(1)


def erase(images: Tensor, boxes: Tensor) -> Tensor:
    """Blacken each (top, bottom, left, right) box, which may reach past the border."""
    top, bottom, left, right = boxes[:, :, None, None].unbind(1)
    y = torch.arange(images.shape[1], device=images.device)[:, None]
    x = torch.arange(3 * images.shape[2], device=images.device) // 3
    keep = ((y < top) | (y >= bottom)).byte() | ((x < left) | (x >= right)).byte()
    return images * keep.view(images.shape)


def warp(images: Tensor, matrices: Tensor, *, interpolation: Interpolation, fill: int) -> Tensor:
    """`Image.transform(AFFINE)`: each 2 x 3 matrix maps an output position (x, y, 1), in pixels, to its source."""
    _, height, width, _ = images.shape
    x = torch.arange(0.5, width, device=images.device)
    y = torch.arange(0.5, height, device=images.device)[:, None]
    per_x, per_y, shift = matrices[..., None, None].unbind(2)
    source = per_x * x + (per_y * y + shift)
    source[:, 0].div_(width / 2)
    source[:, 1].div_(height / 2)
    grid = source.sub_(1)
    planes = functional.grid_sample(
        images.permute(0, 3, 1, 2).float(), grid.permute(0, 2, 3, 1), interpolation, "border", align_corners=False
    )
    # Pillow does not blend the fill into the edge: a pixel comes from inside the image or is all fill.
    outside = grid.abs().amax(1, keepdim=True) > 1
    return planes.add_(_TRUNCATION_MARGIN).masked_fill_(outside, fill).byte().permute(0, 2, 3, 1)


def remap(images: Tensor, settings: Tensor) -> Tensor:
    """Solarise-add, solarise and posterise in one, from (amount added below 128, threshold, bit mask)."""
    added, threshold, mask = settings[:, :, None, None, None].unbind(1)
    levels = images.short()
    # Shifting out the seven low bits gives 0 or 1, and shifting out all but the sign gives 0 or -1.
    levels = levels + added * (1 - (levels >> 7))
    inverted = (threshold - 1 - levels) >> 15
    return ((levels ^ inverted) & mask).byte()


def autocontrast(images: Tensor) -> Tensor:
    """Stretch each channel to the full range."""
    planes = _planes(images)
    low = planes.amin(2, keepdim=True)
    span = planes.amax(2, keepdim=True) - low
    levels = torch.arange(256, dtype=torch.int32, device=images.device)
    stretched = (levels - low) * 255 // span.clamp(min=1)
    return _look_up(torch.where(span > 0, stretched, levels), planes.long(), images.shape)


def equalise(images: Tensor) -> Tensor:
    """Flatten each channel's histogram."""
    planes = _planes(images).long()
    ones = torch.ones((), dtype=torch.int32, device=images.device).expand(planes.shape)
    counts = ones.new_zeros(len(images), 3, 256).scatter_add_(2, planes, ones)
    step = (planes.shape[2] - counts.gather(2, planes.amax(2, keepdim=True))) // 255
    darker = counts.cumsum(2, dtype=torch.int32) - counts
    levels = torch.arange(256, dtype=torch.int32, device=images.device)
    return _look_up(torch.where(step > 0, (darker + step // 2) // step.clamp(min=1), levels), planes, images.shape)


def brightness(images: Tensor, factors: Tensor) -> Tensor:
    return images.float().mul_(factors.view(-1, 1, 1, 1)).clamp_(0, 255).byte()


def contrast(images: Tensor, factors: Tensor) -> Tensor:
    area = images.shape[1] * images.shape[2]
    mean = (_grey(images).sum((1, 2), keepdim=True) + area // 2) // area
    return _blend(mean, images, factors)


def colour(images: Tensor, factors: Tensor) -> Tensor:
    return _blend(_grey(images), images, factors)


def sharpness(images: Tensor, factors: Tensor) -> Tensor:
    """Blend with a 3 x 3 smoothing that weighs the centre 5 and its neighbours 1, and leaves the border alone."""
    smooth = images.float()
    rows = smooth[:, :-2] + smooth[:, 1:-1] + smooth[:, 2:]
    box = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    smooth[:, 1:-1, 1:-1].mul_(4).add_(box).div_(13).round_()
    return _blend(smooth, images, factors)


def _blend(plain: Tensor, images: Tensor, factors: Tensor) -> Tensor:
    """`ImageEnhance`: factor 0 gives `plain`, 1 the image, and more an exaggeration of their difference."""
    plain = plain.float()
    return images.float().sub_(plain).mul_(factors.view(-1, 1, 1, 1)).add_(plain).clamp_(0, 255).byte()


def _grey(images: Tensor) -> Tensor:
    """ITU-R 601 luma in Pillow's fixed-point arithmetic."""
    red, green, blue = images.int().chunk(3, dim=3)
    return (red * 19595).add_(green, alpha=38470).add_(blue, alpha=7471).add_(1 << 15) >> 16


def _planes(images: Tensor) -> Tensor:
    return images.flatten(1, 2).transpose(1, 2).contiguous()


def _look_up(tables: Tensor, planes: Tensor, shape: torch.Size) -> Tensor:
    return tables.clamp_(0, 255).byte().gather(2, planes).transpose(1, 2).reshape(shape)
