"""A user's own folder of small images, as people really keep one."""

import os
import shutil
import subprocess
import sys
import unicodedata

import numpy as np
import pytest
import torch
from fake_data import class_image, save_image, write_folder
from PIL import Image

from harness.data import cache, in_memory
from harness.data.sources import open_dataset, read_image
from harness.errors import HarnessError


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "my pets", ["cat", "dog", "émeu"], train=3, test=2, size=16)


@pytest.fixture
def decoded(monkeypatch):
    """The paths decoded so far."""
    paths, decode = [], in_memory.decode_small
    monkeypatch.setattr(in_memory, "decode_small", lambda path, size: paths.append(path) or decode(path, size))
    return paths


def load(folder, size=16):
    return open_dataset(folder, None, image_size=size, smoke=False)


def contents(dataset):
    splits = [(s.labels.tolist(), s.load(np.arange(len(s.labels))).tolist()) for s in (dataset.train, dataset.test)]
    return dataset.classes, dataset.fingerprint, dataset.notes, splits


def test_every_image_arrives_with_its_label(folder):
    dataset = load(folder)
    assert dataset.classes == ("cat", "dog", "émeu")
    for name, split, count in (("train", dataset.train, 3), ("test", dataset.test, 2)):
        images = split.load(np.arange(3 * count))
        assert images.dtype == torch.uint8
        assert images.is_contiguous(memory_format=torch.channels_last)
        got = {(y, x.permute(1, 2, 0).numpy().tobytes()) for x, y in zip(images, split.labels, strict=True)}
        assert got == {(y, class_image(y, i, 16, name).tobytes()) for y in range(3) for i in range(count)}


def test_subsets_follow_their_indices_and_loads_are_copies(folder):
    train = load(folder).train
    part = train.subset(np.array([7, 0, 4])).to(torch.device("cpu"))
    assert part.labels.tolist() == [2, 0, 1]
    assert torch.equal(part.load(np.array([2, 0])), train.load(np.array([4, 7])))
    train.load(np.arange(9)).zero_()
    assert train.load(np.arange(9)).any()
    assert train.load(np.arange(0)).shape == (0, 3, 16, 16)


def test_clutter_names_and_links_change_nothing(folder, tmp_path):
    clean = contents(load(folder))
    for name in (".DS_Store", "._000.png", "Thumbs.db", "desktop.ini", "notes.txt", "000.png~", "__MACOSX/x.png"):
        for place in ("", "train", "test/cat"):
            (folder / place / name).parent.mkdir(exist_ok=True)
            (folder / place / name).write_bytes(b"not an image")
    for place in ("train", "train/dog"):
        save_image(folder / place / ".ipynb_checkpoints/000-checkpoint.png", class_image(9, 0))
    cat = folder / "train/cat"
    (cat / "000.png").rename(cat / "z copy (1).PNG")
    (cat / "2024/album.jpg").mkdir(parents=True)
    (cat / "001.png").rename(cat / "2024/album.jpg/really a png.JPEG")
    (cat / "002.png").symlink_to((cat / "002.png").rename(tmp_path / "elsewhere.png"))
    (folder / "train/dog").symlink_to((folder / "train/dog").rename(tmp_path / "dogs"))
    (folder / "test/émeu").rename(folder / "test" / unicodedata.normalize("NFD", "émeu"))
    (folder / "test").rename(folder / "Val")
    save_image(folder / "test/unlabelled.png", class_image(9, 0))
    assert contents(load(folder)) == clean


def test_an_image_outside_every_class_is_noted(folder):
    save_image(folder / "train/stray.png", class_image(0, 9))
    assert "stray.png" in load(folder).notes[0]


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize("size", [16, 96])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda f: shutil.rmtree(f / "train"), "no train/"),
        (lambda f: shutil.rmtree(f / "test"), "no test/ or val/"),
        (lambda f: shutil.rmtree(f / "test/dog"), "test has no folder for dog"),
        (lambda f: shutil.rmtree(f / "train/dog"), "train has no folder for dog"),
        (lambda f: empty(f / "test/dog"), "test has no images of dog"),
        (lambda f: (f / "train/fox").symlink_to(f / "unmounted"), "fox leads nowhere"),
        (lambda f: (f / "train/cat/9.png").symlink_to(f / "gone.png"), "9.png leads nowhere"),
        (lambda f: (f / "train/cat/again").symlink_to(f / "train/cat"), "again leads back"),
        (lambda f: (f / "train/cat/up").symlink_to(f), "up leads back"),
    ],
)
def test_a_wrong_folder_is_refused_with_its_cause(folder, spoil, message, size):
    spoil(folder)
    with pytest.raises(HarnessError, match=message):
        load(folder, size)


@pytest.mark.parametrize("name", ["cut.png", "cut.jpg", "empty.jpg", "photo.heic"])
def test_an_unreadable_image_is_refused_by_its_path(folder, name):
    path = folder / "test/dog" / name
    if name.startswith("cut"):
        save_image(path, class_image(0, 0, 64))
        path.write_bytes(path.read_bytes()[:-300])
    else:
        path.write_bytes(b"" if name == "empty.jpg" else b"\0\0\0\x18ftypheic")
    with pytest.raises(HarnessError) as error:
        load(folder)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("size", [16, 96])
@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.jpg", Image.new("L", (20, 30), 90), (90, 90, 90)),
        ("bits.png", Image.new("1", (20, 30), 1), (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (20, 30), (0, 255, 255, 0)), (255, 0, 0)),
        ("palette.gif", Image.new("RGB", (20, 30), (9, 99, 199)).quantize(), (9, 99, 199)),
        ("opaque.png", Image.new("RGBA", (20, 30), (9, 99, 199, 255)), (9, 99, 199)),
        ("clear.png", Image.new("RGBA", (20, 30), (0, 0, 0, 0)), (255, 255, 255)),
        ("half.png", Image.new("LA", (20, 30), (0, 128)), (127, 127, 127)),
        ("deep.png", Image.new("I;16", (20, 30), 90 * 257), (90, 90, 90)),
        ("deep.tiff", Image.new("I;16", (20, 30), 90 * 257), (90, 90, 90)),
        ("dot.png", Image.new("RGB", (1, 1), (9, 99, 199)), (9, 99, 199)),
    ],
)
def test_every_colour_mode_looks_as_in_a_viewer(tmp_path, name, image, colour, size):
    image.save(tmp_path / name)
    pixels = read_image(tmp_path / name, size)
    assert pixels.shape == (3, size, size)
    assert (pixels.int() - torch.tensor(colour)[:, None, None]).abs().max() <= 1


def test_floating_point_pixels_are_refused(tmp_path):
    Image.new("F", (8, 8), 0.5).save(tmp_path / "x.tiff")
    with pytest.raises(HarnessError, match="no fixed range"):
        read_image(tmp_path / "x.tiff", 8)


@pytest.mark.parametrize("size", [16, 96])
@pytest.mark.parametrize("suffix", [".png", ".tiff", ".jpg"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, size, suffix):
    upright = Image.fromarray(class_image(0, 0, (32, 48)))
    upright.save(tmp_path / "upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    lossless = {"quality": 100, "subsampling": 0} if suffix == ".jpg" else {}
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"sideways{suffix}", exif=exif, **lossless)
    difference = read_image(tmp_path / f"sideways{suffix}", size).int() - read_image(tmp_path / "upright.png", size)
    assert difference.abs().max() <= (6 if suffix == ".jpg" else 0)


def test_broken_metadata_does_not_hide_the_pixels(tmp_path):
    Image.new("L", (8, 8), 90).save(tmp_path / "x.jpg", exif=b"Exif\0\0nonsense")
    assert read_image(tmp_path / "x.jpg", 8).unique().tolist() == [90]


def test_other_sizes_give_their_central_square_as_read_image_does(folder):
    pixels = np.zeros((32, 96, 3), np.uint8)
    pixels[:, 24:72] = 200
    empty(folder / "test/cat")
    save_image(folder / "test/cat/wide.png", pixels)
    image = load(folder).test.load(np.array([0]))[0]
    assert image.unique().tolist() == [200]
    assert torch.equal(image, read_image(folder / "test/cat/wide.png", 16))


def test_a_second_call_decodes_nothing_and_the_dataset_is_not_written_to(folder, decoded):
    files = sorted(folder.rglob("*"))
    assert contents(load(folder)) == contents(load(folder))
    assert len(decoded) == 15
    assert sorted(folder.rglob("*")) == files
    assert load(folder, 8).train.load(np.arange(1)).shape == (1, 3, 8, 8)


def edit_keeping_size_and_time(folder):
    path = folder / "train/cat/extra.bmp"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        save_image(path, class_image(0, 51, 16))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize(
    "change",
    [
        edit_keeping_size_and_time,
        lambda f: save_image(f / "test/dog/new.png", class_image(1, 9, 16)),
        lambda f: (f / "train/dog/000.png").unlink(),
        lambda f: (f / "train/cat/extra.bmp").rename(f / "train/dog/!.bmp"),
        lambda f: (f / "train/émeu/002.png").rename(f / "test/émeu/!.png"),
    ],
)
def test_any_change_to_the_images_is_noticed(folder, tmp_path, change):
    save_image(folder / "train/cat/extra.bmp", class_image(0, 50, 16))
    before = load(folder).fingerprint
    change(folder)
    assert load(folder).fingerprint != before
    assert len(list((tmp_path / "cache").rglob("*.npz"))) == 1
    assert contents(load(folder)) == contents(load(shutil.copytree(folder, tmp_path / "copy")))


def test_files_that_may_still_be_changing_are_not_cached(folder, decoded, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    load(folder)
    load(folder)
    assert len(decoded) == 30


def test_a_damaged_cache_costs_only_time(folder, tmp_path):
    clean = contents(load(folder))
    (entry,) = (tmp_path / "cache").rglob("*.npz")
    sound = entry.read_bytes()
    places = [*range(0, len(sound), 397), *range(len(sound) - 500, len(sound), 13)]
    flipped = [sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in places]
    for damaged in (b"", sound[: len(sound) // 2], sound.replace(b"(9, 16", b"(1, 16"), *flipped):
        assert damaged != sound
        entry.write_bytes(damaged)
        assert contents(load(folder)) == clean


def test_a_cache_that_cannot_be_written_costs_only_time(folder, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert len(load(folder).train.labels) == 9


def test_digits_are_split_by_class_and_normalised_by_their_training_images():
    digits = open_dataset("digits", None, image_size=32, smoke=False)
    train, test = np.bincount(digits.train.labels), np.bincount(digits.test.labels)
    assert (train.sum(), test.sum(), digits.image_size) == (1442, 355, 8)
    assert np.array_equal(test, (train + test) // 5)
    pixels = digits.train.load(np.arange(1442)) / 255
    assert pixels.shape == (1442, 3, 8, 8)
    assert pixels.max() == 1
    assert digits.mean == pytest.approx([pixels.mean().item()] * 3, abs=1e-4)
    assert digits.std == pytest.approx([pixels.std().item()] * 3, abs=1e-4)
    assert digits.fingerprint.startswith("5b055214e57100bb"), "stored results belong to this split"


def test_a_job_imports_no_heavy_library_to_open_its_data(folder):
    open_dataset("digits", None, image_size=8, smoke=False)
    code = (
        "import sys, pathlib; from harness.data.sources import open_dataset\n"
        "for name in ('digits', pathlib.Path(sys.argv[1])): open_dataset(name, None, image_size=16, smoke=False)\n"
        "assert not {'sklearn', 'scipy', 'torchvision'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, folder]).returncode == 0


def test_a_misspelt_dataset_gets_the_nearest_name():
    with pytest.raises(HarnessError, match="cifar100"):
        load("cifar-100")
