"""The fast path gives the losses, gradients and weights of the plain implementation, on the same batches."""

from functools import partial
from types import SimpleNamespace

import oracle
import pytest
import torch
from fake_data import write_folder

from harness.data.sources import open_dataset
from harness.store import Store
from harness.store.tensors import read_tensors
from harness.train.batches import Batches
from harness.train.update import Update

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
TASKS = [3, 2, 2]
RATES = [0.01, 0.001]


@pytest.fixture
def phases(monkeypatch):
    """Each phase's first weights, batches and last weights, in the order of training."""
    seen = []
    start, finish, from_epoch = Update.__init__, Update.finish, Batches.from_epoch

    def state(module):
        return {name: value.cpu().clone() for name, value in module.state_dict().items()}

    def spy_start(update, trained, *arguments):
        seen.append(SimpleNamespace(trained=trained, start=state(trained), batches=[]))
        start(update, trained, *arguments)

    def spy_finish(update):
        seen[-1].end = state(seen[-1].trained)
        finish(update)

    def spy_batches(batches, first):
        for batch in from_epoch(batches, first):
            seen[-1].batches.append((batch.images.cpu().clone(), batch.labels.cpu().clone()))
            yield batch

    monkeypatch.setattr(Update, "__init__", spy_start)
    monkeypatch.setattr(Update, "finish", spy_finish)
    monkeypatch.setattr(Batches, "from_epoch", spy_batches)
    return seen


@pytest.fixture
def train(harness, tmp_path):
    write_folder(tmp_path / "images", classes=7, train=20, test=6)
    (tmp_path / "mine.toml").write_text('dataset = "images"\nbase = 3\nincrement = 2\nmemory = 25\n')

    def run(method, device, *settings):
        # The oracle has the published temperature, which `small` replaces.
        settings = [*settings, "backbone=resnet10_smoke", "precision=fp32", "heads.temperature=5"]
        for phase in ("train", "heads", *{"mctd": ["gate"], "der": ["base"]}.get(method, [])):
            settings += [f"{phase}.{key}" for key in ("epochs=2", "batch_size=16", "lr=0.01", "milestones=0.5")]
        options = [part for setting in settings for part in ("--set", setting)]
        harness(
            "run",
            "--protocol",
            "mine.toml",
            "--method",
            method,
            "--scale",
            "small",
            "--seeds",
            1,
            "--device",
            device,
            *options,
        )
        return {record.method: (folder, record) for folder, record in Store(tmp_path / "results").read()[0]}

    return run


def assert_same_training(phase, losses, folder, name):
    weights, history = oracle.train(phase.start, losses, phase.batches, RATES)
    logged = [row for row in folder.epochs() if (row["step"], row["phase"]) == (3, name)]
    assert [row["lr"] for row in logged] == pytest.approx(RATES)
    for row, expected in zip(logged, history, strict=True):
        assert row["losses"] == pytest.approx(expected, rel=1e-3)
    for key, expected in weights.items():
        # Relative to the change, which is the sum of the gradients: weights that hardly move would agree anyway.
        change = expected - phase.start[key]
        assert change.norm() > 0, key
        assert (phase.end[key] - expected).norm() <= 0.01 * change.norm() + 1e-6, key


def stored_branches(folder):
    return [oracle.part(read_tensors(folder.weights_file(t + 1))[0], f"method/branches.{t}.") for t in range(3)]


def clean_test_images(tmp_path, record):
    dataset = open_dataset(tmp_path / "images", None, image_size=32, smoke=False)
    mean, std = torch.tensor(dataset.mean)[:, None, None], torch.tensor(dataset.std)[:, None, None]
    images = (dataset.test.load(list(range(len(dataset.test.labels)))) / 255 - mean) / std
    return images, [record.class_order.index(label) for label in dataset.test.labels]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("method", "head"), [("supernet", oracle.supernet_head), ("der", oracle.der_head)])
def test_a_whole_step_of_an_expanding_network(train, phases, tmp_path, method, head, device):
    folder, record = train(method, device)[method]
    branches = stored_branches(folder)
    *_, earlier_heads, branch_phase, heads_phase = phases

    assert all(torch.equal(branch_phase.start[f"0.{name}"], value) for name, value in branches[1].items())
    if method == "supernet":
        assert torch.equal(branch_phase.start["1.weight"][:5], earlier_heads.end["0.weight"])
    assert_same_training(branch_phase, partial(oracle.branch_losses, head, branches[:2], TASKS), folder, "train")
    assert not torch.isclose(heads_phase.start["0.weight"], branch_phase.end["1.weight"]).all(dim=1).any()
    assert torch.cat([labels for _, labels in heads_phase.batches]).bincount().tolist() == [2 * 5] * 7
    assert_same_training(heads_phase, partial(oracle.head_losses, head, branches, TASKS), folder, "heads")

    images, labels = clean_test_images(tmp_path, record)
    logits = head(heads_phase.end["0.weight"], [oracle.resnet10(branch, images, False) for branch in branches], TASKS)
    torch.testing.assert_close(read_tensors(folder.outputs_file(3))[0]["logits"], logits, atol=1e-4, rtol=1e-3)
    hits = logits.argmax(dim=1) == torch.tensor(labels)
    assert record.steps[-1].top1 == pytest.approx(100 * hits.double().mean().item())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("centroids", "counts"), [(2, [3, 2, 2]), (4, [6, 4, 4])])
def test_a_whole_step_of_the_gate(train, phases, tmp_path, centroids, counts, device):
    runs = train("mctd", device, f"gate.centroids={centroids}")
    (supernet, _), (folder, record) = runs["supernet"], runs["mctd"]
    branches, head = stored_branches(supernet), read_tensors(supernet.weights_file(3))[0]["method/head.weight"]
    *_, earlier, phase = phases

    def teacher(images):
        return oracle.supernet_head(head, [oracle.resnet10(branch, images, False) for branch in branches], TASKS)

    for name in ("0.network.stem.conv.weight", "0.centroids", "0.aligner.weight"):
        old = earlier.end[name]
        assert torch.equal(phase.start[name][: old.shape[0], : old.shape[1]], old)
    losses = partial(oracle.gate_losses, teacher, TASKS, counts, [5] * 5 + [20] * 2)
    assert_same_training(phase, losses, folder, "gate")

    images, labels = clean_test_images(tmp_path, record)
    similarities = oracle.resnet10(oracle.part(phase.end, "0.network."), images, False) @ phase.end["0.centroids"].T
    result = record.steps[-1]
    for zeta, top, accuracy in [
        (12, 3, result.top1),
        (0.5, 3, result.rules["zeta=0.5"]),
        (12, 1, result.rules["top=1"]),
    ]:
        rows = zip(teacher(images), similarities, labels, strict=True)
        hits = [oracle.gated_prediction(z, d, TASKS, counts, zeta, top) == label for z, d, label in rows]
        assert accuracy == pytest.approx(100 * sum(hits) / len(hits))
