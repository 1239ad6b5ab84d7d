"""What each table and figure needs. Planning and drawing both read this one declaration."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from harness.errors import unknown
from harness.report.claims import ABLATIONS, B0, B50, CLAIMS, CURVES, IMAGENET, LONGEST, TEN_STEPS
from harness.report.metrics import AVG, AVG5, LAST, LAST5, PARAMS, Metric
from harness.report.variants import (
    AUGMENTED,
    CCGN,
    MCTD,
    SUPERNET,
    Variant,
    centroid_grid,
    centroids,
    plain,
    strategies,
)
from harness.spec.protocol import Protocol, load_protocol
from harness.spec.run import Request
from harness.spec.values import show_overrides


@dataclass(frozen=True)
class Block:
    protocols: Sequence[str]
    rows: Sequence[Variant]


@dataclass(frozen=True)
class TableStudy:
    summary: str
    metrics: Sequence[Metric]
    blocks: Sequence[Block]
    rows_elsewhere: Sequence[Variant] = ()
    """The rows on protocols of the user's choice, where they are not the first block's."""

    def blocks_on(self, protocols: Sequence[str]) -> Sequence[Block]:
        """No `protocols` means the paper's."""
        if not protocols:
            return self.blocks
        own = (block.rows for block in self.blocks if set(protocols) <= set(block.protocols))
        return [Block(protocols, next(own, self.rows_elsewhere or self.blocks[0].rows))]


@dataclass(frozen=True)
class FigureStudy:
    kind: str
    summary: str
    protocols: Sequence[str]
    variants: Callable[[int], Sequence[Variant]]
    """Given the protocol's increment."""


def _methods(names: str) -> list[Variant]:
    return [plain(name) for name in names.split()]


_COMPETITORS = _methods("bound icarl ucir bic wa podnet rpsnet dytox foster der mctd")
# The paper's rows, and then the two combinations that it leaves out.
_STRATEGIES = [strategies(*(name in row for name in "DKL")) for row in ("", "L", "D", "DL", "DK", "DKL", "K", "KL")]

TABLES = {
    "table1": TableStudy("methods on CIFAR100-B0", (PARAMS, AVG), [Block(B0, _COMPETITORS)]),
    "table2": TableStudy(
        "methods on CIFAR100-B50",
        (PARAMS, AVG),
        [Block(B50, _methods("bound icarl ucir bic wa podnet foster der mctd"))],
    ),
    "table3": TableStudy(
        "methods on ImageNet",
        (PARAMS, AVG, LAST, AVG5, LAST5),
        [
            Block(IMAGENET[:2], _methods("bound icarl bic wa rpsnet dytox foster der mctd")),
            Block(IMAGENET[2:], _methods("bound ucir podnet tpcil foster der mctd")),
        ],
        _COMPETITORS,
    ),
    "table4": TableStudy("MCTD against CCGN's task predictor", (AVG, LAST), [Block(TEN_STEPS, (CCGN, MCTD))]),
    "table5": TableStudy(
        "the gate's data augmentation (DA), distillation (KD) and logit adjustment (LA)",
        (AVG, LAST),
        [Block(ABLATIONS, [replace(SUPERNET, label="No gate"), *_STRATEGIES])],
    ),
}

FIGURES = {
    study.kind: study
    for study in (
        FigureStudy(
            "task-id", "true task id, all branches, a random branch and the gate", ABLATIONS, lambda _: (SUPERNET, MCTD)
        ),
        FigureStudy("steps", "accuracy per step for every method", CURVES, lambda _: _COMPETITORS),
        FigureStudy("centroids", "Avg by centroid count, and class prototypes", TEN_STEPS, centroid_grid),
        FigureStudy("augmentation", "Last by the gate's augmentation", ABLATIONS, lambda _: [*AUGMENTED.values()]),
        FigureStudy("temperature", "Last by ζ, and the ungated supernet", ABLATIONS, lambda _: (MCTD,)),
        FigureStudy("branches", "Last and inference time with the top N branches", LONGEST, lambda _: (MCTD,)),
        FigureStudy("confusion", "classes against their nearest centroids", ABLATIONS, lambda _: (MCTD,)),
        FigureStudy(
            "tsne",
            "gate features of the first two tasks",
            ("cifar100_b0s20",),
            lambda increment: (centroids(1), centroids(increment), centroids("class")),
        ),
        FigureStudy("training", "one run's loss terms and learning rate by epoch", ABLATIONS, lambda _: (MCTD,)),
    )
}

TAKE_ANY_METHOD = ("steps", "fig4", "training")

_PANELS = {
    name: replace(FIGURES["centroids"], protocols=(protocol,))
    for name, protocol in zip(("fig5a", "fig5b"), TEN_STEPS, strict=True)
}
_ALIASES = {
    **dict.fromkeys(("fig1", "fig1b", "fig3", "fig3a"), ("task-id",)),
    "fig4": ("steps",),
    "fig5": ("centroids", "augmentation", "temperature"),
    "fig5c": ("augmentation",),
    "fig5d": ("temperature",),
    "fig6": ("branches", "confusion"),
    "fig6a": ("branches",),
    "fig6b": ("confusion",),
    "fig7": ("tsne",),
    "all": tuple(FIGURES),
}


def figures(name: str) -> dict[str, FigureStudy]:
    """The figures that a name or one of the paper's numbers stands for."""
    studies = FIGURES | _PANELS
    if name not in studies and name not in _ALIASES:
        raise unknown("figure", name, [*studies, *_ALIASES])
    return {one: studies[one] for one in _ALIASES.get(name, (name,))}


def catalogue() -> dict[str, str]:
    """Each name that `harness run --for` takes, with one line about it."""
    lines = {name: study.summary for name, study in TABLES.items()}
    for name, study in FIGURES.items():
        numbers = [alias for alias, names in _ALIASES.items() if name in names and alias != "all"]
        numbers += [alias for alias, panel in _PANELS.items() if panel.kind == name]
        lines[name] = study.summary + (f" ({', '.join(numbers)})" if numbers else "")
    return lines | {"verify": "the paper's claims, and the controls", "all": "every table, figure and claim"}


def requests(name: str, protocols: Sequence[Protocol]) -> list[Request]:
    """The runs that `name` needs, on `protocols` or else on the paper's."""
    found = {
        (protocol, variant.method, show_overrides(variant.settings)): Request(
            protocol, variant.method, variant.settings
        )
        for protocol, variant in _needs(name, protocols)
        if variant.runnable
    }
    return list(found.values())


def _needs(name: str, protocols: Sequence[Protocol]) -> Iterator[tuple[str, Variant]]:
    chosen = [protocol.name for protocol in protocols]
    if name == "all":
        for part in (*TABLES, *FIGURES, "verify"):
            yield from _needs(part, protocols)
    elif name == "verify":
        for claim in CLAIMS:
            yield from ((protocol, variant) for protocol in chosen or claim.protocols for variant in claim.variants)
    elif name in TABLES:
        for block in TABLES[name].blocks_on(chosen):
            yield from ((protocol, variant) for protocol in block.protocols for variant in block.rows)
    elif name in FIGURES | _PANELS or name in _ALIASES:
        for study in figures(name).values():
            for protocol in protocols or map(load_protocol, study.protocols):
                yield from ((protocol.name, variant) for variant in study.variants(protocol.increment))
    else:
        raise unknown("table or figure", name, [*catalogue(), *_PANELS, *_ALIASES])
