"""ImageNet (ILSVRC-2012) and its 100-class subset, from any unpacked layout."""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from harness.data.cache import Arrays, cached
from harness.data.dataset import Dataset
from harness.data.folders import entries, is_image, published_classes, some, subfolder
from harness.data.imagenet_labels import WNID, find_label_files, read_labels
from harness.data.streamed import IMAGENET_MEAN, IMAGENET_STD, StreamedSplit, pack
from harness.errors import HarnessError

OFFICIAL_COUNTS = {100: (129_395, 5_000), 1000: (1_281_167, 50_000)}
OFFICIAL_WNIDS_SHA256 = "791ce0333040dd249d13133f90d28ef0263ffc01e5de0afd85b3e32048d7d456"
FOLDER_NAMES = ("imagenet", "imagenet1k", "ilsvrc2012", "imagenetobjectlocalizationchallenge")
KAGGLE_IMAGES = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")


def open_imagenet(data_root: Path, class_count: int, image_size: int) -> Dataset:
    train, val = _find(data_root)
    train_wnids, val_wnids = _wnid_folders(train), _wnid_folders(val)
    label_files = [] if val_wnids else find_label_files(val)
    classes = published_classes("imagenet100_wnids.txt")
    if class_count == 1000:
        classes = tuple(sorted(train_wnids))
        if len(classes) != class_count:
            absent = (val_wnids or set(read_labels(label_files).values())) - train_wnids
            named = f" It lacks {some(absent)}." if absent else ""
            raise HarnessError(
                f"ImageNet-1000 needs 1000 class folders, and {train} has {len(classes)}.{named} "
                f"{_how_to_complete(train, absent)}"
            )
    _refuse_missing(train, set(classes) - train_wnids)
    if val_wnids:
        _refuse_missing(val, set(classes) - val_wnids)

    def list_files() -> Arrays:
        if class_count == 1000:
            print(f"Listing the images in {train.parent}", file=sys.stderr)
        val_names = _in_class_folders(val, classes) if val_wnids else _in_flat_folder(val, classes, label_files)
        return _pack_lists(classes, train=(train, _in_class_folders(train, classes)), val=(val, val_names))

    # A folder's own times change when a file is added, removed or renamed, so its files need no look.
    watched = [*(train / wnid for wnid in classes), val, *label_files, *(val / w for w in classes if val_wnids)]
    lists = cached(f"imagenet {class_count} {train}", watched, list_files)
    splits = [
        StreamedSplit(folder, lists[f"{split}_names"], lists[f"{split}_spans"], lists[f"{split}_labels"], image_size)
        for split, folder in (("train", train), ("val", val))
    ]
    notes = tuple(_notes(classes, len(splits[0].labels), len(splits[1].labels)))
    fingerprint = hashlib.sha256(f"{lists['fingerprint']} {image_size}".encode()).hexdigest()
    return Dataset(tuple(classes), splits[0], splits[1], fingerprint, image_size, IMAGENET_MEAN, IMAGENET_STD, notes)


def _find(data_root: Path) -> tuple[Path, Path]:
    """The train/ and val/ folders."""
    tops = [*filter(None, (subfolder(data_root, name) for name in FOLDER_NAMES)), data_root]
    for top in tops:
        for images in (top, *(top / below for below in KAGGLE_IMAGES)):
            if (train := subfolder(images, "train")) and (val := subfolder(images, "val")):
                return train, val
    for top in tops:
        if commands := list(_unpack_commands(top)):
            raise HarnessError(
                f"ImageNet in {top} is still packed. Unpack it (elsewhere, if that disk is read-only), and keep "
                "the devkit or LOC_val_solution.csv beside it for the validation labels:\n  " + "\n  ".join(commands)
            )
    raise HarnessError(
        f"ImageNet is not in {data_root}, and cannot be downloaded without an account at image-net.org. Give --data "
        "the folder that holds its train/ and val/ (or Kaggle's ILSVRC/), or the parent of such an imagenet/ folder."
    )


def _unpack_commands(top: Path) -> Iterator[str]:
    for split in ("train", "val"):
        archive = top / f"ILSVRC2012_img_{split}.tar"
        if archive.is_file() and not subfolder(top, split):
            yield f"mkdir -p {_quote(top / split)} && tar -xf {_quote(archive)} -C {_quote(top / split)}"
            if split == "train":
                yield _unpack_classes(top / split)
    if (archive := top / "imagenet-object-localization-challenge.zip").is_file():
        yield f"unzip -q {_quote(archive)} -d {_quote(top)}"


def _unpack_classes(train: Path) -> str:
    return f'for f in {_quote(train)}/n*.tar; do mkdir -p "${{f%.tar}}" && tar -xf "$f" -C "${{f%.tar}}"; done'


def _quote(path: Path) -> str:
    return shlex.quote(str(path))


def _wnid_folders(folder: Path) -> set[str]:
    return {entry.name for entry in entries(folder) if re.fullmatch(WNID, entry.name) and entry.is_dir()}


def _refuse_missing(folder: Path, missing: Collection[str]) -> None:
    if missing:
        raise HarnessError(
            f"{folder} has no images of {len(missing)} of the protocol's classes: {some(missing, 100)}. "
            f"{_how_to_complete(folder, missing)}"
        )


def _how_to_complete(folder: Path, missing: Collection[str]) -> str:
    if any((folder / f"{wnid}.tar").is_file() for wnid in missing):
        return f"They are still packed. Unpack them:\n  {_unpack_classes(folder)}"
    return "Give --data a complete copy of ILSVRC-2012."


def _in_class_folders(folder: Path, classes: Collection[str]) -> Iterator[list[str]]:
    for wnid in tqdm(classes, unit=" classes", disable=None, delay=1, leave=False):
        yield sorted(f"{wnid}/{entry.name}" for entry in entries(folder / wnid) if is_image(entry.name))


def _in_flat_folder(folder: Path, classes: Collection[str], label_files: list[Path]) -> Iterator[list[str]]:
    labels = read_labels(label_files)
    by_class: dict[str | None, list[str]] = {}
    for name in sorted(entry.name for entry in entries(folder) if is_image(entry.name)):
        by_class.setdefault(labels.get(Path(name).stem), []).append(name)
    if unlabelled := by_class.get(None):
        raise HarnessError(
            f"{label_files[0]} has no label for {some(unlabelled, 3)} in {folder}. "
            "Restore the original label file, or remove images that are not ImageNet's."
        )
    return (by_class.get(wnid, []) for wnid in classes)


def _pack_lists(classes: Collection[str], **splits: tuple[Path, Iterator[list[str]]]) -> Arrays:
    """Takes one class's names at a time, so that 1.28 million strings never exist at once."""
    arrays: Arrays = {}
    fingerprint = hashlib.sha256()

    def names(split: str, by_class: Iterator[list[str]], counts: list[int]) -> Iterator[str]:
        for wnid, own in zip(classes, by_class, strict=True):
            bare = "/".join(name.rpartition("/")[2] for name in own)  # The same in every layout.
            fingerprint.update(os.fsencode(f"{split} {wnid} {bare}\0"))
            counts.append(len(own))
            yield from own

    for split, (folder, by_class) in splits.items():
        counts: list[int] = []
        arrays[f"{split}_names"], arrays[f"{split}_spans"] = pack(names(split, by_class, counts))
        arrays[f"{split}_labels"] = np.repeat(np.arange(len(classes), dtype=np.int64), counts)
        _refuse_missing(folder, [wnid for wnid, count in zip(classes, counts, strict=True) if not count])
    return arrays | {"fingerprint": np.array(fingerprint.hexdigest())}


def _notes(classes: Collection[str], train: int, val: int) -> Iterator[str]:
    official_train, official_val = OFFICIAL_COUNTS[len(classes)]
    if (train, val) != (official_train, official_val):
        yield (
            f"Not the official ImageNet-{len(classes)}: {train:,} training and {val:,} validation images, "
            f"instead of {official_train:,} and {official_val:,}."
        )
    if len(classes) == 1000 and hashlib.sha256(" ".join(classes).encode()).hexdigest() != OFFICIAL_WNIDS_SHA256:
        yield "Not the official ImageNet-1000: some classes are not those of ILSVRC-2012."
