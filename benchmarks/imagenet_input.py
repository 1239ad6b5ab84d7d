"""Speed and memory of the streamed input path.

    python benchmarks/imagenet_input.py FOLDER [--images 400] [--entries 1281167]

FOLDER has train/ and val/ class folders of JPEGs. Speed is images per second of CPU time, so it is per core and holds
on a busy machine. The memory part builds an ImageNet-sized tree of hard links in the temporary folder (--entries 0
skips it). Exits with 1 if training images come less than twice as fast as from torchvision.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from harness.data.cache import SETTLE_SECONDS
from harness.data.folders import scan
from harness.data.sources import open_dataset

ROUNDS = 5
CHUNK = 256


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def speed(folder: Path, images: int, training: bool) -> float:
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    dataset = open_dataset(folder, None, image_size=224, smoke=False)
    bicubic = T.InterpolationMode.BICUBIC
    if training:
        steps = [
            T.RandomResizedCrop(224, interpolation=bicubic),
            T.RandomHorizontalFlip(),
            T.ColorJitter(0.4, 0.4, 0.4),
        ]
    else:
        steps = [T.Resize(256, interpolation=bicubic), T.CenterCrop(224)]
    published = T.Compose([*steps, T.ToTensor(), T.Normalize(dataset.mean, dataset.std)])
    reference = ImageFolder(scan(folder).train.folder, published)
    indices = np.random.default_rng(0).integers(min(len(reference), len(dataset.train.labels)), size=images)
    batches = np.array_split(indices, max(1, images // 64))

    def theirs() -> None:
        for batch in batches:
            torch.stack([reference[index][0] for index in batch])

    def ours() -> None:
        for seed, batch in enumerate(batches):
            dataset.train.load(batch, seed if training else None)

    slow, fast = images / np.median([(cpu_seconds(theirs), cpu_seconds(ours)) for _ in range(ROUNDS)], axis=0)
    name = "training" if training else "test"
    print(f"{name:8}  torchvision {slow:5.0f} images/s   harness {fast:5.0f} images/s   {fast / slow:.2f}x")
    return float(fast / slow)


def link_tree(root: Path, sample: str, entries: int) -> None:
    for label in range(1000):
        wnid = f"n{label:08}"
        image = shutil.copy(sample, root / f"{wnid}.sample")  # One file can take only so many links.
        train = [f"train/{wnid}/{wnid}_{index}.JPEG" for index in range(label, entries, 1000)]
        val = [f"val/{wnid}/ILSVRC2012_val_{label * 50 + index:08}.JPEG" for index in range(50)]
        for split in ("train", "val"):
            (root / split / wnid).mkdir(parents=True)
        for name in train + val:
            os.link(image, f"{root}/{name}")


def memory(root: Path, title: str) -> None:
    process = psutil.Process()
    before = process.memory_info().rss

    def report(event: str) -> None:
        print(f"  {event}: +{(process.memory_info().rss - before) / 1e6:.0f} MB", flush=True)

    start = time.perf_counter()
    train = open_dataset("imagenet1000", root, image_size=224, smoke=False).train
    report(f"{title}, {len(train.labels):,} entries, {time.perf_counter() - start:.2f} s")
    random = np.random.default_rng(0)
    for chunk in range(1, 17):
        train.load(random.integers(len(train.labels), size=CHUNK), chunk)
        if chunk in (2, 16):
            report(f"after {chunk * CHUNK:,} images")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--entries", type=int, default=1_281_167)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):  # Two workers on one core's hyper-threads would each look slower.
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    ratio = speed(args.folder, args.images, training=True)
    speed(args.folder, args.images, training=False)
    if args.entries:
        print("resident memory, over that of the imports", flush=True)
        with tempfile.TemporaryDirectory() as root:
            os.environ["HARNESS_CACHE"] = f"{root}/cache"
            link_tree(Path(root), next(scan(args.folder).train.paths()), args.entries)
            time.sleep(SETTLE_SECONDS)
            for title in ("first scan", "from the cache"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                    fresh_process.submit(memory, Path(root), title).result()
    sys.exit(ratio < 2)


if __name__ == "__main__":
    main()
