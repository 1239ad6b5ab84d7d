"""Datasets whose every image is decoded up front."""

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from tqdm import tqdm

from harness.data.cache import Arrays, cached
from harness.data.dataset import Dataset, Indices
from harness.data.decoding import in_parallel, open_rgb
from harness.data.folders import ClassFolders

Pixels = NDArray[np.uint8]
Channels = tuple[float, float, float]

CIFAR_MEAN = (0.5071, 0.4867, 0.4408)
CIFAR_STD = (0.2675, 0.2565, 0.2761)


@dataclass(frozen=True, eq=False)
class MemorySplit:
    pixels: torch.Tensor
    """N x size x size x 3."""
    labels: Indices

    @property
    def streamed(self) -> bool:
        return False

    def subset(self, indices: Indices) -> Self:
        return replace(self, pixels=self._select(indices), labels=self.labels[indices])

    def to(self, device: torch.device) -> Self:
        return replace(self, pixels=self.pixels.to(device))

    def load(self, indices: Indices, crop_seed: int | None = None) -> torch.Tensor:
        return self._select(indices).permute(0, 3, 1, 2)

    def _select(self, indices: Indices) -> torch.Tensor:
        rows = torch.from_numpy(np.array(indices, dtype=np.int64))
        return self.pixels.index_select(0, rows.to(self.pixels.device))


def canonical(train: tuple[Pixels, Indices], test: tuple[Pixels, Indices]) -> Arrays:
    """Both splits in an order, and with a fingerprint, that nothing but pixels and labels decides."""
    arrays: Arrays = {}
    fingerprint = hashlib.sha256()
    for split, (pixels, labels) in (("train", train), ("test", test)):
        # Sorting by the pixels themselves would put the dark images of each class first.
        digests = np.array([hashlib.sha256(image.tobytes()).digest() for image in pixels], dtype="S32")
        order = np.lexsort((digests, labels))
        arrays[f"{split}_pixels"] = np.ascontiguousarray(pixels[order])
        arrays[f"{split}_labels"] = labels[order]
        fingerprint.update(f"{split} {pixels.shape}".encode())
        fingerprint.update(labels[order].astype("<i8").tobytes() + digests[order].tobytes())
    return arrays | {"fingerprint": np.array(fingerprint.hexdigest())}


def memory_dataset(
    classes: Sequence[str], arrays: Arrays, mean: Channels = CIFAR_MEAN, std: Channels = CIFAR_STD
) -> Dataset:
    """The dataset that `canonical` made `arrays` for."""
    train, test = (
        MemorySplit(torch.from_numpy(arrays[f"{split}_pixels"]), arrays[f"{split}_labels"])
        for split in ("train", "test")
    )
    return Dataset(tuple(classes), train, test, str(arrays["fingerprint"]), train.pixels.shape[1], mean, std)


def decode_small(path: str | Path, size: int) -> Pixels:
    """The image's central square at `size`. An image of that size keeps its pixels."""
    image = open_rgb(path)
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
    return np.array(image)


def decode_folders(folders: ClassFolders, size: int) -> Dataset:
    paths = [*folders.train.paths(), *folders.test.paths()]

    def decode() -> Arrays:
        pixels = np.empty((len(paths), size, size, 3), np.uint8)

        def fill(position: int) -> None:
            pixels[position] = decode_small(paths[position], size)

        if len(paths) >= 2000:
            print(f"Decoding {len(paths):,} images in {folders.root}", file=sys.stderr)
        with tqdm(total=len(paths), unit=" images", disable=None, delay=1, leave=False) as bar:
            for done in in_parallel(fill, len(paths)):
                bar.update(done)
        train, test = np.split(pixels, [len(folders.train.labels)])
        return canonical((train, folders.train.labels), (test, folders.test.labels))

    return memory_dataset(folders.classes, cached(f"pixels {size} {folders.root}", paths, decode))
