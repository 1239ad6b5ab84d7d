"""Worker processes that train one job after another, so that start-up and compilation are paid once."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from uuid import uuid4

import torch
from tqdm import tqdm

from harness.launch import QUIET_RANKS
from harness.launch.process import explain, join_ranks, pin_code, run_logged
from harness.plan import Job
from harness.spec.methods import MethodRef

GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Briefing:
    """What all workers of a pool are told."""

    methods: frozenset[MethodRef]
    threads: int
    scratch: Path


class Team:
    """The processes that train one job at a time: one for each of `devices`. They start with the first job."""

    def __init__(self, devices: Sequence[str], briefing: Briefing) -> None:
        self._devices, self._briefing = devices, briefing
        self._workers: dict[Connection, BaseProcess] = {}
        self.job: Job | None = None
        self.awaited: list[Connection] = []
        """The workers that have not yet reported on `job`."""

    def begin(self, job: Job) -> None:
        if not self._workers or not all(worker.is_alive() for worker in self._workers.values()):
            stop([self])
            self._start()
        self.job, self.awaited = job, list(self._workers)
        for pipe, device in zip(self._workers, self._devices, strict=True):
            with suppress(OSError):  # A worker that has just died shows when its report is read.
                pipe.send(replace(job, device=device))

    def read_report(self, pipe: Connection) -> str | None:
        """The cause, if that worker has failed."""
        self.awaited.remove(pipe)
        try:
            cause: str | None = pipe.recv()
        except (EOFError, OSError):
            self._workers[pipe].join(GRACE_SECONDS)
            return _describe_death(self._workers[pipe].exitcode or 0)
        return cause

    def _start(self) -> None:
        context, meeting = multiprocessing.get_context("spawn"), self._briefing.scratch / uuid4().hex
        if len(self._devices) > 1:
            os.environ.setdefault(*QUIET_RANKS)
        # Workers inherit this. Ctrl-C reaches the whole process group, and only the parent is to act on it.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            for rank in range(len(self._devices)):
                ours, theirs = context.Pipe()
                worker = context.Process(target=_serve, args=(theirs, self._devices, rank, self._briefing, meeting))
                worker.start()
                theirs.close()
                self._workers[ours] = worker
        finally:
            signal.signal(signal.SIGINT, handler)

    def disband(self) -> list[BaseProcess]:
        """Idle workers end when their pipe closes. Busy ones are interrupted, which releases their lock."""
        for pipe in self.awaited:
            self._workers[pipe].terminate()
        workers, self._workers, self.awaited = self._workers, {}, []
        for pipe in workers:
            pipe.close()
        return list(workers.values())


def stop(teams: Sequence[Team]) -> None:
    workers = [worker for team in teams for worker in team.disband()]
    try:
        deadline = time.monotonic() + GRACE_SECONDS
        for worker in workers:
            worker.join(max(0.0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _describe_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"Its process ended with exit code {exit_code}."
    name = signal.Signals(-exit_code).name
    return f"Its process was killed by {name}." + (" If memory ran out, lower --jobs." if name == "SIGKILL" else "")


def _serve(pipe: Connection, devices: Sequence[str], rank: int, briefing: Briefing, meeting: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    torch.set_num_threads(briefing.threads)
    tqdm.set_lock(threading.RLock())  # Its own lock is a named semaphore, which a killed worker would leak.
    try:
        pin_code(briefing.methods)
        if len(devices) > 1:
            join_ranks(devices[rank], rank, len(devices), meeting)
        while True:
            pipe.send(run_logged(pipe.recv(), bar=False, first_rank=rank == 0))
    except KeyboardInterrupt:
        with suppress(OSError):
            pipe.send("Its process was stopped by SIGTERM.")
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        pipe.send(explain(error, sys.stderr))
    finally:
        # Nothing is left to save, and tearing down a process group can wait for ever on a rank that has gone.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.stdout.flush()
        os._exit(0)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
