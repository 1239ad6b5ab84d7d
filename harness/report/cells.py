"""One variant's runs on one protocol, and which runs of several may be held against each other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from harness.report.metrics import Metric
from harness.report.results import Stored
from harness.report.selection import Target
from harness.report.stats import Summary, summarise
from harness.report.variants import Variant, tuned
from harness.store import Record


@dataclass(frozen=True)
class Cell:
    """One variant on one protocol: a run per seed."""

    target: Target
    variant: Variant
    runs: Sequence[Stored] = ()
    """The finished ones."""
    unfinished: Sequence[Stored] = ()
    conflict: str = ""
    """Why the stored runs cannot be taken together. The cell then has none."""

    @classmethod
    def of(cls, target: Target, variant: Variant, runs: Sequence[Stored]) -> "Cell":
        done = [run for run in runs if run.record.finished]
        seeds = {run.record.seed for run in done}
        pending = [run for run in runs if run.record.seed not in seeds]
        if conflict := _conflict(done or [run for run in pending if run.record.steps]):
            return cls(target, variant, conflict=conflict)
        return cls(target, variant, _by_seed(done), _by_seed(pending))

    @property
    def name(self) -> str:
        """By what was run. A label such as "20" means nothing outside its figure, and one run can have several."""
        settings = self.all_runs[0].record.overrides if self.all_runs else self.variant.settings
        return f"{tuned(self.variant.method, settings).label} on {self.target.name}"

    @property
    def all_runs(self) -> list[Stored]:
        return [*self.runs, *self.unfinished]

    @property
    def seeds(self) -> frozenset[int]:
        return frozenset(record.seed for record in self.records)

    @property
    def records(self) -> list[Record]:
        return [run.record for run in self.runs]

    @property
    def gap(self) -> str:
        if self.conflict:
            return "conflict"
        if self.runs:
            return "n/a"
        return "unfinished" if any(run.record.steps for run in self.unfinished) else "not run"

    @property
    def complete(self) -> bool:
        return bool(self.conflict) or (len(self.runs) >= self.target.seeds and not self.unfinished)

    def summary(self, metric: Metric) -> Summary | None:
        return summarise(map(metric.of, self.records))

    def only(self, seeds: Collection[int]) -> "Cell":
        return replace(
            self,
            runs=[run for run in self.runs if run.record.seed in seeds],
            unfinished=[run for run in self.unfinished if run.record.seed in seeds],
        )


def common_seeds(cells: Iterable[Cell]) -> frozenset[int]:
    """The seeds of every cell that has any. Class orders differ by more than most methods do, so only these compare."""
    first, *rest = [cell.seeds for cell in cells if cell.runs] or [frozenset()]
    return first.intersection(*rest)


def paired(cells: Sequence[Cell]) -> list[tuple[Stored, ...]]:
    """For each seed that all cells have finished on the same images in the same class order, their runs."""
    by_seed = [{run.record.seed: run for run in cell.runs} for cell in cells]
    groups = [tuple(runs[seed] for runs in by_seed) for seed in by_seed[0] if all(seed in runs for runs in by_seed)]
    return [
        group
        for group in groups
        if _all_equal((record.data, record.class_order) for _, record in group)
        and not redefined([record for _, record in group])
    ]


def _conflict(runs: Sequence[Stored]) -> str:
    for (folder, record), (other_folder, other) in pairwise(_by_seed(runs)):
        faults = {
            "were trained on different data": record.data != other.data,
            "have different protocols of one name": record.protocol_fields != other.protocol_fields,
            "have different recipes": record.recipe != other.recipe,
            "are two trainings of one seed": record.seed == other.seed,
        }
        if fault := next((fault for fault, found in faults.items() if found), None):
            return f"{folder.path} and {other_folder.path} {fault}. Read their stores apart, or move one away."
    return ""


def redefined(records: Iterable[Record]) -> list[str]:
    """The protocol names that mean more than one thing among these records."""
    meanings = defaultdict(list)
    for record in records:
        meanings[record.protocol].append((record.data, record.protocol_fields))
    return [name for name, found in meanings.items() if not _all_equal(found)]


def _all_equal(values: Iterable[object]) -> bool:
    first, *rest = values
    return all(value == first for value in rest)


def _by_seed(runs: Iterable[Stored]) -> list[Stored]:
    return sorted(runs, key=lambda run: run.record.seed)
