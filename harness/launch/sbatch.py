"""Hands one job or one array to sbatch, through submitit."""

import io
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import submitit
from submitit.core.utils import FailedJobError

from harness.errors import HarnessError
from harness.launch.cluster import Cluster
from harness.launch.status import START_MARK
from harness.launch.task import Task, warning_seconds
from harness.plan import Job
from harness.store.submissions import Batch

_TOO_MANY = re.compile(r"(Max|Grp)Submit|Invalid job array specification|Resource temporarily unavailable")


class TooManyJobsError(HarnessError):
    """Fewer jobs, or the same ones later, may be accepted."""


def job_name(job: Job, batch: Batch) -> str:
    label = re.sub(r"[^A-Za-z0-9_.+-]+", "_", f"{job.run.method.name}-{job.run.protocol.name}")
    return f"{label[:50]}-{batch.name[-6:]}"


def sbatch(jobs: Sequence[Job], batch: Batch, cluster: Cluster, dependencies: Sequence[str]) -> list[str]:
    """Submits `jobs`, which all need the same resources, and returns their ids."""
    run = jobs[0].run
    cpus = cluster.cpus_per_rank(run)
    options = cluster.options(run) | {"requeue": True}
    if dependencies:
        options |= {"dependency": ",".join(dependencies), "kill-on-invalid-dep": "yes"}
    # Task decides when to give up. -P keeps a checkout in the working folder from shadowing the snapshot.
    executor = submitit.SlurmExecutor(batch.jobs, sys.maxsize, python=f"{shlex.quote(sys.executable)} -P")
    executor.update_parameters(
        job_name=job_name(jobs[0], batch),
        time=cluster.time,
        signal_delay_s=warning_seconds(cluster.time),
        ntasks_per_node=cluster.ranks(run),
        array_parallelism=cluster.max_parallel or len(jobs),
        stderr_to_stdout=True,
        wckey=None,
        setup=_script(batch, cluster),
        # srun inherits neither of the first two on every version and site.
        srun_args=[f"--cpus-per-task={cpus}", "--export=ALL", "--kill-on-bad-exit=1"],
        additional_parameters=options,
    )
    tasks = [Task(job, batch, cluster.on_cpu, cpus, cluster.time) for job in jobs]
    try:
        # submitit would print sbatch's complaint as well as raise it.
        with _own_environment(options), redirect_stderr(io.StringIO()):
            return [job.job_id for job in executor.submit_array(tasks)]
    except FailedJobError as error:
        lines = (line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines())
        reason = "; ".join(dict.fromkeys(line.rstrip(".") for line in lines if line))
        if _TOO_MANY.search(reason):
            raise TooManyJobsError(reason) from error
        asked = " ".join(f"--{name}={value}" for name, value in cluster.options(run).items())
        raise HarnessError(f"SLURM refused {run.key} ({asked} --time={cluster.time}): {reason}.") from error


def _script(batch: Batch, cluster: Cluster) -> list[str]:
    lines = [f'echo "{START_MARK}$(date "+%F %T") on $(hostname)"']
    for command in cluster.setup:
        complaint = shlex.quote(f"Error: The setup command failed: {' '.join(command.split())}")
        lines.append(f"eval {shlex.quote(command)} || {{ echo {complaint}; exit 1; }}")
    return [*lines, f'export PYTHONPATH={shlex.quote(str(batch.code))}"${{PYTHONPATH:+:$PYTHONPATH}}"']


@contextmanager
def _own_environment(options: Iterable[str]) -> Iterator[None]:
    """Hides the variables that would overrule the script's options, and those of a job that we are inside."""
    names = [*options, "timelimit", "mem-per-node", "job-name", "output", "error", "signal", "no-requeue", "array-inx"]
    overruling = {f"SBATCH_{name.upper().replace('-', '_')}" for name in names}
    inherited = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    hidden = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name in overruling or (name.startswith(inherited) and not name.startswith("SLURM_CONF"))
    }
    try:
        yield
    finally:
        os.environ.update(hidden)
