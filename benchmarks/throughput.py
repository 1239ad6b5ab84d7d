"""Training speed of the supernet and the gate at full width, against the machine's matrix-multiply peak."""

import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from harness.data.dataset import Dataset
from harness.data.images import in_arrival_order
from harness.data.in_memory import CIFAR_MEAN, CIFAR_STD, MemorySplit
from harness.spec.methods import MethodRef
from harness.spec.protocol import load_protocol
from harness.spec.run import resolve
from harness.train.checkpoint import Checkpoint
from harness.train.devices import PRECISIONS, find_precision, synchronise, use_device
from harness.train.feed import Feed
from harness.train.method import add_task
from harness.train.network import mixed_precision
from harness.train.step import Step, StepContext, place_on
from harness.train.weights import freeze_branches, new_method

FORWARD_FLOP = 1.1109e9
"""One 32x32 image through the CIFAR ResNet-18."""


class _Enough(Exception):
    pass


@dataclass(frozen=True)
class Speed:
    images_per_second: float
    flops: float
    first_epoch_seconds: float
    """It includes compiling, and storing the views."""


def matmul_peak(device):
    """FLOP/s on random square matrices, in the precision that training uses."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device).to(PRECISIONS[find_precision("auto", device)])
    seconds = []
    for _ in range(12):
        synchronise(device)
        start = time.perf_counter()
        a @ b.T
        synchronise(device)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def grown(run, step, device):
    """A method as it stands at the start of `step`, with weights that are not zero: zeros run faster."""
    method = new_method(run, run.protocol.tasks(100))
    for _ in range(step):
        add_task(method)
    for module in method.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.constant_(module.weight, 0.8)
    return place_on(method, device).eval()


def random_feed(images, classes, device):
    pixels = torch.randint(256, (images, 32, 32, 3), dtype=torch.uint8)
    split = MemorySplit(pixels, np.arange(images) % classes)
    dataset = Dataset(tuple(map(str, range(classes))), split, split, "random", 32, CIFAR_MEAN, CIFAR_STD)
    return Feed(dataset, split.to(device), device, digits=False), in_arrival_order(split.labels, range(classes))


def training_speed(name, step, images, epochs, device, settings=None, on_epoch=None):
    """Of the first phase of `step`, augmentation and frozen branches included: the median epoch after the first."""
    use_device(device)
    protocol = load_protocol("cifar100_b0s10" if step <= 10 else "cifar100_b0s50")
    run = resolve(protocol, MethodRef(name), "paper", 0, settings or {})
    times = []

    def log_epoch(row, _):
        times.append(time.perf_counter())
        if on_epoch:
            on_epoch()
        if row["epoch"] > epochs:
            raise _Enough

    with mixed_precision(PRECISIONS[find_precision(run.recipe["precision"], device)]):
        method, parent = grown(run, step, device), run.parent and grown(run.parent, step, device)
        if parent:
            freeze_branches(parent)
        feed, data = random_feed(images, method.classes, device)
        context = StepContext(method, feed, (0,), 20, Checkpoint(lambda tensors, note: None), log_epoch)
        times.append(time.perf_counter())
        with suppress(_Enough):
            method.learn(Step(context, data, data[:0], None, parent))
    first, *later = (end - start for start, end in pairwise(times))
    phase = "gate" if parent else "train"
    trained = images - images % run.recipe[f"{phase}.batch_size"] if run.recipe[f"{phase}.drop_last"] else images
    speed = trained / statistics.median(later)
    frozen = 0 if run.recipe["frozen.views"] else step if parent else step - 1
    return Speed(speed, speed * FORWARD_FLOP * (3 + frozen), first)
