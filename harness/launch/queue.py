"""Asks SLURM's controller about jobs, and cancels them. Accounting is never used, so it need not be there."""

import os
import subprocess
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness.errors import HarnessError
from harness.store.submissions import Ticket

ANSWER_SECONDS = 20.0
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class Entry(NamedTuple):
    state: str
    reason: str


class Queue:
    """What SLURM said of `tickets` at one moment. It forgets a job some minutes after its end."""

    def __init__(self, tickets: Iterable[Ticket]) -> None:
        self._entries: dict[tuple[str, str], Entry] = {}
        if names := sorted({ticket.name for ticket in tickets if not ticket.cancelled}):
            options = ["--noheader", "--all", "--array", "--states=all", "--format=%i|%j|%T|%r"]
            for line in _call("squeue", *options, f"--name={','.join(names)}").splitlines():
                if line.count("|") >= 3:
                    job, name, state, reason = line.strip().split("|", 3)
                    self._entries[job, name] = Entry(state, reason)

    def entry(self, ticket: Ticket) -> Entry | None:
        return self._entries.get((ticket.job, ticket.name))

    def holds(self, ticket: Ticket) -> bool:
        """Whether the job is waiting or running."""
        entry = self.entry(ticket)
        return entry is not None and entry.state not in _ENDED and not ticket.cancelled


def cancel_jobs(tickets: Sequence[Ticket]) -> None:
    # The newest first, so that none starts in the place of one that was just cancelled.
    jobs = sorted((ticket.job for ticket in tickets), key=lambda job: [-int(part) for part in job.split("_")])
    for start in range(0, len(jobs), 100):
        _call("scancel", "--quiet", *jobs[start : start + 100])


def _call(*command: str) -> str:
    # These variables are users' own filters and formats, and would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=ANSWER_SECONDS, check=False)
    except FileNotFoundError as error:
        raise HarnessError(f"{command[0]} is not on this machine's PATH. Use the cluster's login node.") from error
    except subprocess.TimeoutExpired as error:
        raise HarnessError(f"SLURM's {command[0]} gave no answer in {ANSWER_SECONDS:.0f} s. Try again.") from error
    if done.returncode:
        raise HarnessError(f"SLURM's {command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout
