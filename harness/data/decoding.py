"""One image file as RGB pixels, and the pool of threads that decodes many."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from harness.errors import HarnessError

# ImageNet has files with broken metadata and sound pixels.
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin", category=UserWarning)


def open_rgb(path: str | Path, enough: int | None = None) -> Image.Image:
    """The image as a viewer shows it: upright, with 8 bits a channel, and on white where it is transparent.

    With `enough`, a JPEG may be decoded at 1/2, 1/4 or 1/8 of its size while both sides keep that many pixels.
    """
    try:
        with Image.open(path) as image:
            if enough:
                image.draft(None, (enough, enough))
            image.load()
            with suppress(Exception):  # Broken metadata is no reason to refuse the pixels.
                ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except UnidentifiedImageError:
        reason = "it is damaged, or not in a format that Pillow reads"
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or str(error)
    raise HarnessError(f"Cannot read the image {path}: {reason}. Replace it with a sound JPEG or PNG, and run again.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255.
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 0xFFFF:
            raise ValueError("its 32-bit values have no fixed range")
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def usable_cpus() -> int:
    """The CPUs that this process may use, which on a cluster are fewer than the node has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, int(os.environ.get("SLURM_CPUS_PER_TASK") or allowed))


def in_parallel(work: Callable[[int], None], count: int) -> Iterator[int]:
    """Calls `work` on 0..count-1, yielding the size of each batch done. The lowest failure is the one raised."""
    workers = usable_cpus()
    size = max(1, min(64, count // (4 * workers)))

    def run(start: int) -> int:
        batch = range(start, min(start + size, count))
        for position in batch:
            work(position)
        return len(batch)

    with ThreadPoolExecutor(workers, "decode") as pool:
        yield from pool.map(run, range(0, count, size))
