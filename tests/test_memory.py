import numpy as np
import pytest
import torch
from fake_data import write_folder
from hypothesis import given
from hypothesis import strategies as st

from harness.data.herding import herd
from harness.data.images import ImageSet, in_arrival_order, prepare
from harness.data.sources import open_dataset
from harness.store import Store
from harness.store.tensors import read_tensors


def plain_herding(features, count):
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    mean = unit.mean(axis=0)
    w, picks = mean, []
    while len(picks) < min(count, len(unit)):
        picks.append(max((i for i in range(len(unit)) if i not in picks), key=lambda i: w @ unit[i]))
        w = w + mean - unit[picks[-1]]
    return picks


@given(st.integers(0, 10**6), st.integers(3, 40), st.integers(1, 50))
def test_herding_is_the_plain_algorithm_and_leaves_its_input_alone(seed, images, count):
    features = np.random.default_rng(seed).normal(size=(images, 8))
    given_features = torch.from_numpy(features.copy())
    picks = herd(given_features, count).tolist()
    assert picks == plain_herding(features, count)
    assert len(set(picks)) == min(count, images)
    assert herd(given_features, images).tolist()[:count] == picks
    assert np.array_equal(given_features.numpy(), features)


@pytest.mark.parametrize("features", [torch.rand(500, 16), torch.ones(500, 16), torch.zeros(500, 16)])
def test_a_quota_above_the_class_size_keeps_every_image_once(features):
    assert sorted(herd(features, 1000).tolist()) == list(range(500))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40), st.integers(1, 5))
def test_subsets_by_class(labels, count):
    images = ImageSet(np.arange(len(labels)), np.array(labels))
    expected = [i for i, label in enumerate(labels) if labels[:i].count(label) < count]
    assert images.first(count).ids.tolist() == expected
    balanced = images.balanced(np.random.default_rng(0))
    assert sorted(balanced.labels) == sorted(list(set(labels)) * min(map(labels.count, labels)))
    assert len(set(balanced.ids)) == len(balanced)


def test_classes_are_numbered_by_arrival():
    assert in_arrival_order(np.array([0, 1, 2, 2]), [2, 0, 1]).labels.tolist() == [1, 2, 0, 0]


def test_the_memory_keeps_each_classs_best_exemplars_within_the_budget(harness, tmp_path):
    write_folder(tmp_path / "images", classes=6, train=10, test=2)
    (tmp_path / "mine.toml").write_text('dataset = "images"\nbase = 2\nincrement = 2\nmemory = 26\n')
    quick = ["--set", "train.epochs=1", "--set", "heads.epochs=1"]
    harness("run", "--protocol", "mine.toml", "--method", "der", "--scale", "small", "--seeds", 1, *quick)
    ((folder, record),) = Store(tmp_path / "results").read()[0]
    assert [step.memory for step in record.steps] == [2 * 10, 4 * 6, 6 * 4]
    first, second, third = (read_tensors(folder.weights_file(t))[0]["memory"].view(2 * t, -1) for t in (1, 2, 3))
    assert torch.equal(second[:2], first[:, :6])
    assert torch.equal(third[:4], second[:, :4])
    assert (third // 10).tolist() == [[label] * 4 for label in record.class_order]


def test_validation_images_come_out_of_the_training_set():
    whole = open_dataset("digits", None, image_size=8, smoke=False)
    split = prepare(whole, smoke=False, validate=0.1)

    def images(part):
        return [image.numpy().tobytes() for image in part.load(np.arange(len(part.labels)))]

    assert sorted(images(split.train) + images(split.test)) == sorted(images(whole.train))
    assert np.bincount(split.test.labels).tolist() == np.round(0.1 * np.bincount(whole.train.labels)).tolist()
