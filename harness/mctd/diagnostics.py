"""What Figures 6 and 7 show of a gate. The harness calls this, since it needs the test labels."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.images import ImageSet
from harness.mctd.gate import Gate, top_grid
from harness.mctd.inference import top_tasks, weighted
from harness.mctd.supernet import Supernet
from harness.provenance import hardware_name
from harness.train.devices import synchronise
from harness.train.feed import Feed, Load
from harness.train.method import Method, Outputs
from harness.train.network import snapshot

CONFUSION_CLASSES = 60
TSNE_POINTS = 600
TSNE_STEP = 2
TIMED_PIXELS = {"cpu": 2**19, "cuda": 2**24}


def gated_scores(gate: Gate, parent: Method, images: Tensor, top: int | None) -> tuple[Tensor, Tensor]:
    """Class scores and task scores. With `top`, a supernet runs only that many branches for each image."""
    task_scores = gate.task_scores(gate(images))
    if isinstance(parent, Supernet) and top is not None and top < len(gate.tasks):
        logits = parent.chosen_logits(images, top_tasks(task_scores, top))
    else:
        logits = parent(images)
    return weighted(logits, task_scores, gate.tasks, gate.recipe["gate.zeta"], top), task_scores


def describe(gate: Method, parent: Method, outputs: Outputs, feed: Feed, test: ImageSet) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if not isinstance(gate, Gate):
        return details
    if len(gate.tasks) == TSNE_STEP:
        details["tsne"] = _tsne(gate, feed, test)
    if gate.tasks == gate.setup.planned_tasks:
        counts = np.zeros((gate.classes, len(gate.centroids)), dtype=int)
        np.add.at(counts, (test.labels, outputs["similarities"].argmax(dim=1).cpu().numpy()), 1)
        details["confusion"] = {"counts": counts[:CONFUSION_CLASSES].tolist(), "centroids": gate.centroid_counts}
        if isinstance(parent, Supernet):
            details["timing"] = _timing(snapshot(gate), parent, feed, test)
    return details


def _tsne(gate: Gate, feed: Feed, test: ImageSet) -> dict[str, Any]:
    from sklearn.manifold import TSNE

    sample = test.first(max(1, TSNE_POINTS // gate.classes))
    vectors = torch.cat([feed.over(gate.embed, sample.ids), gate.descriptors.detach()]).cpu().numpy()
    # By direction alone: a centroid is far shorter than a feature, so distances would put all centroids in one spot.
    tsne = TSNE(perplexity=min(30, (len(vectors) - 1) / 3), metric="cosine", init="random", random_state=0)
    points = tsne.fit_transform(vectors).astype(float).round(2).tolist()
    return {
        "points": points[: len(sample)],
        "labels": sample.labels.tolist(),
        "centroids": points[len(sample) :],
        "centroid_tasks": np.repeat([0, 1], gate.centroid_counts).tolist(),
    }


def _timing(gate: Gate, supernet: Supernet, feed: Feed, test: ImageSet) -> dict[str, Any]:
    """Seconds for one batch of test images that are already on the device."""
    count = max(8, TIMED_PIXELS[feed.device.type] // feed.dataset.image_size**2)
    images = next(feed.images([Load(test.shuffled(np.random.default_rng(0)).ids[:count])]))

    @torch.no_grad()
    def seconds(infer: Callable[[], object]) -> float:
        """Of the second call: the first chooses kernels for these batch sizes."""
        for _ in range(2):
            synchronise(feed.device)
            start = time.perf_counter()
            infer()
            synchronise(feed.device)
        return round(time.perf_counter() - start, 6)

    tops = top_grid(len(gate.tasks))
    return {
        "images": len(images),
        "hardware": hardware_name(feed.device),
        "supernet_seconds": seconds(lambda: supernet(images)),
        "top_seconds": {str(top): seconds(lambda: gated_scores(gate, supernet, images, top)) for top in tops},  # noqa: B023
    }
