"""The same checks for every method."""

import csv
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_data import write_folder

import harness as package
from harness.data.images import prepare
from harness.data.sources import open_dataset
from harness.spec.methods import METHODS, MethodRef
from harness.spec.protocol import load_protocol
from harness.spec.run import method_keys
from harness.store import Store
from harness.train.step import Step
from harness.train.update import Update

NAMES = ["ant", "bee, queen", "cat", "dög", "eel", "red fox"]


@pytest.fixture(scope="module")
def protocol(tmp_path_factory):
    root = tmp_path_factory.mktemp("six")
    write_folder(root / "images", classes=NAMES, train=4, test=2, size=16)
    (root / "six.toml").write_text('dataset = "images"\nbase = 2\nincrement = 2\nmemory = 10\nimage_size = 16\n')
    return root / "six.toml"


def command(protocol, method, epochs=2):
    phases = [
        key for key in method_keys(MethodRef(method), load_protocol(str(protocol)), "smoke") if key.endswith(".epochs")
    ]
    settings = [f"{phase}={epochs}" for phase in phases]
    options = [f"--set={setting}" for setting in settings]
    return ["run", "--protocol", protocol, "--method", method, "--scale", "smoke", "--seeds", 1, *options], settings


def record_of(method, root="results"):
    return next(record for _, record in Store(Path(root)).read()[0] if record.method == method)


def smoke_test_set(protocol):
    dataset = prepare(open_dataset(protocol.parent / "images", None, image_size=16, smoke=True), smoke=True, validate=0)
    return dataset.test.load(np.arange(12)), [dataset.classes[label] for label in dataset.test.labels]


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_exactly_reloads_and_keeps_the_budget(harness, protocol, monkeypatch, method):
    run, settings = command(protocol, method)
    handed, start = [], Step.__init__
    monkeypatch.setattr(Step, "__init__", lambda step, *arguments: start(step, *arguments) or handed.append(step))
    harness(*run)
    record = record_of(method)

    memory = {"finetune": [0, 0, 0], "bound": [8, 16, 24]}.get(method, [4, 8, 6])
    assert [step.memory for step in record.steps] == memory
    assert [(len(step.new), len(step.memory)) for step in handed[-3:]] == [(8, 0), (8, memory[0]), (8, memory[1])]

    model = package.load_model("results", method=method, settings=settings)
    images, truth = smoke_test_set(protocol)
    hits = np.array([model.classes[k] == name for k, name in zip(model(images).argmax(dim=1), truth, strict=True)])
    by_task = [100 * hits[np.isin(truth, record.class_names[first : first + 2])].mean() for first in (0, 2, 4)]
    assert by_task == pytest.approx(record.steps[-1].task_top1)
    if not record.parent:
        folder = Store(Path("results")).folder(record.key)
        torch.testing.assert_close(model(images), headline(folder, record), rtol=0.02, atol=0.02)

    update, calls = Update.__call__, []

    def interrupted(self, batch):
        calls.append(batch)
        if len(calls) % 4 == 0:
            raise KeyboardInterrupt
        update(self, batch)

    monkeypatch.setattr(Update, "__call__", interrupted)
    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    outputs = [harness(*run, "--results", "broken", fails=None)]
    while "Interrupted" in outputs[-1] and len(outputs) < 30:
        outputs.append(harness(*run, "--results", "broken", fails=None))
    assert len(outputs) > 1
    assert [step.outputs for step in record_of(method, "broken").steps] == [step.outputs for step in record.steps]


def headline(folder, record):
    from harness.store.tensors import read_tensors

    outputs, _ = read_tensors(folder.outputs_file(3))
    rule = next(name for name in [*record.steps[-1].rules, "logits"] if name in outputs)
    return outputs[rule]


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_the_digits_on_cuda(harness, method):
    harness("run", "--protocol", "digits_b0s5", "--seeds", 1, "--method", method, "--device", "cuda")
    last = record_of(method).steps[-1].top1
    assert last < 45 if method == "finetune" else last >= 70


def predictions(text):
    return list(csv.DictReader(io.StringIO(text[text.index("image,rank") :])))


def test_a_new_process_predicts_what_was_scored_by_the_datasets_names(harness, protocol):
    quick = ["--set", "backbone=resnet10_smoke", "--set", "train.epochs=10", "--set", "gate.epochs=10"]
    harness("run", "--protocol", protocol, "--scale", "small", "--seeds", 1, *quick)
    files = sorted((protocol.parent / "images").glob("test/*/*"))
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-m", "harness", "predict", "--device", "cpu", "--top", "6", *quick, *files],
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    rows, last = predictions(done.stdout), record_of("mctd").steps[-1]
    first = [row for row in rows if row["rank"] == "1"]
    task_of = {name: str(index // 2 + 1) for index, name in enumerate(record_of("mctd").class_names)}
    assert {row["class"] for row in rows} == set(NAMES)
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(len(files), abs=0.01)
    assert 100 * np.mean([row["class"] == Path(row["image"]).parent.name for row in first]) == pytest.approx(last.top1)
    chose_own = [row["chosen_task"] == task_of[Path(row["image"]).parent.name] for row in first]
    assert 100 * np.mean(chose_own) == pytest.approx(last.task_accuracy)

    rows = predictions(harness("predict", "--device", "cpu", *quick, "--set", "gate.top_branches=1", *files))
    assert len(rows) == 2 * len(files)
    assert all(task_of[row["class"]] == row["chosen_task"] for row in rows)
    Path("notes.png").write_text("not an image")
    assert "notes.png" in harness("predict", "--device", "cpu", *quick, "notes.png", fails=True)


def test_clean_asks_keeps_records_and_later_runs_say_what_is_missing(harness, protocol):
    run = ["run", "--protocol", protocol, "--scale", "smoke", "--seeds", 1]
    harness(*run)
    harness(*run, "--method", "der", "--steps", 1)
    before, weights = harness("export"), sorted(Path("results").rglob("weights-*"))
    assert "supernet" in harness("clean", input="n\n", fails=True)
    assert sorted(Path("results").rglob("weights-*")) == weights
    assert "der" not in harness("clean", input="y\n")
    assert [path.parts[3][:3] for path in Path("results").rglob("weights-*")] == ["der"]
    assert harness("export") == before
    assert "0 to train" in harness(*run)
    harness(*run, "--set", "gate.zeta=3")
    assert "no longer has the weights" in harness(*run, "--set", "gate.tau=2", fails=True)
    assert "harness clean" in harness("predict", min(protocol.parent.rglob("*.png")), fails=True)


def test_the_gate_on_der_reuses_the_stored_der(harness, protocol):
    run = ["run", "--protocol", protocol, "--scale", "smoke", "--seeds", 1]
    harness(*run, "--method", "der")
    assert "1 to train, 1 already done" in harness(*run, "--method", "der+gate")
    assert [step.rules["ungated"] for step in record_of("der+gate").steps] == [s.top1 for s in record_of("der").steps]


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("rpsnet", "dytox")])
def test_pycils_setting_runs_for_every_method_with_a_resnet(harness, protocol, method):
    pycil = ["--set", "backbone=resnet32", "--set", "order=seed1993"]
    harness("run", "--protocol", protocol, "--method", method, "--scale", "smoke", "--seeds", 1, "--steps", 2, *pycil)
    record = record_of(method)
    assert record.class_order == np.random.RandomState(1993).permutation(6).tolist()
    assert record.steps[0].params_m == pytest.approx(0.465 * (2 if method in ("mctd", "der+gate") else 1), abs=0.01)
