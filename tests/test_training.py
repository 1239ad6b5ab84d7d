"""The training loop and scoring, on the cases that released tools get wrong."""

from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fake_data import IMAGENET_LAYOUTS, write_cifar100, write_folder, write_imagenet
from hypothesis import given
from hypothesis import strategies as st

from harness.data.images import in_arrival_order
from harness.data.sources import open_dataset
from harness.mctd.expansion import Expansion
from harness.spec.methods import MethodRef
from harness.spec.protocol import builtin_ids, load_protocol
from harness.spec.recipe import BACKBONES
from harness.spec.run import resolve
from harness.spec.schedule import Schedule
from harness.store import Store
from harness.store.tensors import read_tensors, under
from harness.train import runner
from harness.train.backbones import build_backbone
from harness.train.batches import Batches, batch_sizes
from harness.train.feed import Feed
from harness.train.method import add_task
from harness.train.network import snapshot
from harness.train.scoring import score, top5_hits
from harness.train.weights import new_method

SMOKE = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1]


@given(st.integers(2, 600), st.integers(2, 130), st.booleans())
def test_every_epoch_has_an_update_and_no_batch_of_one(images, batch_size, drop_last):
    sizes = batch_sizes(images, Schedule(epochs=1, batch_size=batch_size, drop_last=drop_last))
    assert min(sizes) >= 2
    assert sum(sizes) == (images - images % batch_size if drop_last and images >= batch_size else images)
    assert set(sizes[:-1]) <= {batch_size}


@pytest.mark.parametrize("batch_size", [7, 128])
def test_a_set_of_batch_size_plus_one_or_under_one_batch_trains(harness, tmp_path, batch_size):
    harness(*SMOKE, "--method", "der", "--method", "supernet", "--steps", 1, "--set", f"train.batch_size={batch_size}")
    for folder, _ in Store(tmp_path / "results").read()[0]:
        assert read_tensors(folder.weights_file(1))[0]["method/branches.0.stem.norm.num_batches_tracked"] == 1


def digit_batches(views, frozen):
    digits = open_dataset("digits", None, image_size=8, smoke=False)
    data = in_arrival_order(digits.train.labels, range(10)).first(10)
    feed, schedule = Feed(digits, digits.train, torch.device("cpu"), True), Schedule(epochs=12, batch_size=32)
    return list(Batches(feed, data, schedule, (0,), frozen, None, views).from_epoch(0))


def test_frozen_networks_see_the_very_view_that_is_trained_on():
    batches = digit_batches(0, lambda images: images.clone())
    assert all(torch.equal(batch.frozen, batch.images) for batch in batches)
    assert len(torch.cat([batch.images for batch in batches]).unique(dim=0)) > 1000


def test_stored_views_stay_with_their_image_while_the_trained_views_are_fresh():
    calls = []

    def numbered(images):
        calls.append(len(images))
        return torch.arange(len(images)) + sum(calls[:-1])

    batches = digit_batches(3, numbered)
    rows, labels = (torch.cat([getattr(batch, name) for batch in batches]) for name in ("frozen", "labels"))
    assert sum(calls) == 3 * 100
    assert torch.equal(rows % 100 // 10, labels)
    assert len(rows.unique()) > 280
    assert len(torch.cat([batch.images for batch in batches]).unique(dim=0)) > 1000


def test_frozen_branches_never_change_and_are_stored_once(harness, tmp_path, monkeypatch):
    models, build = [], Expansion.__init__
    monkeypatch.setattr(Expansion, "__init__", lambda self, setup: models.append(self) or build(self, setup))
    harness(*SMOKE)
    folder = next(folder for folder, record in Store(tmp_path / "results").read()[0] if record.method == "supernet")
    trained, teacher = (model for model in models if len(model.tasks) == 5)
    for step in range(1, 6):
        written = under("method", read_tensors(folder.weights_file(step))[0])
        assert {name.split(".")[1] for name in written if name.startswith("branches.")} == {str(step - 1)}
        for state in (trained.state_dict(), teacher.state_dict()):
            assert all(torch.equal(state[name], value) for name, value in written.items() if name != "head.weight")


def test_evaluating_and_checkpointing_more_often_changes_nothing(harness, stored, monkeypatch):
    command = [*SMOKE, "--set", "train.epochs=3", "--set", "gate.epochs=3"]
    harness(*command)
    result = runner._Stage._result

    def twice(stage, *arguments):
        stage._test_feed.apply(stage._method, stage._seen_test())
        torch.rand(3), np.random.rand(3)
        return result(stage, *arguments)

    monkeypatch.setattr(runner._Stage, "_result", twice)
    monkeypatch.setenv("HARNESS_CHECKPOINT_SECONDS", "0")
    harness(*command, "--results", "often")
    for key, record in stored().items():
        assert [step.outputs for step in stored("often")[key].steps] == [step.outputs for step in record.steps]


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("size", [32, 72])
@torch.no_grad()
def test_folding_batchnorm_keeps_the_features(name, size):
    torch.manual_seed(0)
    network, images = build_backbone(name, size), torch.randn(2, 3, size, size)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                tensor.uniform_(0.3, 0.7)
    expected = network.eval()(images)
    assert (snapshot(network)(images) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "size", "count"), [("resnet18", 32, 11_168_832), ("resnet18", 224, 11_176_512), ("resnet32", 32, 463_504)]
)
def test_backbones_have_the_published_parameter_counts(name, size, count):
    assert sum(parameter.numel() for parameter in build_backbone(name, size).parameters()) == count


@pytest.mark.parametrize(
    ("protocol", "published"), [("cifar100_b0s10", 61.6), ("cifar100_b0s50", 285.6), ("cifar100_b50s10", 67.2)]
)
def test_ders_mean_parameter_count_is_the_published_one(protocol, published):
    run = resolve(load_protocol(protocol), MethodRef("der"), "paper", 0, {})
    with torch.device("meta"):
        der = new_method(run, run.protocol.tasks(100))
        counts = [add_task(der) or der.parameter_count() for _ in der.setup.planned_tasks]
    assert fmean(counts) / 1e6 == pytest.approx(published, abs=0.1)


def test_top5():
    assert top5_hits(torch.zeros(3, 2), torch.tensor([0, 1, 1])).all()
    assert top5_hits(torch.zeros(3, 4), torch.tensor([0, 3, 1])).all()
    descending = torch.arange(7.0).flip(0).repeat(3, 1)
    assert top5_hits(descending, torch.tensor([0, 4, 5])).tolist() == [True, True, False]
    descending[:, 2:] = -torch.inf
    assert top5_hits(descending, torch.tensor([1, 2, 6])).tolist() == [True, False, False]


def test_per_task_accuracy_follows_the_real_task_sizes():
    method = SimpleNamespace(tasks=(3, 2), classes=5, rules=lambda own, _: own.items(), task_scores=lambda _: None)
    labels, predictions = torch.tensor([0, 1, 2, 3, 4]), torch.tensor([0, 1, 4, 4, 4])
    logits = torch.eye(5)[predictions] + 0.5 * torch.eye(5)[labels]
    result = score(method, {"logits": logits}, {}, labels)
    assert (result["top1"], result["task_top1"]) == (60, pytest.approx([200 / 3, 50]))
    assert result["rules"] == {"true_task": 80, "random_branch": 40}


def test_digits_end_above_ninety(harness, stored):
    harness("run", "--protocol", "digits_b0s5", "--seeds", 1)
    assert [record.steps[-1].top1 >= 90 for record in stored().values()] == [True, True]


@pytest.fixture(scope="module")
def tiny_cifar(tmp_path_factory):
    return write_cifar100(tmp_path_factory.mktemp("cifar"))


@pytest.mark.parametrize("name", [name for name in builtin_ids() if name.startswith("cifar")])
def test_every_cifar_protocol_runs_at_smoke_scale(harness, stored, tiny_cifar, name):
    harness("run", "--protocol", name, "--scale", "smoke", "--seeds", 1, "--data", tiny_cifar)
    classes = np.cumsum(load_protocol(name).tasks(100)).tolist()
    assert set(stored()) == {("supernet", "", 0), ("mctd", "", 0)}
    for record in stored().values():
        assert [(step.classes, step.memory) for step in record.steps] == [(seen, 2 * seen) for seen in classes]
        assert record.class_names[:3] == ["television", "apple", "oak_tree"]


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
@pytest.mark.parametrize("name", [name for name in builtin_ids() if name.startswith("imagenet")])
def test_every_imagenet_protocol_runs_at_smoke_scale_from_each_layout(harness, stored, tmp_path, name, layout):
    classes = 1000 if "1000" in name else 100
    write_imagenet(tmp_path, layout, classes, train=1)
    # Whole runs at 224 pixels are slow, and layouts differ only in how they are opened.
    steps = ["--steps", 2 if layout == "folders" else 1]
    harness("run", "--protocol", name, "--scale", "smoke", "--data", tmp_path, *steps)
    record = stored()["mctd", "", 0]
    assert len(record.steps) == steps[1]
    assert any("1,281,167" in note or "129,395" in note for note in record.notes)


def test_a_folder_with_one_class_a_step_and_a_short_last_step_runs(harness, stored, tmp_path):
    write_folder(tmp_path / "images", classes=4)
    for name, base, increment in (("ones", 1, 1), ("short", 1, 2)):
        (tmp_path / f"{name}.toml").write_text(
            f'dataset = "images"\nbase = {base}\nincrement = {increment}\nmemory = 8'
        )
        harness("run", "--protocol", f"{name}.toml", "--scale", "smoke", "--seeds", 1, "--results", name)
    assert [step.classes for step in stored("ones")["mctd", "", 0].steps] == [1, 2, 3, 4]
    assert [step.classes for step in stored("short")["mctd", "", 0].steps] == [1, 3, 4]


def test_an_imagenet_job_names_an_unreadable_file_and_resumes_once_it_is_replaced(harness, stored, tmp_path):
    write_imagenet(tmp_path, train=1)
    command = ["run", "--protocol", "imagenet100_b0s10", "--scale", "smoke", "--data", tmp_path, "--steps", 2]
    eleventh_class = sorted((tmp_path / "imagenet" / "train").iterdir())[40]
    content = (image := next(eleventh_class.iterdir())).read_bytes()
    image.write_bytes(content[:300])
    assert str(image) in harness(*command, fails=True)
    assert len(stored()["supernet", "", 0].steps) == 1
    image.write_bytes(content)
    assert "step 1/2" not in "".join(line for line in harness(*command).splitlines() if "supernet" in line)
    assert len(stored()["mctd", "", 0].steps) == 2
