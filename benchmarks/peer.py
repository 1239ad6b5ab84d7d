"""The `peer` section: other code beside the harness, on the same device in the same run."""

import json

import numpy as np
from bench import ROOT, Row, output_of, set_options
from conventional import conventional_speed
from PIL import Image
from training import QUICK_IMAGES, VIEWS, epoch_images, exact_speed, speed_with_views, steps

PYCIL = ROOT / "benchmarks" / "peers" / "time_pycil.py"
AUTHORS = ROOT / "benchmarks" / "peers" / "time_authors.py"
STAND_IN = "the conventional loop (a stand-in, not PyCIL)"


def side_by_side(bench):
    if bench.authors:
        yield from beside_authors(bench)
    if bench.pycil:
        yield from whole_der_run(bench)
        yield from training_speeds(bench, "PyCIL", pycil_speed)
    if not (bench.authors or bench.pycil):
        yield from training_speeds(bench, STAND_IN, conventional_speed)


def pycil_speed(bench, step, images, epochs):
    output = output_of(PYCIL, bench.pycil, bench.device, 1 + epochs, "speed", step, images)
    return json.loads(output)["images_per_second"]


def training_speeds(bench, peer, measure):
    for step in steps(bench):
        images = epoch_images(bench, "supernet", step)
        theirs = measure(bench, step, images, bench.size(quick=1, cpu=3 if step == 1 else 1, cuda=3))
        yield Row(f"{peer}, step {step}", theirs, "images/s", f"float32, epochs of {images}")
        yield times(f"supernet over {peer}, step {step}", exact_speed(bench, "supernet", step), theirs)
    ours = speed_with_views(bench, "supernet", step)
    name = f"supernet with frozen.views={VIEWS} over {peer}, step {step}"
    yield Row(name, ours / theirs, "x", f"{ours:.4g} images/s; an approximation against an exact run")


def times(name, ours, theirs):
    return Row(name, ours.images_per_second / theirs, "x", f"{ours.images_per_second:.5g} images/s, exact")


def whole_der_run(bench):
    # PyCIL needs five classes in a step, and as many images in a class as its quota.
    increment, tasks, epochs = 5, bench.size(quick=2, cpu=10), bench.size(quick=1, cpu=3)
    train, test, memory = bench.size(quick=(2, 1, 10), cpu=(30, 2, 100), cuda=(500, 100, 2000))
    folder = bench.generated_folder("der", increment * tasks, train, test)
    np.savez(arrays := folder.with_suffix(".npz"), **split_arrays(folder, "train"), **split_arrays(folder, "test"))
    sizes = f"{tasks} steps of {increment} classes, {train}+{test} images a class, memory {memory}, {epochs} epochs"

    theirs = bench.python(PYCIL, bench.pycil, bench.device, epochs, "run", arrays, increment, memory)
    extra = "also tests during training, scores by nearest mean, and starts loader workers for each class it herds"
    yield Row("PyCIL, a whole DER run", theirs, "s", f"{sizes}; float32; {extra}, which weighs more at this size")

    head_epochs = -(-30 * epochs // 170)  # DER's proportion, rounded up.
    settings = set_options({"train.epochs": epochs, "heads.epochs": head_epochs})
    protocol = bench.protocol_for(folder, increment, memory)
    ours = bench.harness_run(
        bench.scratch / "der-store", f"--protocol={protocol}", "--method=der", "--seeds=1", *settings
    )
    extra = f"also decodes the PNG files, retrains the head (heads.epochs={head_epochs}), and stores every step"
    yield Row("harness, a whole DER run", ours, "s", f"the same images and sizes; mixed precision where fast; {extra}")
    yield Row("harness over PyCIL, a whole DER run", theirs / ours, "x", "whole processes, start-up included")


def split_arrays(folder, split):
    files = sorted((folder / split).glob("*/*.png"))
    labels = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    return {f"{split}_data": np.stack([np.array(Image.open(file)) for file in files]), f"{split}_targets": labels}


def beside_authors(bench):
    tiny = ["--steps=2", "--epochs=2", "--per-class=1", f"--flags=--batch-size {QUICK_IMAGES}"]
    output = output_of(AUTHORS, bench.authors, f"--gpu={bench.device.index or 0}", *(tiny if bench.quick else []))
    # NCCL may print too.
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    speeds = {(result["network"], result["step"]): result["images_per_second"] for result in results}
    for (network, step), theirs in speeds.items():
        yield Row(f"authors' {network}, step {step}", theirs, "images/s", "their loader, float16 and settings")
    for (network, step), theirs in speeds.items():
        yield times(f"{network} over the authors', step {step}", exact_speed(bench, network, step), theirs)
