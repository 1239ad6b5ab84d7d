"""`harness status`, `harness logs` and `harness cancel`."""

import socket
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import wraps
from pathlib import Path
from typing import Any

import click
import psutil

from harness.cli import options
from harness.errors import HarnessError
from harness.launch.queue import Queue, cancel_jobs
from harness.launch.status import STATES, Status, status_of
from harness.spec.values import parse_settings
from harness.store import Record, RunFolder, Store
from harness.store.lookup import has_settings, with_descendants
from harness.store.submissions import Ticket, last_ticket, log_files, mark_cancelled
from harness.units import counted, duration


@dataclass(frozen=True)
class Selection:
    store: Store
    runs: list[tuple[RunFolder, Record]]


def _selecting(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` the stored runs that the options select: by default, all."""

    @options.protocols_option
    @options.methods_option
    @click.option("--scale", type=options.SCALE)
    @click.option("--seed", "seeds", type=click.IntRange(min=0), multiple=True, help="Repeatable.")
    @options.settings_option
    @options.results_option
    @wraps(command)
    def select(
        protocols: Sequence[str],
        methods: Sequence[str],
        scale: str | None,
        seeds: Sequence[int],
        settings: Sequence[str],
        results: Path,
        **others: Any,
    ) -> None:
        store, sweep = Store(results), parse_settings(settings)
        stored, damaged = store.read()
        for error in damaged:
            click.echo(f"{error}. Repeat its `harness run` to repair it.", err=True)
        names = {Path(method).name for method in methods}
        runs = [
            (folder, record)
            for folder, record in stored
            if (not protocols or any(_has_protocol(record, text) for text in protocols))
            and (not methods or record.method in names)
            and scale in (None, record.scale)
            and (not seeds or record.seed in seeds)
            and (not settings or any(has_settings(record, one) and one.keys() <= record.recipe.keys() for one in sweep))
        ]
        if stored and not runs:
            raise HarnessError(f"No run in {results} matches. `harness status` lists them all.")
        if runs:
            command(Selection(store, sorted(runs, key=lambda run: run[1].key)), **others)
        elif not damaged:
            click.echo(f"{results} holds no runs. Start one with `harness run`.")

    return select


def _has_protocol(record: Record, text: str) -> bool:
    return record.protocol in (text, Path(text).stem) or fnmatchcase(record.protocol, text)


def _open_tickets(selection: Selection) -> dict[RunFolder, Ticket]:
    found = {folder: last_ticket(folder) for folder, record in selection.runs if not record.finished}
    return {folder: ticket for folder, ticket in found.items() if ticket}


@click.command()
@_selecting
def status(selection: Selection) -> None:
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
    headers = ["protocol", "scale", "method", "overrides", "seed", "state", "steps", "where", ""]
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
@_selecting
@click.option("--lines", "-n", type=click.IntRange(min=0), help="Of each log; 0 for all.  [default: 10; one run: all]")
def logs(selection: Selection, lines: int | None) -> None:
    """Print what the runs' jobs wrote."""
    found = [(record, path) for folder, record in selection.runs for path in log_files(selection.store, folder)]
    lines = lines if lines is not None else 0 if len(selection.runs) == 1 else 10
    for record, path in found:
        click.echo(f"==> {record.key} ({path})")
        click.echo("\n".join(path.read_text(encoding="utf-8", errors="replace").splitlines()[-lines:]) + "\n")
    if not found:
        click.echo("No job has written a log yet.")


@click.command()
@_selecting
def cancel(selection: Selection) -> None:
    """Stop queued and running jobs, and those that wait for them. Checkpoints stay."""
    stored = selection.store.read()[0]
    unfinished = {record.key for _, record in selection.runs if not record.finished}
    keys = with_descendants(unfinished, [record for _, record in stored])
    chosen = Selection(selection.store, [(folder, record) for folder, record in stored if record.key in keys])
    tickets = _open_tickets(chosen)
    stopped = _stop_processes(chosen, tickets)
    queue = Queue(tickets.values())
    held = {folder: ticket for folder, ticket in tickets.items() if queue.holds(ticket)}
    cancel_jobs(list(held.values()))
    for folder, ticket in held.items():
        mark_cancelled(folder, ticket)
    done = [counted(len(held), "SLURM job")] * bool(held) + [counted(stopped, "local command")] * bool(stopped)
    click.echo(f"Cancelled {' and '.join(done)}. Repeat `harness run` to go on." if done else "Nothing to cancel here.")


def _stop_processes(selection: Selection, tickets: dict[RunFolder, Ticket]) -> int:
    """Interrupts each `harness run` that trains one of the runs on this machine, as Ctrl-C would."""
    launchers = set()
    for folder, record in selection.runs:
        attempt, ticket = folder.attempt(), tickets.get(folder)
        if not attempt or attempt.state != "running" or not attempt.launcher:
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
