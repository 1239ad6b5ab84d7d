"""Accuracies. Only this side of the harness sees test labels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.errors import HarnessError
from harness.train.method import Method, Outputs


def task_of_class(tasks: Sequence[int], device: torch.device | None = None) -> Tensor:
    return torch.tensor([task for task, size in enumerate(tasks) for _ in range(size)], device=device)


def percent(hits: Tensor) -> float:
    return round(100 * int(hits.sum()) / len(hits), 6)


def top5_hits(scores: Tensor, labels: Tensor) -> Tensor:
    """A class that cannot be predicted (a score of -inf) is no hit, unless five guesses cover every class anyway."""
    if scores.shape[1] <= 5:
        return torch.ones_like(labels, dtype=torch.bool)
    best = scores.topk(5, dim=1)
    among = ((best.indices == labels[:, None]) & best.values.isfinite()).any(dim=1)
    return among | (scores.argmax(dim=1) == labels)


def score(method: Method, outputs: Outputs, parent_outputs: Outputs, labels: Tensor) -> dict[str, Any]:
    """The accuracy fields of a step's result."""
    owner = task_of_class(method.tasks, labels.device)
    true_task = owner[labels]
    rules: dict[str, float] = {}
    headline = None
    for name, scores in method.rules(outputs, parent_outputs):
        _check(name, scores, (len(labels), method.classes), len(method.tasks))
        rules[name] = percent(scores.argmax(dim=1) == labels)
        headline = scores if headline is None else headline
    assert headline is not None
    rules.pop("logits", None)

    ungated = parent_outputs.get("logits", headline)
    given_task = ungated.masked_fill(owner != true_task[:, None], -torch.inf)
    rules["true_task"] = percent(given_task.argmax(dim=1) == labels)
    # A random branch is right only when it is the image's own, so its expected accuracy needs no draw.
    rules["random_branch"] = round(rules["true_task"] / len(method.tasks), 6)
    hits = (headline.argmax(dim=1) == labels).cpu()
    task_scores = method.task_scores(outputs)
    return {
        "top1": percent(hits),
        "top5": percent(top5_hits(headline, labels)),
        "task_top1": [percent(hits[true_task.cpu() == task]) for task in range(len(method.tasks))],
        "rules": rules,
        "task_accuracy": None if task_scores is None else percent(task_scores.argmax(dim=1) == true_task),
    }


def _check(rule: str, scores: Tensor, shape: tuple[int, int], step: int) -> None:
    if scores.shape != shape:
        raise HarnessError(
            f"In step {step}, {rule!r} has shape {tuple(scores.shape)}; one score per image and class seen is {shape}."
        )
    if not scores.amax(dim=1).isfinite().all():
        raise HarnessError(f"In step {step}, the scores of {rule!r} are NaN or infinite, so they give no accuracy.")
