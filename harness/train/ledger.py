"""A stage's place in the store while it trains. Of several ranks, only the first holds the lock and writes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from harness.errors import HarnessError, TakenError
from harness.plan import Job, conflict, has_work
from harness.store import DamagedError, Progress, Provenance, Record, RunFolder, Store
from harness.store.attempts import Lock
from harness.store.tensors import Tensors, read_tensors, write_tensors
from harness.train.checkpoint import Checkpoint
from harness.train.ranks import from_first_rank, own_rank
from harness.train.weights import record_in_weights

Say = Callable[[str], None]


class Ledger:
    record: Record

    def __init__(self, job: Job, folder: RunFolder, lock: Lock | None, say: Say) -> None:
        self.folder = folder
        self._job, self._lock, self._say = job, lock, say

    def start_from(self, wanted: Record) -> None:
        """Sets `record` to the stored work, or to `wanted` if there is none."""
        self.record = from_first_rank(
            _starting_record(self._job, self.folder, wanted, self._say) if self._lock else wanted
        )

    @property
    def writes(self) -> bool:
        """Whether this process is the writer. Raises if it was, and has lost the lock."""
        if self._lock:
            self._lock.confirm()
        return self._lock is not None

    def begin(self, provenance: Provenance) -> None:
        self.record = replace(self.record, provenance=[*self.record.provenance, provenance])
        self.commit()

    def commit(self) -> None:
        if self.writes:
            self.folder.write_record(self.record)

    def log_epoch(self, row: dict[str, Any], progress: Progress) -> None:
        if self._lock and self.writes:
            self._lock.report(progress)
            self.folder.add_epoch(row)

    def checkpoint(self, step: int) -> Checkpoint:
        """What an earlier attempt left of `step`, and the means to save more."""
        path, stamp = self.folder.checkpoint_file, [self.record.uid, step]

        def save(tensors: Tensors, note: dict[str, Any]) -> None:
            if self.writes:
                write_tensors(path, tensors, note | {"stamp": stamp})

        try:
            tensors, note = read_tensors(path) if path.exists() else ({}, {})
        except DamagedError as error:
            self._say(f"{error}; step {step} starts again")
            tensors, note = {}, {}
        return Checkpoint(save, tensors, note) if note.get("stamp") == stamp else Checkpoint(save)


@contextmanager
def open_ledger(job: Job, say: Say) -> Iterator[Ledger]:
    """Takes the lock, and holds it."""
    folder = Store(job.results).folder(job.run.key)
    lock = _take_lock(folder, job.waits, say) if own_rank() == 0 else None
    with lock or nullcontext():
        yield Ledger(job, folder, lock, say)


def _take_lock(folder: RunFolder, waits: bool, say: Say) -> Lock:
    if (lock := folder.lock()) is None and not waits:
        raise TakenError
    if lock is None and (holder := folder.attempt()):
        say(f"waiting for process {holder.pid} on {holder.host}, which is training this run")
    while lock is None:
        time.sleep(1)
        lock = folder.lock()
    return lock


def _starting_record(job: Job, folder: RunFolder, wanted: Record, say: Say) -> Record:
    try:
        stored = folder.record()
    except DamagedError:
        stored = None
    if not (stored and stored.finished) and not job.run.readout:
        # The weights decide. They are a step ahead if a kill came just after them, and behind if a file is damaged.
        intact = record_in_weights(folder) or replace(stored or wanted, steps=[])
        if stored and len(intact.steps) < len(stored.steps):
            say(f"the weights of step {len(stored.steps)} are damaged; going on from step {len(intact.steps) + 1}")
        stored = replace(intact, provenance=(stored or intact).provenance)
        for step in folder.weights_steps():
            if step > len(stored.steps):
                folder.weights_file(step).unlink()
    if stored is None or not has_work(folder, stored):
        return wanted
    parent = Store(job.results).folder(job.run.parent.key).record() if job.run.parent else None
    if reason := conflict(job.run, stored, wanted, parent, reuse=job.reuse):
        raise HarnessError(f"The stored run {reason}. Repeat `harness run` to see your choices.")
    return stored
