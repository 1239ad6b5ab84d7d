"""What every source of images gives the trainer."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]


class Split(Protocol):
    """The training or the test images of a dataset, in an order that does not depend on the host."""

    @property
    def labels(self) -> Indices:
        """Each image's index into `Dataset.classes`."""

    @property
    def streamed(self) -> bool:
        """Whether `load` decodes files, rather than indexing pixels held in memory."""

    def subset(self, indices: Indices) -> Self: ...

    def to(self, device: torch.device) -> Self:
        """The same images, delivered on `device`."""

    def load(self, indices: Indices, crop_seed: int | None = None) -> torch.Tensor:
        """uint8 images, N x 3 x size x size, channels-last.

        A streamed split gives random resized crops decided by `crop_seed`, or centre crops without one. Images held in
        memory come as they are. It may be called from a background thread.
        """


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    train: Split
    test: Split
    fingerprint: str
    image_size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    notes: tuple[str, ...] = ()
    """What a reader of the results must know, such as an image count that is not the official one."""
