"""One phase of training, as a group of recipe keys."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from harness.spec.values import Key, show

AUGMENTATIONS = (
    "none",
    "crop_flip",
    "origin",
    "jitter",
    "cutout",
    "rotation",
    "vflip",
    "randaugment",
    "rotate10",
    "autoaugment",
    "autoaugment_imagenet",
)


def fractions(epochs: int, *milestones: int) -> str:
    """Epoch numbers as the `milestones` key holds them, so that they follow a change of `epochs`."""
    return "/".join(show(round(milestone / epochs, 4)) for milestone in milestones) or "none"


def _tidy_milestones(text: str) -> str:
    wanted = "'none', or fractions of the epochs joined by slashes, such as 0.5/0.75"
    try:
        shares = [] if text == "none" else sorted(float(part) for part in text.split("/"))
    except ValueError:
        raise ValueError(wanted) from None
    if not all(0 < share < 1 for share in shares):
        raise ValueError(wanted)
    return "/".join(map(show, shares)) or "none"


def idle_schedule_keys(recipe: Mapping[str, Any]) -> Iterator[str]:
    """The keys of each phase that its other values leave without effect."""
    for phase in (key.removesuffix(".warmup_shape") for key in recipe if key.endswith(".warmup_shape")):
        schedule = Schedule.of(recipe, phase)
        idle = {
            "warmup_shape": not schedule.warmup,
            "milestones": schedule.decay != "step",
            "gamma": schedule.decay != "step" or schedule.milestones == "none",
            "final_lr": schedule.decay != "cosine",
        }
        yield from (f"{phase}.{name}" for name, is_idle in idle.items() if is_idle)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Listed in a method's defaults as `"train": Schedule(...)`, it gives the keys `train.epochs`, `train.lr`, ..."""

    epochs: int
    batch_size: int = 128
    optimizer: str = "sgd"
    lr: float = 0.1
    weight_decay: float = 5e-4
    warmup: float = 0.0
    """The share of the epochs."""
    warmup_shape: str = "linear"
    """`linear` climbs from lr/W, as DER does. `tenth` climbs from lr/10 after one flat epoch, as MCTD does."""
    decay: str = "step"
    milestones: str = "none"
    gamma: float = 0.1
    """What `step` decay multiplies by at each milestone."""
    final_lr: float = 0.0
    """Where `cosine` decay ends."""
    augment: str = "origin"
    drop_last: bool = False

    def keys(self, phase: str) -> dict[str, Key]:
        keys = {
            "epochs": Key(self.epochs, minimum=1),
            "batch_size": Key(self.batch_size, minimum=2),
            "optimizer": Key(self.optimizer, ("sgd", "adam", "adamw")),
            "lr": Key(float(self.lr), above=0),
            "weight_decay": Key(float(self.weight_decay), minimum=0),
            "warmup": Key(round(float(self.warmup), 4), minimum=0, below=1),
            "warmup_shape": Key(self.warmup_shape, ("linear", "tenth")),
            "decay": Key(self.decay, ("step", "cosine")),
            "milestones": Key(self.milestones, tidy=_tidy_milestones),
            "gamma": Key(float(self.gamma), above=0),
            "final_lr": Key(float(self.final_lr), minimum=0),
            "augment": Key(self.augment, AUGMENTATIONS),
            "drop_last": Key(self.drop_last),
        }
        return {f"{phase}.{name}": key for name, key in keys.items()}

    @classmethod
    def of(cls, recipe: Mapping[str, Any], phase: str) -> Self:
        return cls(**{field.name: recipe[f"{phase}.{field.name}"] for field in fields(cls)})

    @property
    def warmup_epochs(self) -> int:
        return min(round(self.warmup * self.epochs), self.epochs - 1)

    def learning_rate(self, epoch: int) -> float:
        """The rate throughout `epoch`, which counts from 0."""
        warmup = self.warmup_epochs
        if self.warmup_shape == "tenth" and warmup and epoch <= warmup:
            return self.lr * (0.1 + 0.9 * max(epoch - 1, 0) / warmup)
        if epoch < warmup:
            return self.lr * (epoch + 1) / warmup
        if self.decay == "cosine":
            progress = (epoch - warmup) / (self.epochs - warmup)
            return self.final_lr + (self.lr - self.final_lr) * (1 + math.cos(math.pi * progress)) / 2
        shares = [] if self.milestones == "none" else self.milestones.split("/")
        drops = sum(epoch >= max(1, round(float(share) * self.epochs)) for share in shares)
        return self.lr * self.gamma**drops
