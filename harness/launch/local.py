"""Runs jobs on this machine: in this process if one at a time will do, and otherwise in a pool."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from harness.errors import HarnessError
from harness.launch.graph import TAKEN, Failures, Graph
from harness.launch.process import pin_code, run_logged
from harness.launch.workers import Briefing, Team, stop
from harness.plan import Job
from harness.spec.methods import MethodRef
from harness.store import Store
from harness.train.devices import find_device
from harness.units import counted


@dataclass(frozen=True)
class Layout:
    seats: list[list[str]]
    """For each job that runs at one time, the device of each of its ranks."""

    @classmethod
    def of(cls, device_name: str, jobs: int | None, gpus: int | None) -> "Layout":
        """What --device, --jobs and --gpus mean on this machine."""
        if gpus == 0 and device_name.startswith("cuda"):
            raise HarnessError(f"--gpus 0 contradicts --device {device_name}. Drop one.")
        device, ranks = find_device("cpu" if gpus == 0 and device_name == "auto" else device_name), gpus or 1
        if device.type == "cpu" and not (gpus and device_name == "auto"):
            return cls([["cpu"] * ranks] * (jobs or 1))
        visible = range(torch.cuda.device_count()) if device.index is None else [device.index]
        if ranks > len(visible):
            raise HarnessError(
                f"--gpus {ranks} needs {counted(ranks, 'GPU')}, but --device {device_name} offers {len(visible)}. "
                "Lower it, or add --device cpu for that many processes on the CPU."
            )
        groups = [visible[start : start + ranks] for start in range(0, len(visible) - ranks + 1, ranks)]
        return cls([[f"cuda:{index}" for index in groups[seat % len(groups)]] for seat in range(jobs or len(groups))])

    @property
    def device(self) -> str:
        return self.seats[0][0]

    @property
    def processes(self) -> int:
        return sum(map(len, self.seats))


def run_locally(jobs: Sequence[Job], layout: Layout) -> Failures:
    graph = Graph(jobs)
    methods = frozenset(stage.method for job in jobs for stage in job.run.lineage())
    if layout.device != "cpu":  # On a CPU the layout sets the threads, and a resumed run must get the same.
        layout = Layout(layout.seats[: len(jobs)])
    if layout.processes > 1:
        _run_in_pool(graph, layout, methods)
        return graph.failures
    pin_code(methods)
    while job := graph.take():
        _finish(graph, job, run_logged(replace(job, device=layout.device), bar=True))
    return graph.failures


def _run_in_pool(graph: Graph, layout: Layout, methods: frozenset[MethodRef]) -> None:
    threads = max(1, torch.get_num_threads() // (1 if os.environ.get("OMP_NUM_THREADS") else layout.processes))
    with TemporaryDirectory() as scratch:
        teams = [Team(devices, Briefing(methods, threads, Path(scratch))) for devices in layout.seats]
        try:
            while graph.busy:
                for team in teams:
                    if not team.awaited and (job := graph.take()):
                        team.begin(job)
                _hear_one_report(graph, teams)
        finally:
            stop(teams)


def _hear_one_report(graph: Graph, teams: Sequence[Team]) -> None:
    owners = {pipe: team for team in teams for pipe in team.awaited}
    ready = wait(list(owners))
    pipe = next(pipe for pipe in owners if pipe in ready)
    team = owners[pipe]
    assert team.job
    if (cause := team.read_report(pipe)) is not None:
        # The other ranks would wait for this one, and a CUDA error spoils its process for good.
        stop([team])
        if cause != TAKEN:
            Store(team.job.results).folder(team.job.run.key).record_failure(cause)
    if not team.awaited:
        _finish(graph, team.job, cause)


def _finish(graph: Graph, job: Job, cause: str | None) -> None:
    graph.finish(job, cause)
    if cause not in (None, TAKEN) and graph.busy:  # Otherwise the closing message comes next, and names the cause.
        print(f"{job.run.key}: failed, and the other jobs go on: {cause}", file=sys.stderr)
