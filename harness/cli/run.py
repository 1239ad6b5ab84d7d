"""`harness run`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from harness.cli import options
from harness.cli.executors import executor_options, refuse_if_queued, say, submit, uses_slurm


@click.command()
@options.protocols_option
@options.methods_option
@click.option("--for", "studies", multiple=True, metavar="NAME", help="All that a table, figure or `verify` needs.")
@click.option("--seeds", type=click.IntRange(1, 1000), help="Run seeds 0 to N-1.  [default: 3; ImageNet: 1]")
@click.option("--seed", "chosen_seeds", type=click.IntRange(0, 999), multiple=True, help="Only this seed; repeatable.")
@click.option("--scale", type=options.SCALE, default="paper", show_default=True, help="`small` suits a CPU.")
@options.settings_option
@click.option("--validate", metavar="SHARE", help="Hold out this share of the training images, and score on them.")
@click.option("--steps", type=click.IntRange(min=1), help="Stop after this step; a later run goes on from there.")
@options.data_option
@options.results_option
@options.device_option
@click.option("--dry-run", is_flag=True, help="List the jobs and their cost, and change nothing.")
@click.option("--force", is_flag=True, help="Set aside stored work that other code or data made.")
@click.option("--reuse", is_flag=True, help="Keep stored work that other code made.")
@executor_options
def run(
    protocols: tuple[str, ...],
    methods: tuple[str, ...],
    studies: tuple[str, ...],
    seeds: int | None,
    chosen_seeds: tuple[int, ...],
    scale: str,
    settings: tuple[str, ...],
    validate: str | None,
    steps: int | None,
    data: Path | None,
    results: Path,
    device: str,
    dry_run: bool,
    force: bool,
    reuse: bool,
    executor: str | None,
    jobs: int | None,
    gpus: int | None,
    wait: bool,
    **cluster_options: Any,
) -> None:
    """Train whatever the store still lacks. Repeat a command to resume it."""
    from harness.cli.planning import Planner, describe_plan, warn_of_slow_cpu
    from harness.launch.cluster import Cluster, check_slurm
    from harness.launch.local import Layout, run_locally
    from harness.plan import Job, apply_plan, refusal
    from harness.store import Store
    from harness.sweep import requested_runs

    if seeds and chosen_seeds:
        raise click.UsageError("--seeds N runs seeds 0 to N-1, and --seed K runs seed K. Give one or the other.")
    store = Store(results)
    settings += (f"validate={validate}",) if validate else ()
    runs = requested_runs(protocols, methods, studies, settings, scale, range(seeds) if seeds else chosen_seeds)
    planner = Planner(runs, store, data, steps, reuse)
    if dry_run:
        describe_plan(planner)
        return
    if uses_slurm(executor, jobs, cluster_options):
        place: Cluster | Layout = Cluster.of(cluster_options | {"gpus": gpus}, device)
        check_slurm(results)
        advice = "Jobs that were submitted go on: see `harness status`, or stop them with `harness cancel`."
    else:
        place = Layout.of(device, jobs, gpus)
        warn_of_slow_cpu(planner, place.device)
        advice = "Repeat the command to go on from the last checkpoint."
    with _interruptible(advice):
        plan = planner.plan()
        if plan.conflicts:
            if not force:
                raise refusal(plan)
            refuse_if_queued(plan, store)
        apply_plan(plan, store, planner.record, say)
        say(f"{len(plan.todo)} to train, {len(plan.done)} already done.")
        todo = [Job(stage, results, data, device, steps, reuse) for stage in plan.todo]
        if todo and isinstance(place, Layout):
            run_locally(todo, place).check()
        elif todo and isinstance(place, Cluster):
            submit(todo, store, place, wait=wait)


@contextmanager
def _interruptible(advice: str) -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C does."""
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(f"\nInterrupted. {advice}")
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, handler)


COMMANDS: list[click.Command] = [run]
