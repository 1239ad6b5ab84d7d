"""The things that reports set side by side: a method with some settings, under a label."""

from dataclasses import dataclass, field

from harness.spec.methods import METHODS
from harness.spec.values import Overrides, show_overrides

PUBLISHED_ONLY = {"tpcil": "TPCIL"}


@dataclass(frozen=True)
class Variant:
    label: str
    method: str
    """As records name it."""
    settings: Overrides = field(default_factory=dict)
    """What the label promises. They win over `--set`, so an ablation also names the default that it tests."""
    published: str | None = None
    """Its row in the published numbers."""
    file: str | None = None
    """A user's method file, as typed."""

    @property
    def runnable(self) -> bool:
        return self.method not in PUBLISHED_ONLY


def plain(method: str) -> Variant:
    label = METHODS[method].label if method in METHODS else PUBLISHED_ONLY.get(method, method)
    return Variant(label, method, published=method)


def tuned(method: str, settings: Overrides, label: str | None = None) -> Variant:
    return Variant(label or f"{plain(method).label} {show_overrides(settings)}".strip(), method, settings)


MCTD, SUPERNET, DER, CCGN = map(plain, ("mctd", "supernet", "der", "ccgn"))


def strategies(da: bool, kd: bool, la: bool) -> Variant:
    """A gate with or without data augmentation, distillation and logit adjustment."""
    parts = ["Gate", *(name for name, used in (("DA", da), ("KD", kd), ("LA", la)) if used)]
    settings: Overrides = {"gate.augment": "randaugment" if da else "origin", "gate.distill": kd, "gate.adjust": la}
    return Variant(" + ".join(parts), "mctd", settings, "mctd" if da and kd and la else "_".join(parts).lower())


def centroids(count: int | str) -> Variant:
    return tuned("mctd", {"gate.centroids": count}, str(count))


def centroid_grid(increment: int) -> list[Variant]:
    counts = sorted({1, increment // 2, increment, 2 * increment} - {0})
    return [*map(centroids, counts), centroids("class")]


AUGMENTED = {
    name: tuned("mctd", {"gate.augment": name}, label)
    for name, label in {
        "origin": "Origin",
        "cutout": "Cutout",
        "rotation": "Rotation",
        "vflip": "Vertical flip",
        "randaugment": "RandAugment",
    }.items()
}
