"""The labels of a flat ImageNet val/ folder, from Kaggle's CSV or the ILSVRC-2012 devkit."""

import io
import re
import tarfile
from pathlib import Path

from harness.errors import HarnessError

WNID = r"n\d{8}"
KAGGLE_CSV = "LOC_val_solution.csv"
DEVKIT = "ILSVRC2012_devkit_t12"
DEVKIT_FILES = (f"{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt", f"{DEVKIT}/data/meta.mat")


def find_label_files(val: Path) -> list[Path]:
    for folder in val.parents[:4]:  # Kaggle's CSV lies beside ILSVRC/Data/CLS-LOC/val.
        for names in ([KAGGLE_CSV], DEVKIT_FILES, [f"{DEVKIT}.tar.gz"]):
            if all((folder / name).is_file() for name in names):
                return [folder / name for name in names]
    raise HarnessError(
        f"{val} has no class folders (named like n01440764), and no labels lie beside it. "
        f"Put Kaggle's {KAGGLE_CSV} or {DEVKIT}.tar.gz in {val.parent}."
    )


def read_labels(label_files: list[Path]) -> dict[str, str]:
    """Each validation image's wnid, by its file name without the suffix."""
    first = label_files[0]
    if first.name == KAGGLE_CSV:
        # A row is the image, then a wnid and a box for each object. Its header and boxes are often edited.
        text = first.read_text(encoding="utf-8-sig", errors="replace")
        return dict(re.findall(rf"(ILSVRC2012_val_\d{{8}})(?:\.\w+)?\W+({WNID})", text))
    try:
        if len(label_files) == len(DEVKIT_FILES):
            return _devkit_labels(*(path.read_bytes() for path in label_files))
        with tarfile.open(first) as archive:
            return _devkit_labels(*((archive.extractfile(name) or io.BytesIO()).read() for name in DEVKIT_FILES))
    except Exception as error:  # scipy and tarfile each have several errors for a damaged file.
        raise HarnessError(f"Cannot read the devkit's labels in {first} ({error!r}). Restore the devkit.") from error


def _devkit_labels(ground_truth: bytes, meta: bytes) -> dict[str, str]:
    """Line N labels image N, with an id that starts at 1 and does not follow the sorted wnids."""
    from scipy.io import loadmat

    synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]  # type: ignore[arg-type]
    wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in synsets}
    return {f"ILSVRC2012_val_{number:08}": wnids[int(line)] for number, line in enumerate(ground_truth.split(), 1)}
