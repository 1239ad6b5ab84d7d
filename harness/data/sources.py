"""The way in to every source of images."""

from dataclasses import replace
from pathlib import Path

import torch

from harness.data.cache import cache_folder
from harness.data.cifar import open_cifar100
from harness.data.dataset import Dataset
from harness.data.digits import open_digits
from harness.data.folders import scan
from harness.data.imagenet import open_imagenet
from harness.data.in_memory import decode_folders, decode_small
from harness.data.streamed import decode_large, stream_folders
from harness.errors import HarnessError, unknown
from harness.spec.protocol import DATASETS, LARGEST_SMALL_IMAGE


def open_dataset(dataset: str | Path, data_root: Path | None, *, image_size: int, smoke: bool) -> Dataset:
    """All images of a built-in dataset, by name, or of a folder with train/ and test/ class folders.

    The first call downloads, checks and caches; later ones are quick and need no network. `data_root` holds the
    built-in datasets, by default in the user's cache folder. `smoke` accepts a CIFAR-100 that is incomplete.
    """
    try:
        if isinstance(dataset, Path):
            folders = scan(dataset.absolute())
            read = decode_folders if image_size <= LARGEST_SMALL_IMAGE else stream_folders
            return replace(read(folders, image_size), notes=folders.notes)
        if dataset not in DATASETS:
            raise unknown("dataset", dataset, DATASETS)
        if dataset == "digits":
            return open_digits()
        root = (data_root or cache_folder()).expanduser().absolute()
        if dataset == "cifar100":
            return open_cifar100(root, smoke=smoke)
        return open_imagenet(root, int(dataset.removeprefix("imagenet")), image_size)
    except OSError as error:
        raise HarnessError(
            f"Cannot read {error.filename or dataset}: {error.strerror}. Restore it or your access to it."
        ) from error


def read_image(path: Path, image_size: int) -> torch.Tensor:
    """One file as uint8, 3 x size x size, prepared as the test images of a dataset of that size are."""
    decode = decode_small if image_size <= LARGEST_SMALL_IMAGE else decode_large
    return torch.from_numpy(decode(path, image_size).copy()).permute(2, 0, 1)
