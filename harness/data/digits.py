"""scikit-learn's bundled 8x8 digits: a dataset that needs no download."""

from importlib.metadata import version

import numpy as np

from harness.data.cache import Arrays, cached
from harness.data.dataset import Dataset
from harness.data.in_memory import canonical, memory_dataset


def open_digits() -> Dataset:
    # Cached only because importing scikit-learn takes longer than a step of training.
    arrays = cached(f"digits {version('scikit-learn')}", [], _split_digits)
    grey = arrays["train_pixels"][..., 0] / 255
    mean, std = round(float(grey.mean()), 4), round(float(grey.std()), 4)
    return memory_dataset([str(digit) for digit in range(10)], arrays, (mean, mean, mean), (std, std, std))


def _split_digits() -> Arrays:
    """Every fifth image of each class is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * 255 / 16).astype(np.uint8)
    pixels, labels = np.stack([grey] * 3, axis=-1), digits.target.astype(np.int64)
    test = np.zeros(len(labels), dtype=bool)
    for digit in range(10):
        test[np.flatnonzero(labels == digit)[4::5]] = True
    return canonical((pixels[~test], labels[~test]), (pixels[test], labels[test]))
