"""Turns sets of images into tensors, a large chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from harness.data.augment import augment, normalise
from harness.data.dataset import Dataset, Indices, Split
from harness.data.images import ImageSet
from harness.train.ranks import from_all_ranks, own_rank, rank_count

Function = Callable[[Tensor], Any]
"""From normalised images to a tensor with a row for each, or to a dict of such tensors."""

# In pixels. A CPU is fastest on what fits its cache, a GPU on what fills it.
_CHUNK = {"cpu": 2**22, "cuda": 2**26}
_INFERENCE_BATCH = {"cpu": 2**16, "cuda": 2**22}


class Load(NamedTuple):
    ids: Indices
    rng: np.random.Generator | None = None
    """Without one, the images come as they are tested."""
    policy: str = "none"


def each(function: Callable[[Tensor], Tensor], values: Any) -> Any:
    """`function` applied to a tensor, or to each tensor of a dict. None stays None."""
    if isinstance(values, Mapping):
        return {name: function(value) for name, value in values.items()}
    return None if values is None else function(values)


def joined(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Mapping):
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(list(parts))


@dataclass(frozen=True)
class Feed:
    """One split of a dataset, on one device."""

    dataset: Dataset
    split: Split
    device: torch.device
    digits: bool
    """Digits are too small for a shift of four pixels, and must not be mirrored."""

    @property
    def chunk_size(self) -> int:
        return max(1, _CHUNK[self.device.type] // self.dataset.image_size**2)

    @property
    def inference_batch(self) -> int:
        return max(8, _INFERENCE_BATCH[self.device.type] // self.dataset.image_size**2)

    def images(self, loads: Iterable[Load]) -> Iterator[Tensor]:
        """Each load's images, augmented and normalised."""
        padding = 0 if self.split.streamed else 1 if self.digits else 4
        for load, pixels in self._read_ahead(loads):
            if load.rng is not None:
                pixels = augment(pixels, load.policy, load.rng, padding=padding, flip=not self.digits)
            yield normalise(pixels, self.dataset.mean, self.dataset.std, torch.float32)

    def infer(self, function: Function, images: Tensor) -> Any:
        with torch.no_grad():
            return joined([function(part) for part in images.split(self.inference_batch)])

    def apply(self, function: Function, images: ImageSet) -> Any:
        """`function` of the un-augmented images. Ranks share the work, and each gets all of the result."""
        if rank_count() == 1 or len(images) < rank_count():
            return self.over(function, images.ids)
        mine = self.over(function, np.array_split(images.ids, rank_count())[own_rank()])
        return each(lambda tensor: tensor.to(self.device), joined(from_all_ranks(each(Tensor.cpu, mine))))

    def over(
        self, function: Function, ids: Indices, rng: np.random.Generator | None = None, policy: str = "none"
    ) -> Any:
        chunks = [ids[start : start + self.chunk_size] for start in range(0, len(ids), self.chunk_size)]
        loads = (Load(chunk, rng.spawn(1)[0] if rng else None, policy) for chunk in chunks)
        return joined([self.infer(function, images) for images in self.images(loads)])

    def _read(self, load: Load) -> tuple[Load, Tensor]:
        crop_seed = None if load.rng is None or load.policy == "none" else int(load.rng.integers(2**63))
        return load, self.split.load(load.ids, crop_seed)

    def _read_ahead(self, loads: Iterable[Load]) -> Iterator[tuple[Load, Tensor]]:
        if not self.split.streamed:
            yield from map(self._read, loads)
            return
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for load in loads:
                current, ahead = ahead, reader.submit(self._read, load)
                if current:
                    yield current.result()
            if ahead:
                yield ahead.result()


def on_device(array: Any, device: torch.device) -> Tensor:
    """A host array's copy, made without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
