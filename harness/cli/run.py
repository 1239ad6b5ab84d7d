"""`harness run`."""

import signal
import sys
from pathlib import Path

import click

from harness.cli import options


@click.command()
@options.protocols_option
@options.methods_option
@click.option("--for", "studies", multiple=True, metavar="NAME", help="All that a table, figure or `verify` needs.")
@click.option("--seeds", type=click.IntRange(1, 1000), help="Run seeds 0 to N-1.  [default: 3; ImageNet: 1]")
@click.option("--scale", type=options.SCALE, default="paper", show_default=True, help="`small` suits a CPU.")
@options.settings_option
@click.option("--validate", metavar="SHARE", help="Hold out this share of the training images, and score on them.")
@click.option("--steps", type=click.IntRange(min=1), help="Stop after this step; a later run goes on from there.")
@options.data_option
@options.results_option
@options.device_option
@click.option("--executor", type=click.Choice(["local", "slurm"]), envvar="HARNESS_EXECUTOR")
@click.option("--jobs", type=click.IntRange(1, 256), help="Local jobs at a time.  [default: one per GPU, or 1]")
@click.option("--gpus", type=click.IntRange(0, 64), help="GPUs for each job; with --device cpu, processes.")
@click.option("--dry-run", is_flag=True, help="List the jobs and their cost, and change nothing.")
@click.option("--force", is_flag=True, help="Set aside stored work that other code or data made.")
@click.option("--reuse", is_flag=True, help="Keep stored work that other code made.")
def run(
    protocols: tuple[str, ...],
    methods: tuple[str, ...],
    studies: tuple[str, ...],
    seeds: int | None,
    scale: str,
    settings: tuple[str, ...],
    validate: str | None,
    steps: int | None,
    data: Path | None,
    results: Path,
    device: str,
    executor: str | None,
    jobs: int | None,
    gpus: int | None,
    dry_run: bool,
    force: bool,
    reuse: bool,
) -> None:
    """Train whatever the store still lacks. Repeat a command to resume it."""
    from harness.cli.planning import Order, describe_plan, requested_runs, warn_of_slow_cpu
    from harness.launch.local import Layout, run_locally
    from harness.plan import Job, apply_plan, refusal
    from harness.store import Store

    store = Store(results)
    settings += (f"validate={validate}",) if validate else ()
    runs = requested_runs(protocols, methods, studies, settings, scale, seeds)
    order = Order(runs, store, data, steps, reuse)
    if dry_run:
        describe_plan(order)
        return
    layout = Layout.of(device, jobs, gpus)
    warn_of_slow_cpu(order, layout.device)
    plan = order.plan()
    if plan.conflicts and not force:
        raise refusal(plan)
    apply_plan(plan, store, order.record, lambda text: click.echo(text, err=True))
    click.echo(f"{len(plan.todo)} to train, {len(plan.done)} already done.", err=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        run_locally([Job(stage, results, data, device, steps, reuse) for stage in plan.todo], layout).check()
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Repeat the command to go on from the last checkpoint.", err=True)
        sys.exit(130)


COMMANDS: list[click.Command] = [run]
