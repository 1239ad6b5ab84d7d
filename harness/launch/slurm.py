"""Keeps a plan's jobs in SLURM's queue: each one once, behind its own parent, and as many as the cluster takes."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf

from harness.errors import HarnessError
from harness.launch.cluster import Cluster
from harness.launch.graph import Failures
from harness.launch.queue import Queue
from harness.launch.sbatch import TooManyJobsError, job_name, sbatch
from harness.launch.snapshot import Snapshot
from harness.launch.status import STATES, Status, status_of
from harness.plan import Job
from harness.spec.run import RunKey
from harness.store import Store
from harness.store.submissions import Batch, Ticket, add_ticket, last_ticket, submitting
from harness.units import counted

LARGEST_ARRAY = 1000
POLL_SECONDS = (1.0, 30.0)
"""At first, and at most."""
OUTAGE_SECONDS = 900.0
"""How long waiting outlasts a controller that does not answer."""


@dataclass
class Round:
    """What one look at the queue found and did."""

    submitted: int = 0
    queued: dict[RunKey, Ticket] = field(default_factory=dict)
    later: list[RunKey] = field(default_factory=list)
    """Jobs that could not be submitted yet."""
    obstacle: str = "another command is still training part of that work"
    failures: Failures = field(default_factory=Failures)
    states: dict[RunKey, Status] = field(default_factory=dict)


class Submission:
    def __init__(self, jobs: Sequence[Job], store: Store, cluster: Cluster) -> None:
        self._store, self._cluster, self._batch = store, cluster, Batch.new(store)
        snapshot = Snapshot(self._batch.code)
        self._jobs = {job.run.key: replace(job, run=snapshot.of(job.run)) for job in jobs}
        self._tried: set[RunKey] = set()
        """Seen in the queue with all the steps wanted. One that then fails is not submitted again by this command."""
        self._used = False

    def close(self) -> None:
        if not self._used:
            self._batch.discard()

    def top_up(self) -> Round:
        """Submits what is neither done nor queued."""
        with submitting(self._store):
            tickets = {key: ticket for key in self._jobs if (ticket := last_ticket(self._store.folder(key)))}
            queue, found = Queue(tickets.values()), Round()
            arrays: dict[object, list[Job]] = defaultdict(list)
            for key, job in list(self._jobs.items()):
                if self._needs_submitting(job, tickets.get(key), queue, found):
                    arrays[key.protocol, key.method, job.run.readout, self._unfinished_parent(job)].append(job)
            lanes = _Lanes(self._cluster.max_parallel, [ticket for ticket in tickets.values() if queue.holds(ticket)])
            self._submit(list(arrays.values()), lanes, found)
        return found

    def wait(self, found: Round, say: Callable[[str], None]) -> Failures:
        """Tops up until every job has ended."""
        (pause, longest), answered, said = POLL_SECONDS, time.monotonic(), ""
        while found.queued or found.later:
            time.sleep(pause)
            pause = min(longest, pause * 1.1)
            try:
                found, answered = self.top_up(), time.monotonic()
                news = _summary(found)
            except HarnessError as error:
                if not _is_outage(error) or time.monotonic() - answered > OUTAGE_SECONDS:
                    raise
                news = f"{error} Still waiting."
            if news and news != said:
                say(said := news)
        return found.failures

    def _unfinished_parent(self, job: Job) -> RunKey | None:
        return job.run.parent.key if job.run.parent and job.run.parent.key in self._jobs else None

    def _needs_submitting(self, job: Job, ticket: Ticket | None, queue: Queue, found: Round) -> bool:
        """Otherwise notes in `found` what has become of `job`."""
        key, folder = job.run.key, self._store.folder(job.run.key)
        if (record := folder.record()) is None:
            found.failures.causes[key] = "Its folder was removed from the store."
            return False
        status = found.states[key] = status_of(self._store, folder, record, ticket, queue)
        parent = self._unfinished_parent(job)
        if record.finished or len(record.steps) >= (job.steps or inf):
            del self._jobs[key], found.states[key]
        elif parent and parent in found.failures:
            found.failures.skipped.add(key)
        elif ticket and queue.holds(ticket) and (ticket.steps or inf) >= (job.steps or inf):
            if parent and parent not in found.queued and status.state == "queued":
                return True  # The job that it waits for is gone, and SLURM is about to cancel this one.
            self._tried.add(key)
            found.queued[key] = ticket
        elif status.state in ("running", "queued"):
            found.later.append(key)
        elif key in self._tried:
            found.failures.causes[key] = status.detail if status.state == "failed" else f"It was {status.state}."
        else:
            return True
        return False

    def _submit(self, arrays: list[list[Job]], lanes: "_Lanes", found: Round) -> None:
        """`arrays` has parents before children."""
        size = LARGEST_ARRAY
        for jobs in arrays:
            parent = self._unfinished_parent(jobs[0])
            while jobs and size and (parent is None or parent in found.queued):
                try:
                    self._submit_array(jobs[:size], found.queued[parent] if parent else None, lanes, found)
                    jobs = jobs[size:]
                except TooManyJobsError as error:
                    size, found.obstacle = min(size, len(jobs)) // 2, f"SLURM takes no more for now ({error})"
                except HarnessError as error:
                    kept = f" The {counted(len(found.queued), 'job')} before it stay queued." if found.queued else ""
                    raise HarnessError(f"{error}{kept}") from error
            found.later += [job.run.key for job in jobs]

    def _submit_array(self, jobs: Sequence[Job], parent: Ticket | None, lanes: "_Lanes", found: Round) -> None:
        taken, ahead = lanes.next(len(jobs))
        dependencies = [f"afterok:{parent.job}"] if parent else []
        dependencies += [f"afterany:{array}" for array in ahead]
        folders = [self._store.folder(job.run.key) for job in jobs]
        attempts = [attempt.number if (attempt := folder.attempt()) else 0 for folder in folders]
        ids = sbatch(jobs, self._batch, self._cluster, dependencies)
        self._used, name = True, job_name(jobs[0], self._batch)
        for job, folder, number, id_ in zip(jobs, folders, attempts, ids, strict=True):
            ticket = Ticket(job=id_, name=name, batch=self._batch.name, steps=job.steps, attempts=number, lanes=taken)
            add_ticket(folder, ticket)
            self._tried.add(job.run.key)
            found.queued[job.run.key], found.states[job.run.key] = ticket, Status("queued")
        lanes.fill(ticket)
        found.submitted += len(jobs)


class _Lanes:
    """SLURM can limit the jobs that run at once only within an array. So arrays line up in that many lanes."""

    def __init__(self, count: int | None, queued: Sequence[Ticket]) -> None:
        self._last = [0] * (count or 0)
        for ticket in queued:
            self.fill(ticket)

    def next(self, jobs: int) -> tuple[list[int], list[int]]:
        """The lanes for an array of that size, and the arrays that are ahead of it in them."""
        lanes = sorted(range(len(self._last)), key=self._last.__getitem__)[:jobs]
        return lanes, sorted({self._last[lane] for lane in lanes} - {0})

    def fill(self, ticket: Ticket) -> None:
        for lane in (lane for lane in ticket.lanes if lane < len(self._last)):
            self._last[lane] = max(self._last[lane], int(ticket.job.partition("_")[0]))


def _is_outage(error: HarnessError) -> bool:
    return bool(re.search(r"gave no answer|Unable to contact|Socket timed out|Zero Bytes", str(error)))


def _summary(found: Round) -> str:
    if not (found.queued or found.later):
        return ""
    states = Counter(status.state for key, status in found.states.items() if key not in found.later)
    counts = [f"{states[state]} {state}" for state in STATES if states[state]]
    counts += [f"{len(found.later)} still to submit"] if found.later else []
    reasons = sorted({status.detail for status in found.states.values() if status.state == "queued"} - {""})
    return f"Jobs left: {', '.join(counts)}" + (f" ({'; '.join(reasons)})" if reasons and not states["running"] else "")
