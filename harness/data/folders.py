"""Finds the classes and image files of a train/ and test/ folder, among whatever else has gathered there."""

import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from harness.data.dataset import Indices
from harness.errors import HarnessError

# Formats that Pillow cannot read are listed too, so that such a photo is refused rather than left out.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jp2"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".heic", ".heif", ".jxl"),
)
SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
TEST_FOLDERS = ("test", "val", "valid", "validation")


@dataclass(frozen=True)
class Listing:
    """One split's files, by label and then by name."""

    folder: Path
    names: list[str]
    """Relative to `folder`, with forward slashes."""
    labels: Indices

    def paths(self) -> Iterator[str]:
        folder = str(self.folder)
        return (f"{folder}/{name}" for name in self.names)


@dataclass(frozen=True)
class ClassFolders:
    root: Path
    classes: tuple[str, ...]
    train: Listing
    test: Listing
    notes: tuple[str, ...]


def composed(name: str) -> str:
    """One spelling for a name, whether macOS or another system wrote its accents."""
    return unicodedata.normalize("NFC", name)


def some(names: Collection[str], limit: int = 10) -> str:
    """Names for a message."""
    shown = ", ".join(sorted(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def published_classes(file: str) -> tuple[str, ...]:
    return tuple(files("harness.protocols").joinpath(file).read_text(encoding="utf-8").split())


def entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """What a folder holds, less what is hidden and what systems and editors keep for themselves."""
    with os.scandir(folder) as found:
        yield from (entry for entry in found if entry.name[0] != "." and entry.name not in SYSTEM_FOLDERS)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def subfolder(parent: Path, name: str) -> Path | None:
    """The folder of that lower-case name, however its owner spells it: CIFAR-100 for cifar100, Train for train."""
    if (parent / name).is_dir():
        return parent / name
    if not parent.is_dir():
        return None
    alike = [e.path for e in entries(parent) if "".join(filter(str.isalnum, e.name.lower())) == name and e.is_dir()]
    return Path(min(alike)) if alike else None


def scan(root: Path) -> ClassFolders:
    if not root.is_dir():
        problem = "is a file (unpack it if it is an archive)" if root.exists() else "does not exist"
        raise HarnessError(f"The dataset {root} {problem}. Name a folder with train/ and test/ class folders.")
    train_folder, train = _split_folder(root, ["train"])
    test_folder, test = _split_folder(root, TEST_FOLDERS)
    for folder, own, other in ((test_folder, test, train), (train_folder, train, test)):
        if missing := other.keys() - own.keys():
            raise HarnessError(
                f"{folder} has no folder for {some(missing)}. {train_folder.name}/ and {test_folder.name}/ "
                "need the same classes: add, rename or remove those folders."
            )
    classes = tuple(sorted(train))
    notes = tuple(
        f"Images in {folder.name}/ that lie in no class folder are left out: {some(loose, 3)}."
        for folder in (train_folder, test_folder)
        if (loose := [entry.name for entry in entries(folder) if is_image(entry.name) and not entry.is_dir()])
    )
    return ClassFolders(root, classes, _listing(train_folder, train), _listing(test_folder, test), notes)


def _split_folder(root: Path, names: Sequence[str]) -> tuple[Path, dict[str, str]]:
    """The first of `names` that has class folders (a competition's test/ is often flat), and those by class."""
    for name in names:
        if (folder := subfolder(root, name)) and (classes := _class_folders(folder)):
            return folder, classes
    wanted = " or ".join(f"{name}/" for name in names[:2])
    raise HarnessError(
        f"{root} has no {wanted} with class folders. Lay the images out as train/CLASS/IMAGE and test/CLASS/IMAGE."
    )


def _class_folders(folder: Path) -> dict[str, str]:
    found: dict[str, str] = {}
    for entry in entries(folder):
        if entry.is_dir():
            if found.setdefault(composed(entry.name), entry.name) != entry.name:
                raise HarnessError(f"{folder} has two folders named {entry.name}, encoded differently. Merge them.")
        elif not is_image(entry.name):
            _refuse_broken_link(entry)
    return found


def _listing(folder: Path, class_folders: dict[str, str]) -> Listing:
    by_class = {
        name: sorted(_images_under(folder / on_disk, on_disk, frozenset({folder.resolve()})), key=composed)
        for name, on_disk in sorted(class_folders.items())
    }
    if empty := [name for name, images in by_class.items() if not images]:
        raise HarnessError(f"{folder} has no images of {some(empty)}. Add some, or remove the class from both splits.")
    labels = np.repeat(np.arange(len(by_class), dtype=np.int64), [len(images) for images in by_class.values()])
    return Listing(folder, [name for images in by_class.values() for name in images], labels)


def _images_under(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
    target = folder.resolve()
    if any(parent.is_relative_to(target) for parent in above):
        raise HarnessError(f"The link {folder} leads back to a folder that holds it. Remove the link.")
    for entry in entries(folder):
        if entry.is_dir():
            yield from _images_under(Path(entry.path), f"{prefix}/{entry.name}", above | {target})
        else:
            _refuse_broken_link(entry)
            if is_image(entry.name):
                yield f"{prefix}/{entry.name}"


def _refuse_broken_link(entry: os.DirEntry[str]) -> None:
    """It may stand for a whole class, on a disk that is not mounted."""
    if entry.is_symlink() and not entry.is_file():
        raise HarnessError(f"The link {entry.path} leads nowhere. Restore its target, or remove the link.")
