"""How each run is doing, from the store, SLURM's queue and the job's log. Nothing here imports torch."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from harness.launch.queue import Entry, Queue
from harness.store import Attempt, Progress, Record, RunFolder, Store
from harness.store.submissions import Batch, Ticket

STATES = ("done", "running", "queued", "submitted", "failed", "interrupted", "cancelled", "stopped", "not started")

START_MARK = "=== Started "
"""Begins what each start of a job adds to its log."""

_AT_WORK = ("RUNNING", "COMPLETING", "SIGNALING", "STAGE_OUT")
_REASONS = {
    "None": "",
    "Dependency": "waits for another job",
    "PartitionConfig": "no node of the partition has what it asks for: cancel it, and lower --cpus or --gpus",
    "PartitionTimeLimit": "--time is above the partition's limit: cancel it, and lower that",
}
_ADVICE = {
    "OUT_OF_MEMORY": "The job ran out of memory. Raise --mem.",
    "TIMEOUT": "The job reached its time limit and could not requeue itself.",
    "NODE_FAIL": "The job's node failed.",
    "PREEMPTED": "The job was pre-empted, and this cluster does not requeue.",
}


@dataclass(frozen=True)
class Status:
    state: str
    """One of `STATES`. `submitted` stands for any state of a job while SLURM cannot be asked."""
    detail: str = ""
    progress: Progress | None = None
    where: str = ""


def status_of(store: Store, folder: RunFolder, record: Record, ticket: Ticket | None, queue: Queue | None) -> Status:
    """Ask for `queue` before reading `record`, or a job that finishes in between looks as if it had vanished."""
    attempt = folder.attempt()
    if record.finished:
        return Status("done")
    own = attempt if ticket and attempt and attempt.number > ticket.attempts else None
    if own and ticket and own.slurm_job != ticket.job:
        # Something else has taken the run up since it was submitted.
        if own.state == "running" or not (queue and queue.holds(ticket)):
            ticket = None
        own = None
    if ticket is None:
        return _from_store(folder, record, attempt)
    status = _from_slurm(Batch(store, ticket.batch), ticket, queue, own) or _from_store(folder, record, attempt)
    return replace(status, where=f"job {ticket.job}")


def _from_store(folder: RunFolder, record: Record, attempt: Attempt | None) -> Status:
    state = folder.state(record)
    if attempt is None or state in ("stopped", "not started"):
        return Status(state)
    where = f"{attempt.host}:{attempt.pid}" if state == "running" else ""
    return Status(state, attempt.error or "", attempt.progress, where)


def _from_slurm(batch: Batch, ticket: Ticket, queue: Queue | None, attempt: Attempt | None) -> Status | None:
    """None if the job ended as it should."""
    progress = attempt.progress if attempt else None
    entry = queue.entry(ticket) if queue else None
    if entry and queue and queue.holds(ticket):
        if entry.state in _AT_WORK:
            return Status("running", progress=progress)
        reason = entry.reason if entry.state == "PENDING" else entry.state
        return Status("queued", _REASONS.get(reason, reason), progress)
    if attempt and attempt.state == "ended":
        return None
    if ticket.cancelled:
        return Status("cancelled", progress=progress)
    if not (entry and entry.state == "CANCELLED") and (cause := batch.error(ticket.job)):
        return Status("failed", cause, progress)
    if queue is None:
        return Status("running" if attempt and attempt.state == "running" else "submitted", progress=progress)
    return replace(_ending(batch, ticket, entry), progress=progress)


def _ending(batch: Batch, ticket: Ticket, entry: Entry | None) -> Status:
    """Why a job left the queue without a word of its own. Once SLURM has forgotten it, only its log tells."""
    log = None
    with suppress(FileNotFoundError):
        log = batch.log_file(ticket.job).read_text(encoding="utf-8", errors="replace").rpartition(START_MARK)[2]
    state = entry.state if entry else _state_in_log(log)
    if state == "CANCELLED":
        return Status("cancelled", "before it started" if log is None else "")
    if state in _ADVICE:
        return Status("failed", _ADVICE[state])
    if log is None:
        return Status("failed", f"The job wrote no log. Compute nodes must be able to write to {batch.store.root}.")
    lines = [line for line in map(str.strip, log.splitlines()) if line]
    # srun adds a line of its own after any failure, which says less than the one before it.
    causes = [line for line in lines if not re.match(r"srun: .*(Exited with exit code|Terminating StepId)", line)]
    return Status("failed", (causes or lines or [state])[-1].removeprefix("Error: "))


def _state_in_log(log: str | None) -> str:
    if log is None:
        return "CANCELLED"
    if re.search(r"oom[-_]kill|Out Of Memory", log):
        return "OUT_OF_MEMORY"
    if stopped := re.findall(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT \S+ (?:DUE TO (\w+))?", log):
        return {"TIME": "TIMEOUT", "NODE": "NODE_FAIL", "PREEMPTION": "PREEMPTED"}.get(stopped[-1], "CANCELLED")
    return "FAILED"
