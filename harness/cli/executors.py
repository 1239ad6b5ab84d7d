"""Where `harness run` trains: its options, and what it says on the way."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from harness.errors import HarnessError
from harness.units import counted, duration

if TYPE_CHECKING:
    from harness.launch.cluster import Cluster
    from harness.plan import Job, Plan
    from harness.store import Store

_OPTIONS = (
    click.option(
        "--executor",
        type=click.Choice(["local", "slurm"]),
        envvar="HARNESS_EXECUTOR",
        help="[default: slurm where sbatch exists and this is not inside a job]",
    ),
    click.option("--jobs", type=click.IntRange(1, 256), help="Local: jobs at a time.  [default: one per GPU, or 1]"),
    click.option("--gpus", type=click.IntRange(0, 64), help="GPUs for each job; with --device cpu, processes."),
    click.option("--partition", help="SLURM: the partition."),
    click.option("--account", help="SLURM: the account."),
    click.option("--qos", help="SLURM: the quality of service."),
    click.option("--constraint", help="SLURM: the features that a node must have."),
    click.option("--cpus", type=click.IntRange(min=1), help="SLURM: CPUs for each GPU.  [default: by dataset]"),
    click.option("--mem", help="SLURM: memory for each job, such as 16G.  [default: by dataset]"),
    click.option("--time", help="SLURM: the time limit, after which a job requeues itself.  [default: 4h]"),
    click.option("--max-parallel", type=click.IntRange(min=1), help="SLURM: the most jobs that run at once."),
    click.option("--setup", multiple=True, metavar="COMMAND", help="SLURM: run this before training; repeatable."),
    click.option("--sbatch", multiple=True, metavar="KEY=VALUE", help="SLURM: any other sbatch option; repeatable."),
    click.option("--wait", is_flag=True, help="SLURM: return when all jobs have ended, and fail if any did."),
)


def executor_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def say(text: str) -> None:
    click.echo(text, err=True)


def uses_slurm(executor: str | None, jobs: int | None, cluster_options: dict[str, Any]) -> bool:
    if executor == "slurm" or (executor is None and shutil.which("sbatch") and "SLURM_JOB_ID" not in os.environ):
        if jobs:
            raise HarnessError("--jobs is for --executor local. On SLURM, use --max-parallel.")
        return True
    given = ", ".join(f"--{name.replace('_', '-')}" for name, value in cluster_options.items() if value)
    if given and executor is None:
        why = "this is inside a SLURM job" if shutil.which("sbatch") else "this machine has no sbatch"
        raise HarnessError(f"Only SLURM takes {given}, and {why}. Choose with --executor local or --executor slurm.")
    if given:
        say(f"Note: the local executor ignores {given}.")
    return False


def refuse_if_queued(plan: "Plan", store: "Store") -> None:
    """A queued job would fill the place of work that is set aside, with the code that it was submitted with."""
    from harness.launch.queue import Queue
    from harness.store.submissions import last_ticket

    records = [record for _, record in store.read()[0]]
    keys = {*plan.conflicts, *plan.dependants}
    unfinished = [record.key for record in records if record.key in keys and not record.finished]
    tickets = {key: ticket for key in unfinished if (ticket := last_ticket(store.folder(key)))}
    queue = Queue(tickets.values())
    for key, ticket in tickets.items():
        if queue.holds(ticket):
            raise HarnessError(f"{key} is still with SLURM as job {ticket.job}. Use `harness cancel` first.")


def submit(jobs: Sequence["Job"], store: "Store", cluster: "Cluster", *, wait: bool) -> None:
    from harness.launch.slurm import Submission

    with closing(Submission(jobs, store, cluster)) as submission:
        found = submission.top_up()
        limit = f", each with a time limit of {duration(60 * cluster.time)}" if found.submitted else ""
        earlier = len(found.queued) - found.submitted
        say(f"Submitted {counted(found.submitted, 'job')}{limit}{f'; {earlier} already queued' if earlier else ''}.")
        if found.later:
            remedy = "They follow as soon as they can" if wait else "Repeat the command later, or add --wait"
            say(f"{counted(len(found.later), 'job')} left for later, as {found.obstacle}. {remedy}.")
        if wait:
            submission.wait(found, say).check()
            say("All jobs are done.")
        else:
            say("Follow them with `harness status` and `harness logs`.")
