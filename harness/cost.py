"""Estimates of a run's compute, disk and time."""

import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from harness.data.images import SMOKE_EXEMPLARS, SMOKE_TEST, SMOKE_TRAIN
from harness.spec.protocol import DatasetFacts
from harness.spec.run import Run
from harness.train.devices import PRECISIONS, find_precision
from harness.train.method import Method, add_task
from harness.train.weights import branches_of, new_method, step_state


@dataclass(frozen=True)
class Cost:
    flops: float
    disk_bytes: float


class _WithoutRandomDraws(TorchFunctionMode):
    """Initialising weights is most of the time that building a network takes, and an estimate needs only shapes."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.normal_, torch.Tensor.uniform_, torch.nn.init.kaiming_uniform_):
            return (args[0] if args else kwargs["tensor"]).detach().zero_()
        return function(*args, **(kwargs or {}))


def exemplar_quota(run: Run, classes: int) -> int:
    quota = run.protocol.quota(classes)
    return min(quota, SMOKE_EXEMPLARS) if run.scale == "smoke" else quota


def work_by_step(run: Run, method: Method, images_per_class: int) -> list[dict[str, float]]:
    """For each step, the forward passes of each phase."""
    work, seen = [], 0
    for step, new in enumerate(method.setup.planned_tasks, 1):
        kept = {"nothing": 0, "everything": images_per_class}.get(method.keeps)
        exemplars = seen and seen * (min(exemplar_quota(run, seen), images_per_class) if kept is None else kept)
        work.append({} if run.readout else method.work(step, new * images_per_class + exemplars, exemplars))
        seen += new
    return work


def estimate(run: Run, facts: DatasetFacts, steps: range) -> Cost:
    """What training `steps` (from 1) of `run` takes."""
    if run.readout:
        return Cost(0, 0)
    train, test = facts.train_images // facts.classes, facts.test_images // facts.classes
    if run.scale == "smoke":
        train, test = min(train, SMOKE_TRAIN), min(test, SMOKE_TEST)
    tasks = run.protocol.tasks(facts.classes)
    with _WithoutRandomDraws():
        method = new_method(run, tasks)
        add_task(method)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        method.eval().embed(torch.zeros(1, 3, facts.image_size, facts.image_size))
    work = work_by_step(run, method, train)
    passes = sum(sum(work[step - 1].values()) for step in steps)
    weights = sum(tensor.nbytes for tensor in step_state(method).values()) * (len(steps) if branches_of(method) else 1)
    outputs = sum(4 * test * sum(tasks[:step]) ** 2 for step in steps) * (2 if run.parent else 1)
    return Cost(passes * counter.get_total_flops(), weights + outputs)


@cache
def cpu_flops_per_second(precision: str) -> float:
    """This CPU's speed on a ResNet's typical convolution. Whole runs reach about three quarters of it."""
    dtype = PRECISIONS[find_precision(precision, torch.device("cpu"))]
    images = torch.randn(32, 128, 16, 16).to(dtype, memory_format=torch.channels_last)
    kernels = torch.randn(128, 128, 3, 3).to(dtype, memory_format=torch.channels_last)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        torch.conv2d(images, kernels, padding=1)
        seconds.append(time.perf_counter() - start)
    return 0.75 * 2 * images.numel() * 128 * 9 / min(seconds)
