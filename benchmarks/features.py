"""The `methods` and `features` sections. A command's time is that of its whole process."""

import time

import reports
from bench import Row
from overheads import overheads

from harness.data.cache import SETTLE_SECONDS
from harness.data.sources import open_dataset
from harness.report.studies import FIGURES, TABLES
from harness.spec.methods import METHODS, MethodRef, load_method
from harness.store import Store
from harness.units import counted

DIGITS = ("--protocol=digits_b0s5", "--seeds=1")


def methods(bench):
    scale = bench.size(quick="smoke", cpu="paper")
    parents = {name: load_method(MethodRef(name)).parent for name in bench.size(quick=["finetune"], cpu=METHODS)}
    for name in sorted(parents, key=lambda name: bool(parents[name])):
        seconds = bench.harness_run(bench.scratch / "methods", *DIGITS, f"--method={name}", f"--scale={scale}")
        record = next(record for _, record in Store(bench.scratch / "methods").read()[0] if record.method == name)
        note = f"Last top-1 {record.steps[-1].top1:.1f}%" + (f", on a stored {parents[name]}" if parents[name] else "")
        yield Row(f"{name} on digits_b0s5", seconds, "s", note)


def features(bench):
    for part in (commands, predicting, loading, overheads):
        yield from part(bench)


def commands(bench):
    small, large, runs = bench.scratch / "smoke", bench.scratch / "invented", bench.size(quick=20, cpu=500)
    plan = ("--for=all", "--scale=smoke", *DIGITS)
    yield Row("run --for all --dry-run", bench.harness_run(small, "--for=all", "--dry-run"), "s", "the whole paper")
    yield Row("run --for all, digits at smoke scale", bench.harness_run(small, *plan), "s", "trains the smoke store")
    yield Row("run --for all, already complete", bench.harness_run(small, *plan), "s", "digits at smoke scale")
    reports.fill(large, runs)
    stores = {
        "the smoke store": [f"--results={small}", DIGITS[0]],
        f"{runs} invented runs": [f"--results={large}"],
    }

    yield Row("import torch", torch_seconds := bench.python("-c", "import torch", repeats=3), "s")
    starts = {"--help": ["--help"]} | {
        f"{command}, {title}": [*command.split(), *store]
        for command in ("status", "table 1")
        for title, store in stores.items()
    }
    for name, arguments in starts.items():
        seconds = bench.harness(*arguments, repeats=3)
        yield Row(f"{name}, against importing torch", seconds / torch_seconds, "x", f"{seconds:.2f} s")

    tables = [f"table {name.removeprefix('table')}" for name in TABLES]
    for title, store in stores.items():
        for command in (*tables, "verify", "compare der mctd", "export"):
            yield Row(f"{command}, {title}", bench.harness(*command.split(), *store), "s")
    # Invented runs have accuracies only, which most figures need more than.
    for (title, store), figures in zip(stores.items(), (FIGURES, ["steps"]), strict=True):
        for figure in figures:
            yield Row(f"plot {figure}, {title}", bench.harness("plot", figure, *store, "--out", bench.scratch), "s")


def predicting(bench):
    folder, store = bench.generated_folder("predict", 4, bench.size(quick=2, cpu=250), 1), bench.scratch / "model"
    run = (f"--protocol={bench.protocol_for(folder, 2, 8)}", "--scale=smoke", "--set=backbone=resnet18")
    bench.harness_run(store, *run, "--seeds=1")
    files = sorted((folder / "train").glob("*/*.png"))
    for images in (files[:1], files):
        seconds = bench.harness("predict", *images, *run, f"--results={store}", f"--device={bench.device}")
        yield Row(f"predict, {counted(len(images), 'image')}", seconds, "s", "MCTD with two ResNet-18 branches")


def loading(bench):
    sizes = bench.size(quick=[(2, 5, 1)], cpu=[(10, 50, 10), (100, 100, 20)])
    folders = {c * (train + test): bench.generated_folder(f"load{c}", c, train, test) for c, train, test in sizes}
    time.sleep(SETTLE_SECONDS)  # Files newer than this are not cached.
    for images, folder in folders.items():
        for title, repeats in (("first", 1), ("later", 3)):
            seconds = bench.seconds(lambda path=folder: open_dataset(path, None, image_size=32, smoke=False), repeats)
            yield Row(f"{title} load of {images} PNG files", seconds, "s")
