"""Tiny generated datasets, in the layouts that real ones have. Each class has its own pattern, so it can be learnt."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from harness.data.folders import published_classes

IMAGENET_LAYOUTS = ("folders", "kaggle", "kaggle_sorted", "devkit", "devkit_archive")


def class_image(label, index, size=32, split="train"):
    """uint8 pixels, `size` square or (width, height): the class's tint and mirror-symmetric blocks, plus noise."""
    width, height = (size, size) if isinstance(size, int) else size
    own = np.random.default_rng(label)
    half = own.integers(30, 130, 3) + own.integers(0, 96, (2, 2, 3))
    blocks = np.concatenate([half, half[:, ::-1]], axis=1)
    pattern = blocks[np.arange(height) * 2 // height][:, np.arange(width) * 4 // width]
    noise = np.random.default_rng([label, index, split == "train"]).integers(-20, 21, pattern.shape)
    return (pattern + noise).astype(np.uint8)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_folder(path, classes=4, train=4, test=2, size=32, *, suffix=".png", test_folder="test"):
    """Writes and returns `path`, with train/ and test/ class folders. `classes` is a count or the names."""
    path = Path(path)
    names = [f"class{label:03}" for label in range(classes)] if isinstance(classes, int) else classes
    for folder, count in (("train", train), (test_folder, test)):
        for label, name in enumerate(names):
            for index in range(count):
                save_image(path / folder / name / f"{index:03}{suffix}", class_image(label, index, size, folder))
    return path


def write_cifar100(root, train=4, test=2):
    """Writes root/cifar100/{train,test}/CLASS/*.png and returns `root`, which is what --data takes."""
    write_folder(Path(root) / "cifar100", published_classes("cifar100_classes.txt"), train, test, 32)
    return Path(root)


def imagenet_wnids(classes):
    """ImageNet-100's real classes, then made-up ones that sort after them."""
    return [*published_classes("imagenet100_wnids.txt"), *(f"n02{label:06}" for label in range(100, classes))][:classes]


def write_imagenet(root, layout="folders", classes=100, train=2, test=1, size=(40, 32)):
    """Writes root/imagenet/ in one of IMAGENET_LAYOUTS and returns `root`. All layouts hold the same images."""
    assert layout in IMAGENET_LAYOUTS
    top = Path(root) / "imagenet"
    images = top / "ILSVRC/Data/CLS-LOC" if layout.startswith("kaggle") else top
    wnids = imagenet_wnids(classes)
    for label, wnid in enumerate(wnids):
        for index in range(train):
            save_image(images / "train" / wnid / f"{wnid}_{index}.JPEG", class_image(label, index, size))
    val_labels = np.random.default_rng(0).permutation(np.repeat(np.arange(classes), test)).tolist()
    val_ids = [f"ILSVRC2012_val_{number:08}" for number in range(1, len(val_labels) + 1)]
    for index, (image_id, label) in enumerate(zip(val_ids, val_labels, strict=True)):
        folder = images / "val" / (wnids[label] if layout in ("folders", "kaggle_sorted") else "")
        save_image(folder / f"{image_id}.JPEG", class_image(label, index, size, "val"))
    if layout.startswith("kaggle"):
        rows = [f"{image_id},{wnids[label]} 1 2 30 20 \n" for image_id, label in zip(val_ids, val_labels, strict=True)]
        (top / "LOC_val_solution.csv").write_text("ImageId,PredictionString\n" + "".join(reversed(rows)))
    elif layout.startswith("devkit"):
        _write_devkit(top, wnids, val_labels, packed=layout == "devkit_archive")
    return Path(root)


def _write_devkit(top, wnids, val_labels, packed):
    """As in the real one, ids start at 1, do not follow the sorted wnids, and go on to inner nodes of WordNet."""
    from scipy.io import savemat

    ids = (np.random.default_rng(1).permutation(len(wnids)) + 1).tolist()
    synsets = [*sorted(zip(ids, wnids, strict=True)), (len(wnids) + 1, "n00001740")]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array(synsets, dtype=[("ILSVRC2012_ID", object), ("WNID", object)])[:, None]})
    truth = "".join(f"{ids[label]}\n" for label in val_labels).encode()
    contents = {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth,
    }
    if packed:
        write_tar(top / "ILSVRC2012_devkit_t12.tar.gz", contents)
        return
    for name, data in contents.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(data)


def write_tar(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
