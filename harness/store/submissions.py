"""What was handed to SLURM: a ticket for each job, beside its run, and a folder for each `harness run`."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self
from uuid import uuid4

from harness.store.attempts import Lock
from harness.store.files import write_atomically
from harness.store.folders import RunFolder, Store


@dataclass(frozen=True, kw_only=True)
class Ticket:
    job: str
    """As `squeue` names it, such as 20 or 20_1."""
    name: str
    """The job's name. Ids come round again, and other clusters have the same, so only both together identify a job."""
    batch: str
    steps: int | None
    attempts: int
    """How many attempts the run had had before."""
    lanes: list[int] = field(default_factory=list)
    """Which of the places that --max-parallel allows the job's array takes."""
    cancelled: bool = False


@dataclass(frozen=True)
class Batch:
    """The files of one command's jobs."""

    store: Store
    name: str

    @classmethod
    def new(cls, store: Store) -> Self:
        return cls(store, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}")

    @property
    def path(self) -> Path:
        return self.store.root / "slurm" / self.name

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def jobs(self) -> Path:
        """submitit's folder, with each job's script, arguments and output."""
        return self.path / "jobs"

    def log_file(self, job: str) -> Path:
        """The output of the job's script and of its first rank."""
        return self.jobs / f"{job}_0_log.out"

    def log_files(self, job: str) -> list[Path]:
        return sorted(self.jobs.glob(f"{job}_*_log.out"))

    def error(self, job: str) -> str | None:
        with suppress(FileNotFoundError):
            return self._error_file(job).read_text(encoding="utf-8") or None
        return None

    def note_error(self, job: str, cause: str) -> None:
        """Keeps only the first. Once one rank has failed, the others can only report that it is gone."""
        with suppress(OSError), self._error_file(job).open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(cause)

    def clear_error(self, job: str) -> None:
        self._error_file(job).unlink(missing_ok=True)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _error_file(self, job: str) -> Path:
        return self.jobs / f"{job}_error.txt"


def tickets(folder: RunFolder) -> list[Ticket]:
    """Oldest first. Damaged tickets count as none: at worst a job is queued again, and finds its work done."""
    try:
        return [Ticket(**fields) for fields in json.loads(_tickets_file(folder).read_bytes())]
    except (FileNotFoundError, ValueError, TypeError):
        return []


def last_ticket(folder: RunFolder) -> Ticket | None:
    return next(reversed(tickets(folder)), None)


def add_ticket(folder: RunFolder, ticket: Ticket) -> None:
    _write(folder, [*tickets(folder), ticket])


def mark_cancelled(folder: RunFolder, ticket: Ticket) -> None:
    _write(folder, [replace(other, cancelled=True) if other == ticket else other for other in tickets(folder)])


def log_files(store: Store, folder: RunFolder) -> list[Path]:
    """A run's logs from this machine and from SLURM, the one written last at the end."""
    submitted = [path for ticket in tickets(folder) for path in Batch(store, ticket.batch).log_files(ticket.job)]
    return sorted(filter(Path.exists, [folder.log_file, *submitted]), key=lambda path: path.stat().st_mtime)


@contextmanager
def submitting(store: Store) -> Iterator[None]:
    """Makes two commands take turns, so that neither submits what the other just has."""
    while (lock := Lock.take(store.root / "slurm" / "lock")) is None:
        time.sleep(0.5)
    with lock:
        yield


def _tickets_file(folder: RunFolder) -> Path:
    return folder.path / "attempts" / "slurm.json"


def _write(folder: RunFolder, entries: list[Ticket]) -> None:
    write_atomically(_tickets_file(folder), json.dumps([asdict(ticket) for ticket in entries]).encode())
