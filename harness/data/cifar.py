"""CIFAR-100, from the authors' pickles, their archive or class folders, or else downloaded."""

import io
import pickle
import socket
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from harness.data.cache import Arrays, cached
from harness.data.dataset import Dataset, Indices
from harness.data.folders import TEST_FOLDERS, published_classes, scan, some, subfolder
from harness.data.in_memory import Pixels, canonical, decode_folders, memory_dataset
from harness.errors import HarnessError

UNPACKED = "cifar-100-python"
ARCHIVE = "cifar-100-python.tar.gz"
PER_CLASS = {"train": 500, "test": 100}
OFFICIAL_FINGERPRINT = "14b5b7a533a166b2850153673a911ac31c7cb7ec234c4ee085f19ad11fd89488"
DOWNLOAD_TIMEOUT_SECONDS = 30


def open_cifar100(data_root: Path, *, smoke: bool) -> Dataset:
    classes = published_classes("cifar100_classes.txt")
    source = _find(data_root) or _download(data_root)
    if source.is_file():
        dataset = memory_dataset(classes, cached(f"cifar {source}", [source], lambda: _read_archive(source)))
    elif _has_pickles(source):
        pickles = [source / split for split in PER_CLASS]
        dataset = memory_dataset(classes, cached(f"cifar {source}", pickles, lambda: _read_pickles(pickles)))
    else:
        folders = scan(source)
        _check_classes(source, set(folders.classes), set(classes))
        _check_counts(source, classes, folders.train.labels, folders.test.labels, smoke)  # Before the slow part.
        dataset = replace(decode_folders(folders, 32), notes=folders.notes)
    if not _check_counts(source, classes, dataset.train.labels, dataset.test.labels, smoke):
        counts = f"{len(dataset.train.labels):,} training and {len(dataset.test.labels):,} test images"
        return replace(dataset, notes=(*dataset.notes, f"Not the official CIFAR-100: {counts}."))
    if dataset.fingerprint != OFFICIAL_FINGERPRINT:
        return replace(dataset, notes=(*dataset.notes, "Not the official CIFAR-100: some pixels or labels differ."))
    return dataset


def _has_pickles(folder: Path) -> bool:
    return all((folder / name).is_file() for name in PER_CLASS)


def _find(data_root: Path) -> Path | None:
    if data_root.is_file():
        return data_root
    for folder in filter(None, (subfolder(data_root, "cifar100"), data_root)):
        for unpacked in (folder / UNPACKED / UNPACKED, folder / UNPACKED, folder):
            if _has_pickles(unpacked):
                return unpacked
        for archive in (folder / ARCHIVE, folder / ARCHIVE.removesuffix(".gz")):  # Safari takes the gzip off.
            if archive.is_file():
                return archive
        if any(subfolder(folder, split) for split in ("train", *TEST_FOLDERS)):
            return folder
        if (unpacked := folder if folder.name == UNPACKED else folder / UNPACKED).is_dir():
            raise HarnessError(
                f"{unpacked} is incomplete: it needs the files train and test. Restore them, or move the folder away "
                "to download CIFAR-100."
            )
    return None


def _check_classes(source: Path, found: set[str], official: set[str]) -> None:
    faults = [
        f"{verb} {some(names)}" for verb, names in (("lacks", official - found), ("has", found - official)) if names
    ]
    if faults:
        raise HarnessError(
            f"{source} is not CIFAR-100: it {', and it '.join(faults)}. Give --data a complete copy, "
            "or name this folder as the dataset of a protocol file."
        )


def _check_counts(source: Path, classes: tuple[str, ...], train: Indices, test: Indices, smoke: bool) -> bool:
    """Whether every class has its official number of images. Only a smoke run may go on without."""
    complete = True
    for (split, official), labels in zip(PER_CLASS.items(), (train, test), strict=True):
        counts = np.bincount(labels, minlength=len(classes))
        wrong = [f"{name} has {count}" for name, count in zip(classes, counts, strict=True) if count != official]
        if wrong and not (smoke and counts.all()):
            raise HarnessError(
                f"CIFAR-100 in {source} is incomplete or altered: each class needs {official} {split} images, but "
                f"{some(wrong, 3)}. Restore it, or move it away to download it. Only --scale smoke takes a part of it, "
                "with at least one image of each class."
            )
        complete &= not wrong
    return complete


class _ArraysOnly(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and calls nothing else that a pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("._core.", ".core."), name) not in {
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("numpy.core.multiarray", "_reconstruct"),
            ("numpy.core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _unpickle(file: IO[bytes]) -> tuple[Pixels, Indices]:
    with warnings.catch_warnings(action="ignore"):  # NumPy objects to how Python 2 wrote these files.
        saved = _ArraysOnly(file, encoding="bytes").load()
    saved = {key.decode() if isinstance(key, bytes) else key: value for key, value in saved.items()}
    labels = np.array(saved["fine_labels"], dtype=np.int64)
    if saved["data"].dtype != np.uint8 or labels.min() < 0 or labels.max() >= 100:
        raise ValueError("its pixels or labels are out of range")
    return saved["data"].reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1), labels


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = str(error).partition("\n")[0]
        raise HarnessError(
            f"{path} is damaged, or is not CIFAR-100 ({reason}). Replace that copy, or move it away to download one."
        ) from error


def _read_pickles(paths: list[Path]) -> Arrays:
    splits = []
    for path in paths:
        with _reading(path), path.open("rb") as file:
            splits.append(_unpickle(file))
    return canonical(*splits)


def _read_archive(path: Path) -> Arrays:
    splits = {}
    with _reading(path), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in PER_CLASS and (file := archive.extractfile(member)):
                splits[name] = _unpickle(file)
        while archive.fileobj.read(1 << 20):  # gzip compares its checksum on reaching the end.
            pass
        if missing := PER_CLASS.keys() - splits.keys():
            raise ValueError(f"it holds no file named {some(missing)}")
    return canonical(splits["train"], splits["test"])


def _download(data_root: Path) -> Path:
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import download_url

    folder = data_root if data_root.name == "cifar100" else data_root / "cifar100"
    print(f"Downloading CIFAR-100 (169 MB) to {folder}", file=sys.stderr)
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torchvision sets none, and a firewall may never answer.
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".download-", dir=folder) as partial,
            redirect_stderr(sys.stderr if sys.stderr.isatty() else io.StringIO()),
        ):
            download_url(CIFAR100.url, partial, ARCHIVE, CIFAR100.tgz_md5)
            return Path(partial, ARCHIVE).replace(folder / ARCHIVE)
    except (OSError, RuntimeError, HTTPException) as error:
        raise HarnessError(
            f"CIFAR-100 is not in {data_root}, and the download failed ({error}). Fetch {CIFAR100.url} on a machine "
            f"that is online and put it in {folder}, or give --data a folder that holds it, {UNPACKED}/, "
            "or train/ and test/ class folders."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
