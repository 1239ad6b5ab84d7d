"""The store as one row per run and step."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.errors import HarnessError
from harness.report.document import Row
from harness.report.metrics import forgetting
from harness.report.results import split
from harness.report.selection import Selection
from harness.report.variants import MCTD, plain
from harness.store import Record
from harness.store.lookup import agrees

if TYPE_CHECKING:
    import pandas as pd

_RUN = ("protocol", "method", "scale", "overrides", "seed")
_STEP = ("step", "classes", "top1", "top5", "params_m", "memory", "seconds")
_PROVENANCE = ("code", "hardware", "precision")
_MORE = ("split", "finished", "forgetting", "task_accuracy", *_PROVENANCE, "uid")


def load_results(*stores: str | Path, settings: Sequence[str] = ()) -> "pd.DataFrame":
    """What `harness export` prints, as a frame. `settings` are its `--set` values; the default store is ./results."""
    import pandas as pd

    paths = [Path(store).expanduser().absolute() for store in stores or ("results",)]
    if missing := [path for path in paths if not path.is_dir()]:
        raise HarnessError(f"There is no store at {missing[0]}.")
    columns, rows, notes = export(Selection(paths, settings=settings))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return pd.DataFrame(rows, columns=columns).astype({"forgetting": float, "task_accuracy": float})


def export(selection: Selection) -> tuple[list[str], list[Row], list[str]]:
    """The columns, the rows, and notes on what is left out. `--set` narrows the runs, whatever else they override."""
    results = selection.results
    selection.check_keys(selection.sweep, [MCTD, *map(plain, results.methods())])
    protocols = {target.name for target in selection.targets(())}
    chosen = [
        record
        for _, record in results
        if record.steps
        and (not protocols or record.protocol in protocols)
        and selection.scale in (None, record.scale)
        and any(agrees(record, settings) for settings in selection.sweep)
    ]
    notes = selection.warnings()
    if "validate" not in selection.sweep[0]:
        if shares := sorted({str(record.recipe["validate"]) for record in chosen if split(record.recipe) != "test"}):
            notes.append(f"Validation runs are left out. Ask for them with --set validate={','.join(shares)}.")
        chosen = [record for record in chosen if split(record.recipe) == "test"]
    notes += dict.fromkeys(
        f"The stores hold different trainings of {record.key}. The uid column tells them apart."
        for record in chosen
        if sum(bool(run.record.steps) for run in results.by_key[record.key]) > 1
    )
    tasks = max((len(record.steps) for record in chosen), default=0)
    columns = [*_RUN, *_STEP, *_MORE, *(f"task{task + 1}_top1" for task in range(tasks))]
    return columns, [row for record in chosen for row in _rows(record)], notes


def _rows(record: Record) -> Iterator[Row]:
    run: Row = {**record.key._asdict(), "split": split(record.recipe), "finished": record.finished, "uid": record.uid}
    for step, forgotten in zip(record.steps, forgetting(record), strict=True):
        starts = [entry for entry in record.provenance if entry.from_step <= step.step]
        yield {
            **run,
            **{name: getattr(step, name) for name in (*_STEP, "task_accuracy")},
            "forgetting": forgotten,
            **{name: getattr(starts[-1], name) if starts else "" for name in _PROVENANCE},
            **{f"task{task}_top1": value for task, value in enumerate(step.task_top1, 1)},
        }
