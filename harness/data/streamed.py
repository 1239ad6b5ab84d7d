"""Datasets too large for memory: a compact list of files, decoded and cropped when they are asked for."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from harness.data.dataset import Dataset, Indices
from harness.data.decoding import in_parallel, open_rgb
from harness.data.folders import ClassFolders, Listing, composed

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# The random resized crop of Szegedy et al. (2015), with torchvision's limits.
CROP_AREA = (0.08, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
DRAWS_PER_CROP = 2 + 2 * CROP_ATTEMPTS


@dataclass(frozen=True, eq=False)
class StreamedSplit:
    folder: Path
    names: NDArray[np.uint8]
    """The files' names relative to `folder`, end to end. Subsets share it."""
    spans: Indices
    """N x 2: where each image's name starts and ends."""
    labels: Indices
    size: int
    device: torch.device | None = None

    @property
    def streamed(self) -> bool:
        return True

    def path(self, index: int) -> str:
        start, end = self.spans[index]
        return f"{self.folder}/{os.fsdecode(self.names[start:end].tobytes())}"

    def subset(self, indices: Indices) -> Self:
        return replace(self, spans=self.spans[indices], labels=self.labels[indices])

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device)

    def load(self, indices: Indices, crop_seed: int | None = None) -> torch.Tensor:
        pixels = np.empty((len(indices), self.size, self.size, 3), np.uint8)
        # Drawn before the workers start, so that a crop depends only on the seed and its position in `indices`.
        draws = None if crop_seed is None else np.random.default_rng(crop_seed).random((len(indices), DRAWS_PER_CROP))

        def fill(position: int) -> None:
            own_draws = None if draws is None else draws[position].tolist()
            pixels[position] = decode_large(self.path(indices[position]), self.size, own_draws)

        for _ in in_parallel(fill, len(indices)):
            pass
        return torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2)


def pack(names: Iterable[str]) -> tuple[NDArray[np.uint8], Indices]:
    """`StreamedSplit.names` and `.spans`."""
    text = bytearray()

    def append(name: str) -> tuple[int, int]:
        start = len(text)
        text.extend(os.fsencode(name))
        return start, len(text)

    spans = np.fromiter(map(append, names), dtype=(np.int64, 2))
    return np.frombuffer(text, np.uint8), spans


def decode_large(path: str | Path, size: int, draws: Sequence[float] | None = None) -> NDArray[np.uint8]:
    """The random resized crop that `draws` decide, or without them the centre crop."""
    image = open_rgb(path, enough=4 * size)  # The smallest crop spans about a quarter of the short side.
    if draws is not None:
        return _resize(image.crop(random_box(image.width, image.height, draws)), size, size)
    short = round(size * 256 / 224)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return _resize(image, width, height)[top : top + size, left : left + size]


def random_box(width: int, height: int, draws: Sequence[float]) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of a crop, from `DRAWS_PER_CROP` uniform numbers in [0, 1)."""
    for area_draw, ratio_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (CROP_AREA[0] + area_draw * (CROP_AREA[1] - CROP_AREA[0]))
        ratio = CROP_RATIO[0] * (CROP_RATIO[1] / CROP_RATIO[0]) ** ratio_draw
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
            break
    else:
        across, down = min(width, round(height * CROP_RATIO[1])), min(height, round(width / CROP_RATIO[0]))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _resize(image: Image.Image, width: int, height: int) -> NDArray[np.uint8]:
    """Pillow's bicubic filter in torch's vectorised kernel, which is fastest when each pixel is padded to 4 bytes."""
    padded = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    padded = padded.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(padded, (height, width), mode="bicubic", antialias=True)
    rows = resized.permute(0, 2, 3, 1).contiguous().numpy()
    unpadded = Image.frombuffer("RGBX", (width, height), rows, "raw", "RGBX", 0, 1).tobytes("raw", "RGB")
    return np.frombuffer(unpadded, np.uint8).reshape(height, width, 3)


def stream_folders(folders: ClassFolders, size: int) -> Dataset:
    fingerprint = hashlib.sha256(f"{size}".encode())

    def stream(split: str, listing: Listing) -> StreamedSplit:
        for name, path, label in zip(listing.names, listing.paths(), listing.labels.tolist(), strict=True):
            fingerprint.update(os.fsencode(f"{split} {label} {Path(path).stat().st_size} {composed(name)}\0"))
        return StreamedSplit(listing.folder, *pack(listing.names), listing.labels, size)

    train, test = stream("train", folders.train), stream("test", folders.test)
    return Dataset(folders.classes, train, test, fingerprint.hexdigest(), size, IMAGENET_MEAN, IMAGENET_STD)
