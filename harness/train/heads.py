"""Small pieces that many methods share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def widened(layer: nn.Linear | None, inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    """A fresh linear layer that starts with `layer`'s weights and bias in its first rows and columns."""
    wider = nn.Linear(inputs, outputs, bias=bias)
    if layer is not None:
        with torch.no_grad():
            wider.weight[: layer.out_features, : layer.in_features] = layer.weight
            if bias:
                wider.bias[: layer.out_features] = layer.bias
    return wider


def distillation(student: Tensor, teacher: Tensor, temperature: float = 1.0) -> Tensor:
    """The batch mean of KL(teacher ‖ student) between softmaxes at `temperature`, with no factor of its square."""
    log_student, log_teacher = (F.log_softmax(logits / temperature, dim=1) for logits in (student, teacher))
    return F.kl_div(log_student, log_teacher, reduction="batchmean", log_target=True)


def new_or_old(labels: Tensor, old_classes: int) -> Tensor:
    """Label 0 for every old class, and 1, 2, ... for the new ones."""
    return (labels - old_classes + 1).clamp(min=0)


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """One row per class; NaN where a class is absent."""
    members = (torch.arange(classes, device=labels.device)[:, None] == labels).to(values.dtype)
    return members @ values / members.sum(dim=1, keepdim=True)
