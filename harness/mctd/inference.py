"""The adaptive mixture of branches (Sec. 3.3)."""

from collections.abc import Sequence

import torch
from torch import Tensor

ZETA = 12.0


def task_maxima(similarities: Tensor, counts: Sequence[int]) -> Tensor:
    """Eq. 4: w_t, the largest similarity among task t's `counts[t]` centroids."""
    return torch.stack([part.amax(dim=1) for part in similarities.split(list(counts), dim=1)], dim=1)


def top_tasks(task_scores: Tensor, count: int) -> Tensor:
    """Marks each image's `count` tasks of highest w."""
    best = task_scores.topk(min(count, task_scores.shape[1]), dim=1).indices
    return torch.zeros_like(task_scores, dtype=torch.bool).scatter_(1, best, True)


def per_class(by_task: Tensor, tasks: Sequence[int]) -> Tensor:
    return by_task[:, torch.repeat_interleave(torch.tensor(tasks)).to(by_task.device)]


def weighted(logits: Tensor, task_scores: Tensor, tasks: Sequence[int], zeta: float, top: int | None = None) -> Tensor:
    """Eq. 5-6: task t's logits times softmax(w/ζ)_t. With `top`, the other tasks' classes cannot be predicted."""
    scores = logits * per_class((task_scores / zeta).softmax(dim=1), tasks)
    if top is None:
        return scores
    return scores.masked_fill(~per_class(top_tasks(task_scores, top), tasks), -torch.inf)
