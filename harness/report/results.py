"""Several stores read as one, and which of their runs some settings mean."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.spec.protocol import LARGEST_SMALL_IMAGE
from harness.spec.run import RunKey
from harness.spec.schedule import Schedule
from harness.spec.values import Overrides, Value, recorded, show
from harness.store import Record, RunFolder, Store

_MILESTONES = Schedule(epochs=1).keys("")[".milestones"]


class Stored(NamedTuple):
    folder: RunFolder
    record: Record


class Results:
    def __init__(self, stores: Iterable[Path]) -> None:
        self.warnings: list[str] = []
        copies: dict[RunKey, dict[str, Stored]] = defaultdict(dict)
        for root in dict.fromkeys(stores):
            intact, damaged = Store(root).read()
            self.warnings += [f"{error}, and is left out." for error in damaged]
            for folder, record in intact:
                trainings = copies[record.key]
                if record.uid not in trainings or len(record.steps) > len(trainings[record.uid].record.steps):
                    trainings[record.uid] = Stored(folder, record)
        self.by_key = {key: list(trainings.values()) for key, trainings in sorted(copies.items())}
        """More than one run under a key means that the stores hold different trainings of it."""
        self._by_method: dict[tuple[str, str], list[Stored]] = defaultdict(list)
        for run in self:
            self._by_method[run.record.protocol, run.record.method].append(run)

    def __iter__(self) -> Iterator[Stored]:
        return (run for runs in self.by_key.values() for run in runs)

    def protocols(self) -> dict[str, Record]:
        """Each stored protocol's name, with one of its records."""
        return {protocol: runs[0].record for (protocol, _), runs in self._by_method.items()}

    def methods(self) -> set[str]:
        return {method for _, method in self._by_method}

    def matching(self, protocol: str, method: str, settings: Overrides) -> list[Stored]:
        """The runs, at any scale, that `harness run` would make from exactly these settings."""
        return [
            run
            for run in self._by_method.get((protocol, method), [])
            if run.record.overrides.keys() <= settings.keys() and agrees(run.record, settings)
        ]


def agrees(record: Record, settings: Overrides) -> bool:
    """Whether each of the settings that affects the run has that value in it."""
    return all(
        show(record.recipe[key]) == spelling(key, value)
        for key, value in settings.items()
        if key in record.recipe and not _idle(key, record)
    )


def _idle(key: str, record: Record) -> bool:
    """Whether the record holds the key at its default because it has no effect. Mirrors the gate's `unread`."""
    match key:
        case "gate.tau":
            return record.recipe.get("gate.adjust") is False
        case "gate.kd_temperature":
            return record.recipe.get("gate.distill") is False
        case "gate.matching":
            return record.recipe.get("gate.centroids") == "class" or (
                record.recipe.get("gate.centroids") == 1 and record.protocol_fields["increment"] > 1
            )
        case "gate.as_released":
            size = record.protocol_fields.get("image_size") or 0
            return size > LARGEST_SMALL_IMAGE
    return False


def spelling(key: str, value: Value) -> str:
    """Values are compared as text, where true is not 1."""
    return show(_MILESTONES.check(key, value) if key.endswith(".milestones") else recorded(key, value))


def split(settings: Overrides) -> str:
    """Which images a run with these settings is scored on."""
    return "validation" if settings.get("validate") else "test"
