"""Several stores read as one, and which of their runs some settings mean."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from harness.spec.run import RunKey
from harness.spec.values import Overrides
from harness.store import Record, RunFolder, Store
from harness.store.lookup import has_settings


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
        return [run for run in self._by_method.get((protocol, method), []) if has_settings(run.record, settings)]


def split(settings: Overrides) -> str:
    """Which images a run with these settings is scored on."""
    return "validation" if settings.get("validate") else "test"
