import numpy as np
import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.mctd.diagnostics import gated_scores
from harness.mctd.inference import weighted
from harness.mctd.matching import Matcher, match, matchable_batches, spans
from harness.spec.methods import MethodRef
from harness.spec.protocol import load_protocol
from harness.spec.run import resolve
from harness.store import Store
from harness.store.tensors import read_tensors
from harness.train.branches import Branches
from harness.train.method import add_task
from harness.train.step import Step
from harness.train.weights import new_method

SMOKE = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1]


def grown(name, protocol="cifar100_b50s10", steps=3, **settings):
    run = resolve(load_protocol(protocol), MethodRef(name), "smoke", 0, settings)
    method = new_method(run, run.protocol.tasks(100))
    for _ in range(steps):
        add_task(method)
    return method.eval()


@given(st.integers(0, 10**6), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=3))
def test_matching_is_the_best_assignment_within_each_task(seed, shapes):
    rng = np.random.default_rng(seed)
    tasks, centroids = [size for size, _ in shapes], [size + spare for size, spare in shapes]
    similarities = rng.normal(size=(sum(tasks), sum(centroids)))
    absent = rng.random(sum(tasks)) < 0.3
    similarities[absent] = np.nan
    assignment = match(similarities, tasks, centroids)
    assert (assignment[absent] == -1).all()
    for (first_class, end_class), (first, end) in zip(spans(tasks), spans(centroids), strict=True):
        present = [c for c in range(first_class, end_class) if not absent[c]]
        best = oracle.best_assignment(similarities[present, first:end])
        assert assignment[present].tolist() == [first + column for column in best]


def test_matching_changes_are_counted_within_an_epoch():
    matcher, straight = Matcher([2], [2]), np.eye(2)
    for similarities in (straight, straight, straight[::-1]):
        matcher(similarities)
    assert matcher.epoch_stats() == {"matching_changes": 0.5}
    matcher(straight)
    assert matcher.epoch_stats() == {}


def test_with_few_centroids_a_batch_holds_no_more_classes_than_those():
    labels = np.repeat(np.arange(10), 20)
    batches = matchable_batches(labels, [6, 4], [3, 2], np.random.default_rng(0), [64] * 30)
    for batch in batches:
        classes = np.unique(labels[batch])
        assert (len(set(batch)), (classes < 6).sum(), (classes >= 6).sum()) == (64, 3, 2)
    assert set(labels[np.concatenate(batches)]) == set(range(10))


@pytest.mark.parametrize(
    ("value", "counts"), [(5, [50, 5, 5]), (10, [100, 10, 10]), (2, [20, 2, 2]), (1, [1, 1, 1]), ("class", [50, 5, 5])]
)
def test_a_larger_first_task_gets_centroids_in_proportion(value, counts):
    gate = grown("mctd", **{"gate.centroids": value})
    assert (gate.centroid_counts, len(gate.centroids)) == (counts, sum(counts))


def test_weights_are_a_softmax_and_skipped_tasks_cannot_win():
    logits, w = torch.tensor([[-2.0, -4.0, 8.0]]), torch.tensor([[12 * np.log(3), 0]], dtype=torch.float32)
    assert weighted(logits, w, [2, 1], 12)[0].tolist() == pytest.approx([-1.5, -3, 2])
    assert weighted(logits, w, [2, 1], 12, top=1)[0].tolist() == pytest.approx([-1.5, -3, -np.inf])


@torch.no_grad()
def test_top_n_really_skips_branches_and_gives_the_same_scores(monkeypatch):
    torch.manual_seed(0)
    gate, supernet, images = (
        grown("mctd", "cifar100_b0s10", 4),
        grown("supernet", "cifar100_b0s10", 4),
        torch.randn(40, 3, 32, 32),
    )
    for parameter in supernet.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    expected = weighted(supernet(images), gate.task_scores(gate(images)), gate.tasks, 12, top=2)
    sizes, branch = [], Branches.branch
    monkeypatch.setattr(Branches, "branch", lambda self, i, x: sizes.append(len(x)) or branch(self, i, x))
    torch.testing.assert_close(gated_scores(gate, supernet, images, 2)[0], expected)
    assert sum(sizes) == 2 * 40


def test_each_ablation_trains_another_gate_on_the_one_supernet(harness, stored):
    ablations = [
        *(f"gate.augment={name}" for name in ("origin", "cutout", "rotation", "vflip")),
        *(f"gate.centroids={value}" for value in (1, 4, "class")),
        *("gate.distill=false", "gate.adjust=false", "gate.matching=fixed", "gate.as_released=true"),
        *("gate.tau=2", "gate.kd_temperature=2", "gate.centroids=2"),
    ]
    for setting in ablations:
        harness(*SMOKE, "--steps", 3, "--set", setting)
    records = stored()
    assert [key for key in records if key[0] == "supernet"] == [("supernet", "", 0)]
    assert len({record.steps[-1].outputs for record in records.values()}) == len(ablations) + 1


def test_another_zeta_or_top_n_trains_nothing_and_matches_the_grid(harness, stored, monkeypatch):
    command = [
        "run",
        "--protocol",
        "digits_b0s5",
        "--seeds",
        1,
        "--steps",
        3,
        "--set",
        "train.epochs=3",
        "--set",
        "gate.epochs=1",
    ]
    harness(*command)
    monkeypatch.delattr(Step, "fit")
    harness(*command, "--set", "gate.zeta=0.5")
    harness(*command, "--set", "gate.top_branches=1")
    last = {
        key[1].replace("gate.epochs=1 ", "").replace("train.epochs=3", "").strip(): record.steps[-1]
        for key, record in stored().items()
        if key[0] == "mctd"
    }
    assert last["gate.zeta=0.5"].top1 == last[""].rules["zeta=0.5"]
    assert last["gate.top_branches=1"].top1 == last[""].rules["top=1"] != last[""].top1


def test_prototypes_are_class_means_over_new_images_and_memory(harness, tmp_path, monkeypatch):
    seen, apply = [], Step.apply
    monkeypatch.setattr(
        Step, "apply", lambda step, f, images: seen.append((images, apply(step, f, images))) or seen[-1][1]
    )
    harness(*SMOKE, "--steps", 2, "--set", "gate.centroids=class")
    folder = next(folder for folder, record in Store(tmp_path / "results").read()[0] if record.method == "mctd")
    images, features = seen[-1]
    assert images.counts().tolist() == [2, 2, 4, 4]
    means = torch.stack([features[images.labels == label].mean(dim=0) for label in range(4)])
    torch.testing.assert_close(read_tensors(folder.weights_file(2))[0]["method/prototypes"], means)


def test_as_released_shows_gate_and_teacher_half_the_contrast_and_ends_with_a_clean_pass(harness, monkeypatch):
    from harness.train.network import Network

    harness(*SMOKE, "--steps", 1, "--method", "supernet")
    calls, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda net, x: calls.append((net.training, x.float())) or forward(net, x))
    inputs = []
    for released in ("false", "true"):
        calls.clear()
        harness(*SMOKE, "--steps", 1, "--set", f"gate.as_released={released}")
        inputs.append(list(calls))
    from harness.data.sources import open_dataset

    digits = open_dataset("digits", None, image_size=8, smoke=True)
    assert [[training for training, _ in run] for run in inputs] == [[False, True, False], [False, True, True, False]]
    for plain, released in zip(inputs[0][:2], inputs[1][:2], strict=True):
        torch.testing.assert_close(released[1], plain[1] * digits.std[0] / digits.mean[0], rtol=0.02, atol=0.01)
    assert inputs[1][2][1].min() == pytest.approx(-digits.mean[0] / digits.std[0])


@pytest.mark.parametrize("method", ["supernet", "der"])
def test_born_again_trains_each_step_twice(harness, tmp_path, method):
    harness(*SMOKE, "--steps", 2, "--method", method, "--set", "train.born_again=true")
    ((folder, _),) = Store(tmp_path / "results").read()[0]
    phases = {row["phase"]: "distillation" in row["losses"] for row in folder.epochs() if row["step"] == 2}
    assert list(phases.items()) == [("teacher", False), ("teacher_heads", False), ("train", True), ("heads", False)]
