"""CIFAR-100 in each form that users have, and its download, from a server on the loopback address."""

import hashlib
import io
import os
import pickle
import shutil
import socket
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from fake_data import class_image, write_cifar100, write_tar
from torchvision.datasets import CIFAR100

from harness.data import cache, cifar
from harness.data.sources import open_dataset
from harness.errors import HarnessError


class Python2Pickler(pickle._Pickler):
    """Writes text and bytes alike as Python 2's str, as the authors' files have them."""

    def save(self, value, save_persistent_id=True):
        if not isinstance(value, str | bytes):
            return super().save(value, save_persistent_id)
        data = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)


def pickled(split, per_class):
    images = [(label, index) for index in range(per_class) for label in reversed(range(100))]
    data = np.stack([class_image(label, index, 32, split).transpose(2, 0, 1).ravel() for label, index in images])
    file = io.BytesIO()
    Python2Pickler(file, 2).dump({"data": data, "fine_labels": [label for label, _ in images]})
    return file.getvalue().replace(b"numpy._core", b"numpy.core")


PICKLES = {"cifar-100-python/train": pickled("train", 2), "cifar-100-python/test": pickled("test", 1)}


def write_pickles(folder, pickles=PICKLES):
    (folder / "cifar-100-python").mkdir(parents=True)
    for name, data in pickles.items():
        (folder / name).write_bytes(data)
    return folder / "cifar-100-python"


def write_archive(folder, name=cifar.ARCHIVE):
    return write_tar(folder / name, PICKLES)


def load(root, smoke=True):
    return open_dataset("cifar100", root, image_size=32, smoke=smoke)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """A cache of the test's own, and a download address where nothing listens."""
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{reserved.getsockname()[1]}/{cifar.ARCHIVE}")
        yield reserved


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The archive that the download address now serves."""
    archive = write_archive(tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
        yield archive
        server.shutdown()


@pytest.fixture(scope="module")
def class_folders(tmp_path_factory):
    return write_cifar100(tmp_path_factory.mktemp("folders"), train=2, test=1)


@pytest.fixture
def root(class_folders, tmp_path):
    return shutil.copytree(class_folders, tmp_path / "data")


@pytest.mark.parametrize(
    "write",
    [
        write_pickles,
        write_archive,
        partial(write_archive, name="cifar-100-python.tar"),
        lambda folder: write_cifar100(folder, 2, 1) / "cifar100",
    ],
)
@pytest.mark.parametrize("below", ["", "cifar100", "CIFAR-100"])
def test_every_form_gives_the_same_data_from_itself_or_its_parent(class_folders, tmp_path, write, below):
    expected, data = load(class_folders), tmp_path / "data"
    source = write(tmp_path / "made")
    if source.name == "cifar100" and below:
        data.mkdir()
        source = source.rename(data / below)
    else:
        (data / below).mkdir(parents=True)
        source = source.rename(data / below / source.name)
    files = sorted(data.rglob("*"))
    for named in (data, source.parent, source):
        dataset = load(named)
        assert (dataset.fingerprint, dataset.classes) == (expected.fingerprint, expected.classes)
        assert np.array_equal(dataset.train.labels, expected.train.labels)
        assert torch.equal(dataset.train.load(np.arange(200)), expected.train.load(np.arange(200)))
    assert sorted(data.rglob("*")) == files


def test_classes_and_normalisation_are_the_published_ones(root):
    dataset = load(root)
    assert [dataset.classes[label] for label in (0, 52, 87, 99)] == ["apple", "oak_tree", "television", "worm"]
    assert (dataset.mean, dataset.std) == ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761))


def test_an_incomplete_copy_serves_only_a_smoke_run(root, tmp_path):
    for source in (root, write_pickles(tmp_path / "pickles")):
        assert load(source).notes == ("Not the official CIFAR-100: 200 training and 100 test images.",)
        with pytest.raises(HarnessError, match=r"incomplete.*500 train images.*apple has 2.*--scale smoke"):
            load(source, smoke=False)


def test_a_complete_copy_is_noted_only_if_its_pixels_differ(root, monkeypatch):
    monkeypatch.setattr(cifar, "PER_CLASS", {"train": 2, "test": 1})
    dataset = load(root, smoke=False)
    assert "pixels or labels differ" in dataset.notes[0]
    monkeypatch.setattr(cifar, "OFFICIAL_FINGERPRINT", dataset.fingerprint)
    assert load(root, smoke=False).notes == ()
    shutil.copy(root / "cifar100/test/bee/000.png", root / "cifar100/test/bee/000 copy.png")
    with pytest.raises(HarnessError, match="bee has 2"):
        load(root, smoke=False)


def test_even_a_smoke_run_needs_every_class(root):
    for split in ("train", "test"):
        (root / "cifar100" / split / "bee").rename(root / "cifar100" / split / "wasp")
    with pytest.raises(HarnessError, match="lacks bee, and it has wasp"):
        load(root)


@pytest.mark.parametrize("spoil", [lambda data: data[: len(data) // 2], lambda data: b"<html>", lambda data: b""])
def test_a_damaged_archive_or_pickle_is_refused_by_its_path(tmp_path, spoil):
    for path in (write_archive(tmp_path / "a"), write_pickles(tmp_path / "b") / "test"):
        path.write_bytes(spoil(path.read_bytes()))
        with pytest.raises(HarnessError, match="damaged") as error:
            load(path.parent)
        assert str(path) in str(error.value)


def test_a_half_unpacked_copy_is_refused_unless_its_archive_is_there(tmp_path):
    (write_pickles(tmp_path) / "test").unlink()
    with pytest.raises(HarnessError, match="cifar-100-python is incomplete"):
        load(tmp_path)
    write_archive(tmp_path)
    assert len(load(tmp_path).test.labels) == 100


def test_an_archive_with_a_wrong_checksum_is_refused(tmp_path):
    path = write_archive(tmp_path)
    data = path.read_bytes()
    path.write_bytes(data[:-8] + bytes(4) + data[-4:])
    with pytest.raises(HarnessError, match="damaged"):
        load(path)


def test_a_pickle_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = write_pickles(tmp_path, PICKLES | {"cifar-100-python/train": pickle.dumps(MakesAFolder())})
    with pytest.raises(HarnessError, match="mkdir"):
        load(folder)
    assert not (tmp_path / "ran").exists()


def test_the_download_happens_once_into_the_cache_folder(served, class_folders, tmp_path):
    assert load(None).fingerprint == load(class_folders).fingerprint
    assert os.listdir(tmp_path / "cache/cifar100") == [cifar.ARCHIVE]  # noqa: PTH208
    served.unlink()
    assert len(load(None).train.labels) == 200


def test_a_broken_download_leaves_nothing_and_can_be_repeated(served, tmp_path):
    sound = served.read_bytes()
    served.write_bytes(sound[:1000])
    with pytest.raises(HarnessError, match="download failed"):
        load(tmp_path / "data")
    assert not list((tmp_path / "data/cifar100").iterdir())
    served.write_bytes(sound)
    assert len(load(tmp_path / "data").train.labels) == 200


@pytest.mark.parametrize("silent", [False, True])
def test_offline_the_message_says_what_to_put_where(tmp_path, offline, monkeypatch, silent):
    monkeypatch.setattr(cifar, "DOWNLOAD_TIMEOUT_SECONDS", 0.1)
    if silent:
        offline.listen()
    with pytest.raises(HarnessError) as error:
        load(tmp_path / "data")
    assert CIFAR100.url in str(error.value)
    assert f"put it in {tmp_path / 'data/cifar100'}" in str(error.value)
    assert socket.getdefaulttimeout() is None
