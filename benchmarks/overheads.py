"""What a step does besides training, and its share of a step of CIFAR100-B0S10."""

from functools import cache

import numpy as np
import torch
from bench import Row
from throughput import grown, random_feed
from training import METHODS, QUICK_IMAGES, exact_speed, paper_images, paper_run, schedule

from harness.data.augment import POLICIES
from harness.data.herding import herd
from harness.data.images import ImageSet
from harness.store.tensors import prefixed, write_tensors
from harness.train.checkpoint import CHECKPOINT_SECONDS
from harness.train.devices import PRECISIONS, find_precision, use_device
from harness.train.feed import Load
from harness.train.network import mixed_precision
from harness.train.weights import freeze_branches, step_state

CLASSES_PER_STEP, TRAIN_PER_CLASS, TEST_PER_CLASS, MEMORY = 10, 500, 100, 2000


def overheads(bench):
    use_device(bench.device)
    for policy in POLICIES:
        for images in bench.size(quick=[QUICK_IMAGES], cpu=[128, 7000]):
            yield Row(f"augmentation {policy}, {images} images", augmenting_rate(bench, policy, images), "images/s")
    for network in METHODS:
        for step in bench.size(quick=[2], cpu=[1, 10]):
            yield from step_overheads(bench, network, step)


@cache
def augmenting_rate(bench, policy, images):
    feed, data = random_feed(images, CLASSES_PER_STEP, bench.device)
    chunks = np.array_split(data.ids, -(-images // feed.chunk_size))
    rng = np.random.default_rng(0)
    return images / bench.seconds(lambda: list(feed.images(Load(ids, rng, policy) for ids in chunks)), 5)


def step_overheads(bench, network, step):
    name, plan, run = f"{network}, step {step}", schedule(network), paper_run(network)
    images = bench.size(quick=QUICK_IMAGES, cpu=256, cuda=5000)
    classes, seconds = step * CLASSES_PER_STEP, {}
    feed, data = random_feed(images, classes, bench.device)

    def rate(function):
        feed.apply(function, ImageSet(data.ids[: feed.inference_batch], data.labels[: feed.inference_batch]))
        return images / bench.seconds(lambda: feed.apply(function, data), bench.size(quick=1, cpu=1, cuda=3))

    with mixed_precision(PRECISIONS[find_precision("auto", bench.device)]):
        freeze_branches(method := grown(run, step, bench.device))
        yield Row(f"evaluation, {name}", tested := rate(lambda batch: method.outputs(batch, None)), "images/s")
        seconds["evaluation"] = classes * TEST_PER_CLASS / tested
        if not run.parent:  # The gate uses its supernet's exemplars.
            features = torch.rand(TRAIN_PER_CLASS, feed.apply(method.embed, data[:1]).shape[1], device=bench.device)
            ranking = bench.seconds(lambda: herd(features, MEMORY // classes), 3)
            seconds["herding"] = CLASSES_PER_STEP * (TRAIN_PER_CLASS / rate(method.embed) + ranking)
            yield Row(f"herding, {name}", seconds["herding"], "s", f"5,000 images, from the rate on {images}")

    state = step_state(method)
    tensors = prefixed("weights", state) | prefixed("momentum", state)
    writing = bench.seconds(lambda: write_tensors(bench.scratch / "checkpoint", tensors), 3)
    yield Row(f"writing a checkpoint, {name}", writing, "s", f"{sum(t.nbytes for t in tensors.values()) / 1e6:.0f} MB")

    trained = plan.epochs * paper_images(step)
    training = trained / exact_speed(bench, network, step).images_per_second
    seconds["checkpoints"] = writing * (1 + min(plan.epochs, training // CHECKPOINT_SECONDS))
    whole = training + sum(seconds.values())  # The training speed has augmentation in it.
    seconds["augmentation"] = trained / augmenting_rate(bench, plan.augment, bench.size(quick=QUICK_IMAGES, cpu=7000))
    parts = ", ".join(f"{part} {100 * value / whole:.2g}%" for part, value in seconds.items())
    note = f"from measured rates: {parts} of {whole:.0f} s"
    yield Row(f"overheads in a paper-scale step, {name}", 100 * sum(seconds.values()) / whole, "%", note)
