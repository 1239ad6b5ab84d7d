"""`harness status`, `harness logs` and `harness cancel`."""

import socket
from collections import Counter
from contextlib import suppress

import click
import psutil

from harness.cli.selecting import StoredRuns, selecting
from harness.errors import HarnessError
from harness.launch.queue import Queue, cancel_jobs
from harness.launch.status import STATES, Status, status_of
from harness.store import Record, RunFolder
from harness.store.lookup import with_descendants
from harness.store.submissions import Ticket, last_ticket, log_files, mark_cancelled
from harness.units import counted, duration


def _open_tickets(selection: StoredRuns) -> dict[RunFolder, Ticket]:
    found = {folder: last_ticket(folder) for folder, record in selection.runs if not record.finished}
    return {folder: ticket for folder, ticket in found.items() if ticket}


@click.command()
@selecting
def status(selection: StoredRuns) -> None:
    """Show how each run is doing."""
    from tabulate import tabulate

    tickets, queue = _open_tickets(selection), None
    try:
        queue = Queue(tickets.values())
    except HarnessError as error:
        click.echo(f"{error}\nWhat follows is from the store alone.", err=True)
    rows, states = [], Counter[str]()
    for folder, record in selection.runs:
        record = record if record.finished else folder.record() or record
        found = status_of(selection.store, folder, record, tickets.get(folder), queue)
        states[found.state] += 1
        steps = f"{len(record.steps)}/{len(record.tasks)}"
        rows.append([*record.key, found.state, steps, found.where, _describe(found, record)])
    headers = ["protocol", "scale", "method", "overrides", "seed", "state", "steps", "where", "detail"]
    click.echo(tabulate(rows, headers, disable_numparse=True))
    click.echo("\n" + ", ".join(f"{states[state]} {state}" for state in STATES if states[state]))


def _describe(found: Status, record: Record) -> str:
    parts = []
    if (progress := found.progress) and progress.step > len(record.steps):
        parts.append(f"step {progress.step}, {progress.phase} epoch {progress.epoch}/{progress.epochs}")
    if progress and progress.seconds_left is not None and found.state == "running":
        parts.append(f"{duration(progress.seconds_left)} left")
    return ": ".join(filter(None, (", ".join(parts), " ".join(found.detail.split()))))


@click.command()
@selecting
@click.option("--lines", "-n", type=click.IntRange(min=0), help="Of each log; 0 for all.  [default: 10; one run: all]")
def logs(selection: StoredRuns, lines: int | None) -> None:
    """Print what the runs' jobs wrote."""
    found = [(record, path) for folder, record in selection.runs for path in log_files(selection.store, folder)]
    lines = lines if lines is not None else 0 if len(selection.runs) == 1 else 10
    for record, path in found:
        click.echo(f"==> {record.key} ({path})")
        click.echo("\n".join(path.read_text(encoding="utf-8", errors="replace").splitlines()[-lines:]) + "\n")
    if not found:
        click.echo("No job has written a log yet.")


@click.command()
@selecting
def cancel(selection: StoredRuns) -> None:
    """Stop queued and running jobs, and those that wait for them. Checkpoints stay."""
    stored = selection.store.read()[0]
    unfinished = {record.key for _, record in selection.runs if not record.finished}
    keys = with_descendants(unfinished, [record for _, record in stored])
    chosen = StoredRuns(selection.store, [(folder, record) for folder, record in stored if record.key in keys])
    tickets = _open_tickets(chosen)
    stopped = _stop_processes(chosen, tickets)
    queue = Queue(tickets.values())
    held = {folder: ticket for folder, ticket in tickets.items() if queue.holds(ticket)}
    cancel_jobs(list(held.values()))
    for folder, ticket in held.items():
        mark_cancelled(folder, ticket)
    done = [counted(len(held), "SLURM job")] * bool(held) + [counted(stopped, "local command")] * bool(stopped)
    click.echo(f"Cancelled {' and '.join(done)}. Repeat `harness run` to go on." if done else "Nothing to cancel here.")


def _stop_processes(selection: StoredRuns, tickets: dict[RunFolder, Ticket]) -> int:
    """Interrupts each `harness run` that trains one of the runs on this machine, as Ctrl-C would."""
    launchers = set()
    for folder, record in selection.runs:
        attempt, ticket = folder.running_attempt(), tickets.get(folder)
        if not attempt or not attempt.launcher:
            continue
        if ticket and attempt.slurm_job == ticket.job:
            continue
        if attempt.host == socket.gethostname():
            launchers.add(attempt.launcher)
        else:
            click.echo(f"{record.key} is running on {attempt.host}. Cancel it there.", err=True)
    for pid in launchers:
        try:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).terminate()
        except psutil.AccessDenied as error:
            raise HarnessError(f"Process {pid} belongs to another user, who has to cancel it.") from error
    return len(launchers)


COMMANDS: list[click.Command] = [status, logs, cancel]
