"""Protocols: which dataset, how its classes arrive, and how many exemplars may be kept."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harness.errors import HarnessError, unknown

Family = Literal["digits", "cifar", "imagenet100_b0", "imagenet100_b50", "imagenet1000"]

PROTOCOLS_FOLDER = Path(str(files("harness.protocols")))
LARGEST_SMALL_IMAGE = 64
IMAGE_SIZES = range(8, 1025)


class DatasetFacts(NamedTuple):
    classes: int
    image_size: int
    train_images: int
    test_images: int


DATASETS = {
    "digits": DatasetFacts(10, 8, 1_442, 355),
    "cifar100": DatasetFacts(100, 32, 50_000, 10_000),
    "imagenet100": DatasetFacts(100, 224, 129_395, 5_000),
    "imagenet1000": DatasetFacts(1000, 224, 1_281_167, 50_000),
}


@dataclass(frozen=True)
class Protocol:
    name: str
    dataset: str | Path
    """A built-in dataset's name, or the absolute path of a folder of images."""
    base: int
    increment: int
    memory: int | None
    memory_per_class: int | None
    image_size: int

    @property
    def family(self) -> Family:
        """Which of the published recipes applies."""
        if self.dataset == "digits":
            return "digits"
        if self.dataset == "imagenet1000":
            return "imagenet1000"
        if self.dataset == "imagenet100" and self.base > self.increment:
            return "imagenet100_b50"
        return "cifar" if self.image_size <= LARGEST_SMALL_IMAGE else "imagenet100_b0"

    @property
    def default_seeds(self) -> int:
        return 1 if self.dataset in ("imagenet100", "imagenet1000") else 3

    def tasks(self, classes: int) -> tuple[int, ...]:
        """The number of new classes in each step. The last step takes what is left."""
        if self.base > classes:
            raise HarnessError(f"Protocol {self.name}: base is {self.base}, but the dataset has {classes} classes.")
        if self.quota(classes) == 0:
            raise HarnessError(
                f"Protocol {self.name}: a memory of {self.memory} cannot hold one image of each of {classes} classes."
            )
        later = range(self.base, classes, self.increment)
        return (self.base, *(min(self.increment, classes - seen) for seen in later))

    def quota(self, seen_classes: int) -> int:
        """Exemplars allowed per class."""
        return self.memory_per_class or (self.memory or 0) // seen_classes


def builtin_ids() -> list[str]:
    def natural(name: str) -> list[str]:
        return [part.zfill(6) for part in re.split(r"(\d+)", name)]

    return sorted((path.stem for path in PROTOCOLS_FOLDER.glob("*.toml")), key=natural)


def find_protocols(texts: Iterable[str]) -> list[Protocol]:
    """The protocols named by ids, globs over ids, and file paths."""
    found: dict[str, Protocol] = {}
    for text in texts:
        for match in [name for name in builtin_ids() if fnmatchcase(name, text)] or [text]:
            protocol = load_protocol(match)
            if found.setdefault(protocol.name, protocol) != protocol:
                raise HarnessError(f"Two different protocol files are named {protocol.name!r}. Rename one.")
    return list(found.values())


def load_protocol(text: str) -> Protocol:
    if text in builtin_ids():
        return _read(PROTOCOLS_FOLDER / f"{text}.toml")
    path = Path(text).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise HarnessError(f"Protocol file {text} does not exist.")
        raise unknown("protocol", text, builtin_ids())
    protocol = _read(path)
    if protocol.name in builtin_ids() and protocol != load_protocol(protocol.name):
        raise HarnessError(f"{text} has the name of a built-in protocol but other contents. Rename the file.")
    return protocol


def _read(path: Path) -> Protocol:
    try:
        return _from_fields(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise HarnessError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise HarnessError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, and single ones if it has backslashes."
        ) from error
    except HarnessError as error:
        raise HarnessError(f"{path}: {error}") from error


def _from_fields(path: Path, fields: dict[str, Any]) -> Protocol:
    numbers = ("base", "increment", "memory", "memory_per_class", "image_size")
    for key, value in fields.items():
        if key not in ("dataset", *numbers):
            raise unknown("key", key, ("dataset", *numbers))
        if key in numbers and (type(value) is not int or value < 1):
            hint = " For a B0 protocol, base equals increment." if (key, value) == ("base", 0) else ""
            raise HarnessError(f"{key} must be a whole number of 1 or more, without quotes, not {value!r}.{hint}")
    for key in ("dataset", "base", "increment"):
        if key not in fields:
            raise HarnessError(f"{key} is missing.")
    if ("memory" in fields) == ("memory_per_class" in fields):
        raise HarnessError("give either memory (in total) or memory_per_class.")
    dataset, image_size = _dataset(fields["dataset"], fields.get("image_size"), path.parent)
    return Protocol(
        name=path.stem,
        dataset=dataset,
        base=fields["base"],
        increment=fields["increment"],
        memory=fields.get("memory"),
        memory_per_class=fields.get("memory_per_class"),
        image_size=image_size,
    )


def _dataset(name: object, image_size: int | None, beside: Path) -> tuple[str | Path, int]:
    if not isinstance(name, str) or not name:
        raise HarnessError(f"dataset must be a name or a folder in quotes, not {name!r}.")
    if name in DATASETS:
        native = DATASETS[name].image_size
        if image_size not in (None, native):
            raise HarnessError(f"image_size is for folders only; {name} is always {native} pixels.")
        return name, native
    folder = (beside / Path(name).expanduser()).resolve()
    if not folder.is_dir():
        raise HarnessError(f"dataset {name!r} is not one of {', '.join(DATASETS)}, and there is no folder {folder}.")
    if image_size is not None and image_size not in IMAGE_SIZES:
        raise HarnessError(f"image_size must be from {IMAGE_SIZES[0]} to {IMAGE_SIZES[-1]}, not {image_size}.")
    return folder, image_size or 32
