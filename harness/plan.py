"""From the runs that are wanted to a graph of jobs, less what the store already holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from uuid import uuid4

from harness.errors import HarnessError
from harness.spec.digest import code_digest
from harness.spec.run import Run, RunKey
from harness.store import DamagedError, Record, RunFolder, Store
from harness.store.lookup import with_descendants
from harness.units import counted

if TYPE_CHECKING:
    from harness.data.dataset import Dataset


@dataclass(frozen=True)
class Job:
    """One stage to train, with all that a process on another host needs. It starts after its parent's job, if any."""

    run: Run
    results: Path
    data: Path | None = None
    device: str = "auto"
    steps: int | None = None
    """Stop after this step."""
    reuse: bool = False
    """Go on from work that other code made."""
    waits: bool = True
    """If another process is training the run: wait for it, or else raise `TakenError`."""


@dataclass
class Plan:
    todo: list[Run] = field(default_factory=list)
    """Parents stand before their children."""
    done: list[Run] = field(default_factory=list)
    stored: dict[RunKey, Record] = field(default_factory=dict)
    """The records that stay."""
    conflicts: dict[RunKey, str] = field(default_factory=dict)
    """Stored work that cannot be used, and why."""
    rebuilt: list[Record] = field(default_factory=list)
    """Damaged records that their weights restore."""
    lost: list[RunKey] = field(default_factory=list)
    """Damaged records that nothing restores."""
    dependants: list[RunKey] = field(default_factory=list)
    """Other stored runs that were built on the conflicts, and would be set aside with them."""


def open_data(run: Run, data: Path | None) -> "Dataset":
    from harness.data.sources import open_dataset

    protocol = run.protocol
    return open_dataset(protocol.dataset, data, image_size=protocol.image_size, smoke=run.scale == "smoke")


def fresh_record(run: Run, dataset: "Dataset") -> Record:
    """The record of `run` before any training. Making it checks the protocol and the order against the data."""
    protocol, order = run.protocol, run.class_order(dataset.classes)
    fields = {key: value for key, value in vars(protocol).items() if key != "name" and value is not None}
    return Record(
        protocol=protocol.name,
        scale=run.scale,
        method=run.method.name,
        overrides=dict(run.overrides),
        seed=run.seed,
        recipe=dict(run.recipe),
        unread=list(run.unread),
        identity=run.identity(dataset.fingerprint, order),
        data=dataset.fingerprint,
        protocol_fields=fields | {"dataset": Path(protocol.dataset).name},
        class_names=[dataset.classes[label] for label in order],
        class_order=list(order),
        tasks=list(protocol.tasks(len(order))),
        uid=uuid4().hex,
        parent=run.parent.key if run.parent else None,
        notes=list(dataset.notes),
    )


def has_work(folder: RunFolder, record: Record) -> bool:
    return bool(record.steps) or folder.checkpoint_file.exists() or bool(folder.weights_steps())


def conflict(run: Run, stored: Record, wanted: Record | None, parent: Record | None, *, reuse: bool) -> str | None:
    """Why the work in `stored` is not the work that `run` asks for."""
    if wanted and stored.data != wanted.data:
        return "was trained on other data"
    if stored.recipe != run.recipe:
        return "was trained when its recipe had other defaults"
    if wanted and stored.identity != wanted.identity:
        return "was trained with another protocol or class order of the same name"
    if parent and any(
        own.parent_outputs != base.outputs for own, base in zip(stored.steps, parent.steps, strict=False)
    ):
        return f"was built on another training of {parent.method}"
    if not reuse and stored.digests - {code_digest(run.method)}:
        return "was trained by other code"
    return None


def make_plan(
    runs: Iterable[Run], store: Store, wanted: Callable[[Run], Record | None], *, steps: int | None, reuse: bool
) -> Plan:
    """Compares `runs` with the store, and changes nothing. `wanted` gives None where the data was not opened."""
    plan = Plan()
    runs = list(runs)
    for run in runs:
        folder, fresh = store.folder(run.key), wanted(run)
        stored = _stored_record(folder, run, plan)
        if stored and has_work(folder, stored):
            parent = plan.stored.get(run.parent.key) if run.parent else None
            if reason := conflict(run, stored, fresh, parent, reuse=reuse):
                plan.conflicts[run.key] = reason
            else:
                plan.stored[run.key] = stored
    records = [record for _, record in store.read()[0]] if plan.lost else []
    for key in {record.parent for record in records if record.steps}.intersection(plan.lost):
        assert key
        plan.conflicts[key] = "has a damaged record, and no weights to rebuild it from"
    while _find_unusable(plan, runs, store, steps):
        pass
    if plan.conflicts:
        records = [record for _, record in store.read()[0]]
        plan.dependants = sorted(with_descendants(set(plan.conflicts), records) - plan.conflicts.keys())
    for run in runs:
        (plan.todo if _steps_left(plan, run, steps) else plan.done).append(run)
    return plan


def _stored_record(folder: RunFolder, run: Run, plan: Plan) -> Record | None:
    from harness.train.weights import record_in_weights

    try:
        record, damaged = folder.record(), False
    except DamagedError:
        record, damaged = None, True
    if record is None and (record := record_in_weights(folder)):
        plan.rebuilt.append(record)
    elif damaged:
        plan.lost.append(run.key)
    return record


def _steps_left(plan: Plan, run: Run, limit: int | None) -> bool:
    record = plan.stored.get(run.key)
    return not record or not (record.finished or len(record.steps) >= (limit or len(record.tasks)))


def _find_unusable(plan: Plan, runs: Sequence[Run], store: Store, steps: int | None) -> bool:
    """Moves to the conflicts what stands on a conflict, or lacks the tensors that a job needs. True if it found any."""
    found: dict[RunKey, str] = {}
    for run in runs:
        if run.parent and run.parent.key in plan.conflicts and run.key in plan.stored:
            found[run.key] = f"was built on that {run.parent.method.name}"
        if not _steps_left(plan, run, steps):
            continue
        for stage in run.lineage():
            record, folder = plan.stored.get(stage.key), store.folder(stage.key)
            if not record or not record.steps or stage.readout:
                continue
            if stage is run:
                intact = bool(folder.weights_steps())
            else:
                files = [folder.outputs_file] if run.readout else [folder.outputs_file, folder.weights_file]
                intact = all(file(result.step).exists() for result in record.steps for file in files)
            if not intact:
                found[stage.key] = f"no longer has the weights that are needed to train {run.key}"
    for key, reason in found.items():
        plan.conflicts[key] = reason
        del plan.stored[key]
    return bool(found)


def refusal(plan: Plan) -> HarnessError:
    lines = [f"  {key}: {reason}" for key, reason in plan.conflicts.items()]
    lines[8:] = [f"  and {len(lines) - 8} more"] if len(lines) > 8 else []
    advice = "Use another --results, or add --force to set that work aside (nothing is deleted) and train afresh"
    if any("other code" in reason for reason in plan.conflicts.values()):
        advice += ", or --reuse to keep what other code trained"
    return HarnessError(
        "\n".join(["The store holds work that this command cannot use:", *lines, f"{advice}.", *collateral(plan)])
    )


def collateral(plan: Plan) -> list[str]:
    more = counted(len(plan.dependants), "other run")
    return [f"--force also sets aside {more} built on that work, and does not retrain them."] * bool(plan.dependants)


def apply_plan(plan: Plan, store: Store, wanted: Callable[[Run], Record], say: Callable[[str], None]) -> None:
    """Repairs records, sets conflicts aside with all that was built on them, and lists the new runs in the store."""
    for record in plan.rebuilt:
        store.folder(record.key).write_record(record)
        say(f"Rebuilt the damaged record of {record.key} from its weights.")
    aside = sorted({*plan.conflicts, *plan.dependants, *plan.lost})
    for key in aside:
        if attempt := store.folder(key).running_attempt():
            raise HarnessError(f"{key} is being trained by process {attempt.pid} on {attempt.host}. Stop that first.")
    for key in aside:
        damage = ", whose record is damaged," if key in plan.lost else ""
        say(f"Set {key}{damage} aside in {store.set_aside(store.folder(key))}")
    for run in plan.todo:
        folder = store.folder(run.key)
        if not folder.record_file.exists():
            folder.write_record(wanted(run))
