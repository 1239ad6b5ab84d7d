import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import HarnessError
from harness.spec.orders import class_order
from harness.spec.protocol import DATASETS, Protocol, builtin_ids, find_protocols, load_protocol

GOOD = 'dataset = "cifar100"\nbase = 2\nincrement = 2\nmemory = 2000\n'


def protocol(base, increment, memory=10_000):
    return Protocol("mine", "cifar100", base, increment, memory, None, 32)


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        *((f"cifar100_b0s{steps}", (100 // steps,) * steps) for steps in (5, 10, 20, 50)),
        *((f"cifar100_b50s{steps}", (50, *(50 // steps,) * steps)) for steps in (2, 5, 10)),
        ("imagenet100_b0s10", (10,) * 10),
        ("imagenet100_b50s10", (50, *(5,) * 10)),
        ("imagenet1000_b0s10", (100,) * 10),
        ("digits_b0s5", (2,) * 5),
    ],
)
def test_builtin_protocols_split_as_published(name, tasks):
    builtin = load_protocol(name)
    assert builtin.tasks(DATASETS[builtin.dataset].classes) == tasks


def test_quotas_of_the_published_protocols():
    assert [load_protocol("cifar100_b0s10").quota(seen) for seen in (10, 30, 100)] == [200, 66, 20]
    assert [load_protocol("cifar100_b50s10").quota(seen) for seen in (50, 55, 100)] == [20, 20, 20]
    assert load_protocol("imagenet1000_b0s10").quota(1000) == 20


@given(st.integers(1, 60), st.integers(1, 30), st.integers(0, 200))
def test_steps_cover_every_class_once(base, increment, more):
    tasks = protocol(base, increment).tasks(base + more)
    assert (tasks[0], sum(tasks)) == (base, base + more)
    assert set(tasks[1:-1]) <= {increment}
    assert all(1 <= size <= increment for size in tasks[1:])


@given(st.integers(1, 30_000), st.integers(1, 1000))
def test_the_quota_is_the_largest_that_fits_the_budget(memory, classes):
    quota = protocol(1, 1, memory).quota(classes)
    assert quota * classes <= memory < (quota + 1) * classes


def test_globs_list_protocols_once_in_natural_order():
    names = [found.name for found in find_protocols(["cifar100_b0*", "cifar100_b0s10"])]
    assert names == ["cifar100_b0s5", "cifar100_b0s10", "cifar100_b0s20", "cifar100_b0s50"]
    assert len(builtin_ids()) == 11


@pytest.mark.parametrize("text", [GOOD, "\ufeff" + GOOD, GOOD.replace("\n", "\r\n"), GOOD.replace(" = ", "=").strip()])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "mine.toml").write_bytes(text.encode())
    assert load_protocol(str(tmp_path / "mine.toml")) == protocol(2, 2, 2000)


def test_a_dataset_folder_is_relative_to_the_protocol_file(tmp_path):
    (tmp_path / "my images").mkdir()
    (tmp_path / "mine.toml").write_text(GOOD.replace("cifar100", "my images") + "image_size = 65")
    loaded = load_protocol(str(tmp_path / "mine.toml"))
    assert (loaded.dataset, loaded.family) == ((tmp_path / "my images").resolve(), "imagenet100_b0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (GOOD.replace("increment", "incremnt"), "Did you mean 'increment'"),
        (GOOD.replace("base = 2\n", ""), "base is missing"),
        (GOOD.replace("base = 2", "base = 0"), "base equals increment"),
        (GOOD.replace("base = 2", 'base = "2"'), "whole number"),
        (GOOD.replace("base = 2", "base = true"), "whole number"),
        (GOOD + "memory_per_class = 20", "either memory"),
        (GOOD + "image_size = 64", "folders only"),
        (GOOD.replace("cifar100", "cifar10"), "not one of"),
        (GOOD.replace('"', "”"), "not valid TOML"),
        (GOOD.replace("base = 2", "base = 101"), "has 100 classes"),
        (GOOD.replace("2000", "99"), "cannot hold one image"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    with pytest.raises(HarnessError, match=cause):
        load_protocol(str(tmp_path / "mine.toml")).tasks(100)


def test_a_file_cannot_pass_for_a_builtin_protocol(tmp_path):
    (tmp_path / "cifar100_b0s10.toml").write_text(GOOD)
    with pytest.raises(HarnessError, match="built-in"):
        load_protocol(str(tmp_path / "cifar100_b0s10.toml"))


def test_seeds_take_the_published_orders_and_then_permutations():
    orders = [class_order("published", "cifar100", [""] * 100, seed) for seed in range(5)]
    assert [order[:3] for order in orders[:3]] == [(87, 0, 52), (58, 30, 93), (71, 54, 45)]
    assert len(set(orders)) == 5
    assert all(sorted(order) == list(range(100)) for order in orders)


@pytest.mark.parametrize("classes", [100, 1000])
def test_imagenet_keeps_its_one_order(classes):
    orders = {class_order("published", f"imagenet{classes}", [""] * classes, seed) for seed in range(3)}
    assert orders == {tuple(np.random.RandomState(1993).permutation(classes))}


def test_seed1993_is_pycils_order():
    assert class_order("seed1993", "cifar100", [""] * 100, 2)[:6] == (68, 56, 78, 8, 23, 84)


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n",
        "[2, 0, 1]",
        "2 0 1",
        "\ufeff2;0;1\r\n",
        "# mine\nsea lion\nant\n\nbee",
        '["sea lion", "ant", "bee"]',
    ],
)
def test_an_order_file_holds_labels_or_names(tmp_path, text):
    (tmp_path / "order.txt").write_bytes(text.encode())
    assert class_order(str(tmp_path / "order.txt"), "x", ["ant", "bee", "sea lion"], 0) == (2, 0, 1)


@pytest.mark.parametrize(
    ("text", "cause"), [("1 2 3", "unknown: 3"), ("0 0 1", "repeated: 0"), ("ant", "missing: bee")]
)
def test_a_bad_order_file_is_refused(tmp_path, text, cause):
    (tmp_path / "order.txt").write_text(text)
    with pytest.raises(HarnessError, match=cause):
        class_order(str(tmp_path / "order.txt"), "x", ["ant", "bee", "cow"], 0)
