"""The `throughput` section, and the training speeds that other sections compare with."""

from functools import cache

from bench import Row
from throughput import matmul_peak, training_speed

from harness.spec.methods import MethodRef
from harness.spec.protocol import load_protocol
from harness.spec.run import resolve
from harness.spec.schedule import Schedule
from harness.train.batches import batch_sizes

METHODS = {"supernet": "supernet", "gate": "mctd"}
PHASES = {"supernet": "train", "gate": "gate"}
VIEWS = 4
QUICK_IMAGES = 20
"""One of each class in step 2."""


def steps(bench):
    return bench.size(quick=(2,), cpu=(1, 10, 50))


def paper_images(step):
    """In an epoch of CIFAR100-B0S10, or of B0S50 beyond its tenth step."""
    return 5000 if step == 1 else 7000 if step <= 10 else 3000


def paper_run(network):
    return resolve(load_protocol("cifar100_b0s10"), MethodRef(METHODS[network]), "paper", 0, {})


def schedule(network):
    return Schedule.of(paper_run(network).recipe, PHASES[network])


def epoch_images(bench, network, step):
    """On a CPU one batch, so the costs that come once an epoch weigh more than in a real run."""
    return bench.size(quick=QUICK_IMAGES, cpu=schedule(network).batch_size, cuda=paper_images(step))


@cache
def exact_speed(bench, network, step):
    images = epoch_images(bench, network, step)
    epochs = bench.size(quick=1, cpu=max(1, min(5, 5000 // (images * (step + 3)))), cuda=5)
    settings = {f"{PHASES[network]}.drop_last": False} if bench.quick else {}
    return training_speed(METHODS[network], step, images, epochs, bench.device, settings)


@cache
def speed_with_views(bench, network, step):
    """Images/s over the recipe's epochs, the first of which stores the views."""
    images, plan = epoch_images(bench, network, step), schedule(network)
    settings = {"frozen.views": VIEWS} | ({f"{PHASES[network]}.drop_last": False} if bench.quick else {})
    speed = training_speed(METHODS[network], step, images, bench.size(quick=1, cpu=5), bench.device, settings)
    trained = sum(batch_sizes(images, plan))
    return plan.epochs / (speed.first_epoch_seconds / trained + (plan.epochs - 1) / speed.images_per_second)


def throughput(bench):
    peak = matmul_peak(bench.device)
    yield Row("matrix-multiply peak", peak / 1e9, "GFLOP/s")
    for network in METHODS:
        for step in steps(bench):
            speed, name = exact_speed(bench, network, step), f"{network}, step {step}"
            yield Row(name, speed.images_per_second, "images/s", f"epochs of {epoch_images(bench, network, step)}")
            yield Row(f"{name}, share of the peak", 100 * speed.flops / peak, "%")
    # Storing the views of the gate's larger batch takes a CPU minutes.
    for network in bench.size(quick=["supernet"], cpu=["supernet"], cuda=METHODS):
        step = steps(bench)[-1]
        yield Row(
            f"{network}, step {step}, frozen.views={VIEWS}",
            speed_with_views(bench, network, step),
            "images/s",
            f"an approximation; storing is spread over {schedule(network).epochs} epochs",
        )
