"""Records with invented numbers, for testing reports. Run this file to rewrite the committed store and its outputs."""

import shutil
from contextlib import chdir
from itertools import accumulate
from pathlib import Path

from click.testing import CliRunner

from harness.cli import main
from harness.spec.protocol import DATASETS, load_protocol
from harness.store import Provenance, Record, StepResult, Store

FIXTURES = Path(__file__).parent / "planted"
GOLDEN = {
    **{f"table{number}.txt": ("table", number) for number in "12345"},
    **{f"table4.{suffix}": ("table", "4", "--format", form) for suffix, form in (("md", "markdown"), ("tex", "latex"))},
    "table4.csv": ("table", "4", "--format", "csv"),
    "compare.txt": ("compare", "der", "mctd", "--against", "der"),
}
_GATE = {
    "gate.augment": "randaugment",
    "gate.distill": True,
    "gate.adjust": True,
    "gate.matching": "hungarian",
    "gate.as_released": False,
    "gate.tau": 1.0,
    "gate.zeta": 12.0,
}


def harness(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def plant(root, method, top1, seed=0, *, protocol="cifar100_b0s10", overrides=None, steps=None, rules=None, **changes):
    """Stores a run whose top-1 is `top1` at every step, or follows it if it is a list. Returns its folder."""
    spec = load_protocol(protocol)
    classes = DATASETS[spec.dataset].classes
    tasks = spec.tasks(classes)
    curve = top1 if isinstance(top1, list) else [top1] * len(tasks)
    gated = method in ("mctd", "der+gate")
    recipe = {"validate": 0.0, "train.epochs": 130, "train.augment": "origin", "train.milestones": "0.5/0.8"}
    recipe |= {"precision": "auto", "train.born_again": False}
    recipe |= _GATE | {"gate.centroids": spec.increment} if gated else {}
    results = [
        StepResult(
            step=step,
            classes=seen,
            top1=value,
            top5=min(100.0, value + 15),
            task_top1=[value] * step,
            params_m=11.2 * (step + gated),
            own_params_m=11.2 if gated else 11.2 * step,
            memory=2000,
            seconds=90.0 if gated else 60.0,
            own_seconds=30.0 if gated else 60.0,
            rules={name: value + shift for name, shift in (rules or {}).items()},
            task_accuracy=value + 1 if gated else None,
        )
        for step, (seen, value) in enumerate(zip(accumulate(tasks), curve, strict=True), 1)
    ]
    machine = {"commit": None, "packages": {}, "threads": 1, "ranks": 1, "started": ""}
    machine["precision"] = changes.pop("precision", "fp32")
    fields = {
        "protocol": changes.pop("name", protocol),
        "scale": "paper",
        "method": method,
        "overrides": overrides or {},
        "seed": seed,
        "recipe": recipe | (overrides or {}),
        "identity": "planted",
        "data": "planted",
        "protocol_fields": {name: value for name, value in vars(spec).items() if name != "name"},
        "class_names": [f"c{index}" for index in range(classes)],
        "class_order": [(index + seed) % classes for index in range(classes)],
        "tasks": list(tasks),
        "uid": f"{method}-{seed}",
        "provenance": [Provenance(from_step=1, code=changes.pop("code", "planted"), hardware="none", **machine)],
        "steps": results[:steps],
    }
    record = Record(**fields | changes)
    folder = Store(Path(root)).folder(record.key)
    folder.write_record(record)
    return folder


def plant_each(root, method, values, **more):
    return [plant(root, method, value, seed, **more) for seed, value in enumerate(values)]


def golden_output(words):
    with chdir(FIXTURES):
        return harness(*words, "--results", "store").stdout


def _rewrite_fixtures():
    root, notes = FIXTURES / "store", ["PLANTED: invented for tests, not measured."]
    shutil.rmtree(root, ignore_errors=True)
    for method, values in (("mctd", (61, 63, 65)), ("der", (60, 61, 62)), ("supernet", (59, 60)), ("ccgn", (50,))):
        plant_each(root, method, [[value + 9.0 - 2 * step for step in range(10)] for value in values], notes=notes)
    plant(root, "mctd", 55.0, overrides={"gate.distill": False}, notes=notes)
    plant(root, "icarl", 40.0, steps=2, notes=notes)
    plant(root, "der", 58.0, protocol="cifar100_b50s2", notes=notes)
    plant(root, "mctd", 57.0, protocol="imagenet100_b0s10", notes=notes)
    for name, words in GOLDEN.items():
        (FIXTURES / name).write_text(golden_output(words), encoding="utf-8")


if __name__ == "__main__":
    _rewrite_fixtures()
