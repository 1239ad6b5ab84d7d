"""A method's recipe keys at each scale."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from harness.spec.protocol import Family, Protocol
from harness.spec.schedule import Schedule
from harness.spec.values import Key, Value, show

SCALES = ("smoke", "small", "paper")
"""From the lowest to the highest."""

BACKBONES = (
    "resnet18",
    "resnet18_preact",
    "resnet18_stride1",
    "resnet18_podnet",
    "resnet32",
    "resnet10_small",
    "resnet10_digits",
    "resnet10_smoke",
)

SHARED_KEYS = {
    "order": Key("published"),
    "precision": Key("auto", ("auto", "bf16", "fp16", "fp32")),
    "validate": Key(0.0, minimum=0, below=1),
}

Recipe = Mapping[str, Any]
Defaults = dict[str, Value | Key | Schedule]


@dataclass(frozen=True)
class Setting:
    """What a method's defaults may depend on."""

    family: Family
    scale: str
    base: int
    increment: int

    @classmethod
    def of(cls, protocol: Protocol, scale: str) -> "Setting":
        return cls(protocol.family, scale, protocol.base, protocol.increment)

    @property
    def imagenet(self) -> bool:
        return self.family.startswith("imagenet")

    @property
    def size(self) -> str:
        """The scale, except that the digits have one size of their own above `smoke`."""
        return "digits" if self.family == "digits" and self.scale != "smoke" else self.scale


@dataclass(frozen=True)
class _Shrink:
    backbone: str
    most_epochs: int
    batch_size: int


_SHRINKS = {
    "small": _Shrink("resnet10_small", 30, 128),
    "digits": _Shrink("resnet10_digits", 30, 64),
    "smoke": _Shrink("resnet10_smoke", 1, 128),
}


def _with_later_drops(schedule: Schedule) -> Schedule:
    """Drops that begin in the first half move, in proportion, into the last third.

    Cut to 30 epochs, such a schedule leaves too few at its full rate, and loses six to eight points on CIFAR-100.
    """
    if schedule.milestones == "none":
        return schedule
    remaining = [1 - float(share) for share in schedule.milestones.split("/")]
    if max(remaining) <= 0.5:
        return schedule
    return replace(schedule, milestones="/".join(show(round(1 - rest / max(remaining) / 3, 4)) for rest in remaining))


def recipe_keys(defaults: Defaults, scaled: Mapping[str, Value], setting: Setting) -> dict[str, Key]:
    """A method's paper-scale `defaults`, shrunk to the setting's size, with its own `scaled` values on top."""
    shrink = _SHRINKS.get(setting.size)
    keys = dict(SHARED_KEYS)
    for name, entry in defaults.items():
        if isinstance(entry, Schedule):
            # Milestones written as epoch numbers would otherwise train without a drop.
            for key_name, key in entry.keys(name).items():
                key.check(key_name, key.default)
            if shrink:
                if setting.size == "small" and entry.epochs > shrink.most_epochs:
                    entry = _with_later_drops(entry)
                entry = replace(entry, epochs=min(entry.epochs, shrink.most_epochs), batch_size=shrink.batch_size)
            keys |= entry.keys(name)
        elif isinstance(entry, Key):
            keys[name] = entry
        elif name == "backbone":
            keys[name] = Key(shrink.backbone if shrink else entry, BACKBONES)
        else:
            keys[name] = replace(keys[name], default=entry) if name in keys else Key(entry)
    return keys | {name: replace(keys[name], default=keys[name].check(name, value)) for name, value in scaled.items()}
