"""Attempts to train a stage. The newest one is both the stage's lock and its state.

To take the lock, a process creates the next numbered file exclusively. That needs no `flock`, which cluster file
systems often lack or keep local to one node.
"""

import json
import multiprocessing
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import TracebackType
from typing import Literal, Self

import psutil

from harness.errors import HarnessError
from harness.store.files import write_atomically

HEARTBEAT_SECONDS = 5.0
LEASE_SECONDS = 120.0
"""How long a holder on another host may be silent. Above the minute for which NFS caches file times."""
_BIRTH_SECONDS = 5.0


@dataclass(frozen=True)
class Progress:
    step: int
    phase: str
    epoch: int
    epochs: int
    seconds_left: float | None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    state: Literal["running", "ended", "failed", "interrupted"]
    number: int = 0
    host: str = ""
    pid: int = 0
    launcher: int = 0
    """The process to stop in order to stop the command: `pid` itself, or the parent of a pool's worker."""
    process_start: float = 0.0
    slurm_job: str | None = None
    progress: Progress | None = None
    error: str | None = None


def own_slurm_job() -> str | None:
    """This process's job as `squeue` names it, such as 20 or 20_1."""
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID")


def record_failure(folder: Path, cause: str) -> None:
    """For a holder that could not record the cause itself, as when it was killed."""
    with suppress(HarnessError, OSError):
        last = latest_attempt(folder)
        if not (last and last.error == cause) and (lock := Lock.take(folder)):
            with lock:
                if last and last.progress:
                    lock.report(last.progress)
                raise HarnessError(cause)


def latest_attempt(folder: Path) -> Attempt | None:
    """The newest attempt. One whose process has vanished reads as interrupted."""
    number = _newest_number(folder)
    return _read(folder, number) if number else None


def _newest_number(folder: Path) -> int:
    return max((int(path.stem) for path in folder.glob("*.json") if path.stem.isdecimal()), default=0)


def _read(folder: Path, number: int) -> Attempt:
    path = folder / f"{number}.json"
    silence = time.time() - path.stat().st_mtime
    try:
        fields = json.loads(path.read_bytes())
        attempt = Attempt(**fields | {"progress": fields["progress"] and Progress(**fields["progress"])})
    except (ValueError, TypeError, KeyError):
        # The file is empty for an instant after its creation.
        return Attempt(state="running" if silence < _BIRTH_SECONDS else "interrupted")
    alive = _process_lives(attempt) if attempt.host == socket.gethostname() else silence < LEASE_SECONDS
    return replace(attempt, state="interrupted") if attempt.state == "running" and not alive else attempt


def _start_of(process: psutil.Process) -> float:
    # Counted from boot, so that setting the clock does not make a live holder look like another process.
    return process.create_time() - psutil.boot_time()


def _process_lives(attempt: Attempt) -> bool:
    try:
        process = psutil.Process(attempt.pid)
        return abs(_start_of(process) - attempt.process_start) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


class Lock:
    """A held lock. As a context manager it keeps a heartbeat, and records how the work ended."""

    def __init__(self, folder: Path, number: int) -> None:
        self._path = folder / f"{number}.json"
        self._successor = folder / f"{number + 1}.json"
        self._attempt = Attempt(
            state="running",
            number=number,
            host=socket.gethostname(),
            pid=os.getpid(),
            launcher=(multiprocessing.parent_process() or multiprocessing.current_process()).pid or 0,
            process_start=_start_of(psutil.Process()),
            slurm_job=own_slurm_job(),
        )
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    @classmethod
    def take(cls, folder: Path) -> Self | None:
        """The lock, or None while a live process holds it."""
        folder.mkdir(parents=True, exist_ok=True)
        number = _newest_number(folder)
        if number and _read(folder, number).state == "running":
            return None
        lock = cls(folder, number + 1)
        try:
            with lock._path.open("xb") as file:
                file.write(lock._content())
        except FileExistsError:
            return None
        return lock

    def report(self, progress: Progress) -> None:
        self._attempt = replace(self._attempt, progress=progress)

    def confirm(self) -> None:
        """Call before each write: a holder that was silent for too long may have been replaced."""
        if self._successor.exists() or not self._path.exists():
            raise HarnessError("Another process has taken over this run.")

    def __enter__(self) -> Self:
        self._heart.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._released.set()
        self._heart.join()
        if error is None:
            self._attempt = replace(self._attempt, state="ended")
        elif isinstance(error, Exception):
            message = str(error) if isinstance(error, HarnessError) else f"{type(error).__name__}: {error}"
            self._attempt = replace(self._attempt, state="failed", error=message)
        else:
            self._attempt = replace(self._attempt, state="interrupted")
        if not self._write():
            # On a full disk, rewriting in place still works, and the lock must not outlive the work.
            with suppress(OSError), self._path.open("r+b") as file:
                file.write(self._content())
                file.truncate()

    def _content(self) -> bytes:
        return json.dumps(asdict(self._attempt)).encode()

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            self._write()

    def _write(self) -> bool:
        try:
            self.confirm()
            write_atomically(self._path, self._content())
        except HarnessError:
            return False
        return True
