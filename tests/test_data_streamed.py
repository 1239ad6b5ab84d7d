"""ImageNet's layouts, and the crops of streamed images against torchvision's."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from fake_data import IMAGENET_LAYOUTS, class_image, imagenet_wnids, save_image, write_folder, write_imagenet, write_tar
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms.functional import pil_to_tensor

from harness.data import cache, decoding, imagenet
from harness.data.sources import open_dataset, read_image
from harness.data.streamed import DRAWS_PER_CROP, decode_large, random_box
from harness.errors import HarnessError

WNIDS = imagenet_wnids(100)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 0)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_imagenet(tmp_path_factory.mktemp("plain"))


@pytest.fixture
def top(plain, tmp_path):
    return shutil.copytree(plain / "imagenet", tmp_path / "my data/imagenet")


@pytest.fixture
def photos(tmp_path):
    return write_folder(tmp_path / "photos", 3, train=4, test=1, size=(150, 110), suffix=".jpg")


def load(root, name="imagenet100"):
    return open_dataset(name, root, image_size=72, smoke=False)


def load_folder(folder):
    return open_dataset(folder, None, image_size=72, smoke=False)


@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
def test_every_layout_gives_the_same_data_and_is_not_written_to(plain, tmp_path, layout):
    expected, root = load(plain), write_imagenet(tmp_path / "data", layout)
    files = sorted(root.rglob("*"))
    for named in (root, root / "imagenet"):
        dataset = load(named)
        assert (dataset.fingerprint, dataset.classes) == (expected.fingerprint, tuple(WNIDS))
        assert dataset.test.labels.tolist() == list(range(100))
        assert torch.equal(dataset.test.load(np.arange(100)), expected.test.load(np.arange(100)))
    assert sorted(root.rglob("*")) == files
    assert (dataset.mean, dataset.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def test_both_imagenets_come_from_one_tree(tmp_path):
    root = write_imagenet(tmp_path, "kaggle", classes=1000, train=1, size=8)
    subset, whole = load(root), load(root, "imagenet1000")
    assert (subset.classes[0], subset.classes[-1], len(subset.test.labels)) == ("n01440764", "n01855672", 100)
    assert whole.classes[:100] == subset.classes
    assert whole.train.labels.tolist() == whole.test.labels.tolist() == list(range(1000))
    assert "1,000 training and 1,000 validation images, instead of 1,281,167 and 50,000" in whole.notes[0]
    assert "not those of ILSVRC-2012" in whole.notes[1]
    shutil.rmtree(root / "imagenet/ILSVRC/Data/CLS-LOC/train/n02000500")
    with pytest.raises(HarnessError, match=r"has 999\. It lacks n02000500"):
        load(root, "imagenet1000")


def test_only_an_unofficial_count_is_noted(plain, monkeypatch):
    assert "200 training and 100 validation images" in load(plain).notes[0]
    monkeypatch.setitem(imagenet.OFFICIAL_COUNTS, 100, (200, 100))
    assert load(plain).notes == ()


def test_another_hundred_classes_are_refused_naming_all_that_are_missing(top):
    for label, wnid in enumerate(WNIDS[9:]):
        for split in ("train", "val"):
            (top / split / wnid).rename(top / split / f"n03{label:06}")
    with pytest.raises(HarnessError) as error:
        load(top)
    assert [wnid for wnid in WNIDS if wnid in str(error.value)] == WNIDS[9:]


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("keep_folder", [False, True])
def test_a_class_without_images_is_refused(top, split, keep_folder):
    shutil.rmtree(top / split / WNIDS[5])
    if keep_folder:
        (top / split / WNIDS[5]).mkdir()
    with pytest.raises(HarnessError, match=f"{split} has no images of 1 .*{WNIDS[5]}"):
        load(top)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.partition("\n")[2],
        lambda text: text.replace(" 1 2 30 20 ", ""),
        lambda text: text.replace(",", '.JPEG;"').replace(" \n", '"\n'),
    ],
)
def test_edited_copies_of_the_kaggle_csv_give_the_same_labels(plain, tmp_path, edit):
    csv = write_imagenet(tmp_path, "kaggle") / "imagenet/LOC_val_solution.csv"
    csv.write_bytes(edit(csv.read_text()).encode())
    assert load(tmp_path).fingerprint == load(plain).fingerprint


@pytest.mark.parametrize(
    ("layout", "file", "keep", "message"),
    [
        ("kaggle", "LOC_val_solution.csv", None, "no labels lie beside it"),
        ("kaggle", "LOC_val_solution.csv", 2000, "has no label for ILSVRC2012_val_00000001"),
        ("devkit", "ILSVRC2012_devkit_t12/data/meta.mat", 200, "Restore the devkit"),
        ("devkit_archive", "ILSVRC2012_devkit_t12.tar.gz", 200, "Restore the devkit"),
    ],
)
def test_missing_or_cut_labels_are_refused(tmp_path, layout, file, keep, message):
    path = write_imagenet(tmp_path, layout) / "imagenet" / file
    if keep:
        path.write_bytes(path.read_bytes()[:keep])
    else:
        path.unlink()
    with pytest.raises(HarnessError, match=message):
        load(tmp_path)


@pytest.mark.skipif(not (shutil.which("sh") and shutil.which("tar")), reason="needs sh and tar")
@pytest.mark.parametrize("outer", [True, False])
def test_the_command_given_for_archives_unpacks_them(plain, tmp_path, outer):
    top = write_imagenet(tmp_path / "it's here", "devkit_archive") / "imagenet"

    def pack(folder, archive):
        write_tar(archive, {file.name: file.read_bytes() for file in folder.iterdir()})
        shutil.rmtree(folder)

    for wnid in WNIDS:
        pack(top / "train" / wnid, top / "train" / f"{wnid}.tar")
    for split in ("train", "val") if outer else ():
        pack(top / split, top / f"ILSVRC2012_img_{split}.tar")
    with pytest.raises(HarnessError, match="still packed") as error:
        load(top.parent)
    subprocess.run(["sh", "-ec", str(error.value).partition("\n")[2]], check=True)
    assert load(top.parent).fingerprint == load(plain).fingerprint


def test_without_imagenet_the_message_says_where_it_belongs(tmp_path):
    with pytest.raises(HarnessError, match="Give --data"):
        load(tmp_path / "nothing")


def test_the_file_list_is_scanned_once_until_it_changes(top, monkeypatch):
    before = load(top).fingerprint
    with monkeypatch.context() as patch:
        patch.delattr(imagenet, "_in_class_folders")
        assert load(top).fingerprint == before
    (top / "train" / WNIDS[0] / "._x.JPEG").touch()
    assert load(top).fingerprint == before
    save_image(top / "train" / WNIDS[7] / "new.JPEG", class_image(7, 9))
    assert len(load(top).train.labels) == 201
    next((top / "train" / WNIDS[8]).iterdir()).unlink()
    assert len(load(top).train.labels) == 200
    assert load(top).fingerprint != before


def test_an_unreadable_file_is_named_and_replacing_it_keeps_the_identity(top):
    dataset, path = load(top), top / "train" / WNIDS[3] / f"{WNIDS[3]}_1.JPEG"
    for spoil in (lambda: path.write_bytes(path.read_bytes()[:-100]), path.unlink):
        spoil()
        with pytest.raises(HarnessError) as error:
            dataset.train.load(np.arange(200), 0)
        assert str(path) in str(error.value)
    Image.new("RGBA", (50, 40), "red").save(path, "PNG")
    assert load(top).fingerprint == dataset.fingerprint
    assert dataset.train.load(np.array([7]))[0, :, 0, 0].tolist() == [255, 0, 0]


def test_a_large_folder_is_identified_by_names_labels_and_sizes(photos, tmp_path):
    dataset = load_folder(photos)
    assert dataset.train.streamed
    assert load_folder(shutil.copytree(photos, tmp_path / "moved")).fingerprint == dataset.fingerprint
    save_image(photos / "test/class001/000.jpg", class_image(1, 0, 80))
    assert load_folder(photos).fingerprint != dataset.fingerprint


def test_crops_depend_on_seed_and_position_but_not_on_workers(photos, monkeypatch):
    train, indices = load_folder(photos).train, np.arange(48) % 12
    monkeypatch.setattr(decoding, "usable_cpus", lambda: 1)
    crops = train.load(indices, 5)
    assert crops.shape == (48, 3, 72, 72)
    assert crops.is_contiguous(memory_format=torch.channels_last)
    assert len(crops.flatten(1).unique(dim=0)) == 48
    monkeypatch.setattr(decoding, "usable_cpus", lambda: 5)
    assert torch.equal(train.load(indices, 5), crops)
    assert torch.equal(train.load(indices[:7], 5), crops[:7])
    assert not torch.equal(train.load(indices, 6), crops)
    assert not torch.equal(train.load(indices, 0), train.load(indices))


def test_a_streamed_subset_follows_its_indices_and_matches_read_image(photos):
    part = load_folder(photos).train.subset(np.array([9, 2, 5])).subset(np.array([2, 0])).to(torch.device("cpu"))
    assert part.labels.tolist() == [1, 2]
    assert torch.equal(part.load(np.array([1]))[0], read_image(photos / "train/class002/001.jpg", 72))
    assert part.load(np.arange(0), 1).shape == (0, 3, 72, 72)


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (224, 224), (97, 61), (900, 41)])
def test_pixels_are_torchvisions_to_within_rounding(tmp_path, size):
    image = Image.fromarray(class_image(0, 0, size))
    image.save(tmp_path / "x.png")
    mode, draws = transforms.InterpolationMode.BICUBIC, np.random.default_rng(0).random(DRAWS_PER_CROP)
    centre = transforms.CenterCrop(224)(transforms.Resize(256, mode)(image))
    crop = transforms.Resize((224, 224), mode)(image.crop(random_box(*size, draws)))
    for expected, own_draws in ((centre, None), (crop, draws)):
        pixels = torch.tensor(decode_large(tmp_path / "x.png", 224, own_draws)).permute(2, 0, 1)
        difference = (pixels.float() - pil_to_tensor(expected)).abs()
        assert difference.max() <= 2
        assert difference.mean() < 0.05


@pytest.mark.parametrize("size", [(500, 375), (200, 600), (900, 60), (3, 2)])
def test_crop_boxes_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image, count = Image.new("L", size), 1500
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(count)]
    draws = np.random.default_rng(0).random((count, DRAWS_PER_CROP))
    left, top, right, bottom = np.array([random_box(*size, row) for row in draws]).T
    assert min(left.min(), top.min(), size[0] - right.max(), size[1] - bottom.max()) >= 0
    for own, other in zip((top, left, bottom - top, right - left), np.array(theirs).T, strict=True):
        assert ks_2samp(own, other, method="asymp").pvalue > 0.001
