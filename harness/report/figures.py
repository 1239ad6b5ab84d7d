"""Which runs and protocols each figure shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.errors import HarnessError
from harness.report.cells import Cell, common_seeds
from harness.report.entries import parse_entries, refuse_mixed_splits, swept
from harness.report.points import POINTS, Point
from harness.report.selection import Selection, Target
from harness.report.studies import TAKE_ANY_METHOD, FigureStudy, figures
from harness.report.variants import Variant
from harness.report.view import View
from harness.spec.values import show_overrides

_ONE_RUN = ("confusion", "tsne", "training")


@dataclass(frozen=True)
class Plot:
    name: str
    kind: str
    view: View
    panels: dict[str, list[Point]]
    """By protocol. Only those with data."""
    advice: list[str]


def gather(name: str, selection: Selection, entries: Sequence[str], seed: int | None) -> tuple[list[Plot], list[str]]:
    """The figures of that name that have data, and what to do about the others."""
    studies = figures(name)
    kinds = {study.kind for study in studies.values()}
    if entries and not kinds <= set(TAKE_ANY_METHOD):
        raise HarnessError(f"Only steps and training take methods, and a command takes one figure; got {entries[0]!r}.")
    if seed is not None and not kinds & set(_ONE_RUN):
        raise HarnessError(f"--seed is for {', '.join(_ONE_RUN)}. The other figures show every seed.")
    if kinds != {"steps"}:
        selection.refuse_sweep()
    chosen = parse_entries(entries, selection)
    asked = [variant for study in studies.values() for variant in study.variants(1)]
    selection.check_keys(
        selection.sweep, chosen if entries else [*asked, *chosen] if kinds & {*TAKE_ANY_METHOD} else asked
    )
    refuse_mixed_splits(chosen, selection)
    plots = [_plot(one, study, selection, chosen, bool(entries), seed) for one, study in studies.items()]
    missing = [line for plot in plots if not plot.panels for line in plot.advice]
    if not any(plot.panels for plot in plots):
        raise HarnessError("\n".join(dict.fromkeys(missing)))
    return [plot for plot in plots if plot.panels], missing


def _plot(
    name: str, study: FigureStudy, selection: Selection, chosen: Sequence[Variant], named: bool, seed: int | None
) -> Plot:
    """On the paper's protocols if the store has any of them, and else on those that it does have."""
    plot = _on(name, study, selection, selection.targets(study.protocols), chosen, named, seed)
    if plot.panels or selection.protocols:
        return plot
    stored = selection.targets(selection.stored_protocols())
    found = _on(name, study, selection, stored, chosen, named, seed).panels
    others = [target for target in stored if target.name in found]
    return _on(name, study, selection, others, chosen, named, seed) if others else plot


def _on(
    name: str,
    study: FigureStudy,
    selection: Selection,
    targets: Sequence[Target],
    chosen: Sequence[Variant],
    named: bool,
    seed: int | None,
) -> Plot:
    def variants(target: Target) -> Sequence[Variant]:
        if study.kind in TAKE_ANY_METHOD and chosen:
            return _across_sweep(chosen, selection)
        return study.variants(target.increment)

    wants = [(target, variant) for target in targets for variant in variants(target)]
    view = View(selection, wants, started=study.kind == "training")
    cells = {target.name: [view.cell(target, variant) for variant in variants(target)] for target in targets}
    one_seed = seed if study.kind in _ONE_RUN else None
    if study.kind in _ONE_RUN:
        shown = {key: [cell if seed is None else cell.only({seed}) for cell in row] for key, row in cells.items()}
    else:
        shown = {key: _comparable(view, f"{name} on {key}", row) for key, row in cells.items()}
    drawn = {key: list(POINTS[study.kind](view, row)) for key, row in shown.items()}
    panels = {protocol: points for protocol, points in drawn.items() if any(point.n for point in points)}
    if named:
        commands = view.commands(cell for row in cells.values() for cell in row if not cell.complete)
    else:
        own = [target.name for target in targets] == list(study.protocols)
        commands = view.study_command(name, [] if own else targets)
    advice = view.notes()
    if not panels:
        which = "" if one_seed is None else f", seed {one_seed}"
        advice += [*view.elsewhere(), f"No data for {name} on {', '.join(cells)} ({view.description}{which})."]
        advice[-1] += f" Run: {' && '.join(commands)}" if commands else ""
    elif commands and study.kind != "training" and any(not cell.runs for row in cells.values() for cell in row):
        advice.append(f"{name} has gaps. To fill them: {' && '.join(commands)}")
    return Plot(name, study.kind, view, panels, advice)


def _across_sweep(variants: Sequence[Variant], selection: Selection) -> list[Variant]:
    sweep = [swept(settings, selection.sweep) for settings in selection.sweep]
    extras = [
        (variant, {key: value for key, value in settings.items() if key not in variant.settings})
        for variant in variants
        for settings in sweep
    ]
    labelled = {f"{variant.label} {show_overrides(extra)}".strip(): (variant, extra) for variant, extra in extras}
    return [replace(one, label=label, settings={**extra, **one.settings}) for label, (one, extra) in labelled.items()]


def _comparable(view: View, panel: str, cells: Sequence[Cell]) -> list[Cell]:
    """A reader compares the series of a panel by eye, so all show the same seeds."""
    seeds = common_seeds(cells)
    if any(cell.seeds > seeds for cell in cells):
        listed = ", ".join(map(str, sorted(seeds)))
        view.warn(
            f"{panel} shows only the seeds that all its series have: {listed}."
            if seeds
            else f"{panel} has no seed that all its series share, so they cannot be compared."
        )
    cut = [cell.only(seeds) for cell in cells]
    return [own if own.runs or own.gap == "unfinished" else cell for own, cell in zip(cut, cells, strict=True)]
