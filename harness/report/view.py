"""The runs behind one table or figure, at one scale, and what its reader must be told about them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.report.cells import Cell, redefined
from harness.report.results import Stored, split
from harness.report.selection import Selection, Target
from harness.report.variants import Variant
from harness.spec.digest import code_digest
from harness.spec.methods import find_method
from harness.spec.orders import class_order
from harness.spec.recipe import SCALES
from harness.spec.values import Overrides, show_overrides
from harness.store import DamagedError, Record

Want = tuple[Target, Variant]


class View:
    def __init__(self, selection: Selection, wants: Iterable[Want], *, started: bool = False) -> None:
        """Without `--scale`, takes the highest at which a wanted run has finished, or `started`."""
        self.selection = selection
        self._cells: dict[tuple[str, str, str], Cell] = {}
        self._warnings: list[str] = []
        wants = list(wants)
        runs = [run for want in wants for run in self._matching(*want)]
        protocols = {target.name for target, _ in wants}
        # Without any wanted run, the command that fills the gap should stay at the scale that the user works at.
        nearby = runs or [run for run in selection.results if run.record.protocol in protocols]
        usable = [run for run in runs if run.record.finished or (started and run.folder.epochs())]
        self._scales = {run.record.scale for run in usable}
        self.scale = selection.scale or max(
            self._scales or {run.record.scale for run in nearby}, key=SCALES.index, default="paper"
        )
        self.split = split(selection.fixed)

    @property
    def comparable(self) -> bool:
        """Whether a measured number may be held against a published one."""
        return self.scale == "paper" and self.split == "test"

    @property
    def description(self) -> str:
        parts = [f"{self.scale} scale", show_overrides(self.selection.fixed)]
        return ", ".join(filter(None, [*parts, "VALIDATION images, not the test set" * (self.split != "test")]))

    def settings(self, variant: Variant) -> Overrides:
        return {**self.selection.fixed, **variant.settings}

    def cell(self, target: Target, variant: Variant) -> Cell:
        runs = [run for run in self._matching(target, variant) if run.record.scale == self.scale]
        cell = Cell.of(target, variant, runs)
        self._cells[target.name, variant.method, show_overrides(variant.settings)] = cell
        return cell

    def holds(self, target: Target, variants: Iterable[Variant]) -> bool:
        return any(run.record.scale == self.scale for variant in variants for run in self._matching(target, variant))

    def details(self, run: Stored) -> dict[str, Any]:
        try:
            if not (details := run.folder.details()) and run.record.finished:
                self.warn(f"{run.folder.path} has no details.json. Restore it, or train that run in another store.")
            return details
        except DamagedError as error:
            self.warn(f"{error}, and is left out.")
            return {}

    def warn(self, text: str) -> None:
        self._warnings.append(text)

    def notes(self) -> list[str]:
        """What is amiss or unusual in the cells read so far."""
        cells = list(self._cells.values())
        notes = [*self.selection.warnings(), *self._warnings]
        places: dict[str, list[str]] = defaultdict(list)
        for cell in cells:
            for remark in self._remarks(cell):
                places[remark].append(cell.name)
        for cell, remark in _odd_precisions(cells):
            places[remark].append(cell.name)
        notes += [f"{_some(names)}: {remark}" for remark, names in places.items()]
        notes += [
            f"{name} stands for different data or class splits in different cells. Do not compare them."
            for name in redefined([record for cell in cells for record in cell.records])
        ]
        overruled = {key for cell in cells for key in cell.variant.settings} & self.selection.fixed.keys()
        notes += [f"--set {key} does not apply where a row sets that key itself." for key in sorted(overruled)]
        if others := sorted(self._scales - {self.scale}, key=SCALES.index):
            notes.append(f"The store also has such runs at {' and '.join(others)} scale: see --scale.")
        return list(dict.fromkeys(notes))

    def elsewhere(self) -> list[str]:
        """For an output without data: where the store's finished runs are instead."""
        places = {
            f"--protocol {record.protocol}" + "".join(f" --set {pair}" for pair in record.key.overrides.split())
            for _, record in self.selection.results
            if record.finished and any(record.method == method for _, method, _ in self._cells)
        }
        return [f"The store has other runs: {_some(sorted(places, key=lambda x: (len(x), x)))}."] if places else []

    def study_command(self, study: str, protocols: Sequence[Target]) -> list[str]:
        """The command that fills the cells read so far, if any needs it. No `protocols` means the study's own."""
        if not (missing := [cell for cell in self._cells.values() if not cell.complete]):
            return []
        words = ["--for", study, *(word for target in protocols for word in ("--protocol", target.argument))]
        return [self.selection.command(words, self.scale, self.selection.fixed, _seeds(missing))]

    def commands(self, cells: Iterable[Cell], scale: str | None = None, seeds: int | None = None) -> list[str]:
        """The commands that train exactly these cells."""
        groups: dict[tuple[str, str], list[Cell]] = defaultdict(list)
        for cell in cells:
            groups[cell.target.argument, show_overrides(cell.variant.settings)].append(cell)
        commands = []
        for (protocol, _), group in groups.items():
            methods = dict.fromkeys(cell.variant.file or cell.variant.method for cell in group)
            words = ["--protocol", protocol, *(word for method in methods for word in ("--method", method))]
            settings = self.settings(group[0].variant)
            commands.append(self.selection.command(words, scale or self.scale, settings, seeds or _seeds(group)))
        return commands

    def _matching(self, target: Target, variant: Variant) -> list[Stored]:
        return self.selection.results.matching(target.name, variant.method, self.settings(variant))

    def _remarks(self, cell: Cell) -> Iterator[str]:
        records = cell.records
        if cell.conflict:
            yield cell.conflict
        if any(run.record.steps for run in cell.unfinished):
            yield "unfinished runs have no Avg or Last, and count in no n."
        if len(digests := {digest for record in records for digest in record.digests}) > 1:
            yield f"mixes runs made by different code (digests {', '.join(sorted(digests))})."
        if len({tuple(record.class_order) for record in records}) < len(records):
            yield "runs share a class order, so the spread understates the noise between orders."
        if any(map(self._orphaned, records)):
            yield "was trained on top of another training of its parent than the stored one."
        if (protocol := cell.target.protocol) and any(
            record.protocol_fields.get(key) != getattr(protocol, key)
            for record in records
            for key in ("base", "increment", "memory", "memory_per_class")
        ):
            yield "was trained with other values than the protocol's file now has."
        yield from _changed_files(records, cell.variant.file, self.settings(cell.variant).get("order"))
        yield from dict.fromkeys(note for record in records for note in record.notes)

    def _orphaned(self, record: Record) -> bool:
        parents = self.selection.results.by_key.get(record.parent, []) if record.parent else []
        return bool(parents) and all(
            any(own.parent_outputs != base.outputs for own, base in zip(record.steps, parent.steps, strict=False))
            for _, parent in parents
        )


def _odd_precisions(cells: Sequence[Cell]) -> Iterator[tuple[Cell, str]]:
    """Unless it is set, precision follows the hardware, and no label shows it."""
    found = [
        (cell, entry.precision)
        for cell in cells
        for record in cell.records
        if "precision" not in record.overrides
        for entry in record.provenance
    ]
    for usual, _ in Counter(precision for _, precision in found).most_common(1):
        for cell, precision in found:
            if precision != usual:
                yield cell, f"has training in {precision}, where other training here was in {usual}."


def _changed_files(records: Sequence[Record], method: str | None, order: object) -> Iterator[str]:
    """Records know a user's files by name alone, so the ones at hand may be others."""
    if method and method.endswith(".py") and Path(method).expanduser().is_file():
        with suppress(SyntaxError):
            if any(code_digest(find_method(method)) not in record.digests for record in records):
                yield f"was trained by other code than {method} and this harness now are."
    if isinstance(order, str) and Path(order).expanduser().is_file():
        for record in records:
            classes = [name for _, name in sorted(zip(record.class_order, record.class_names, strict=True))]
            if list(class_order(order, "", classes, record.seed)) != record.class_order:
                yield f"was trained in another class order than {order} now has."


def _seeds(cells: Iterable[Cell]) -> int | None:
    """The `--seeds` that reaches every unfinished run, where the default does not."""
    late = (run.record.seed for cell in cells for run in cell.unfinished if run.record.seed >= cell.target.seeds)
    return max((seed + 1 for seed in late), default=None)


def _some(names: Sequence[str], most: int = 4) -> str:
    names = list(dict.fromkeys(names))
    return "; ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
