"""MCTD and DER in plain float32: every branch inside every batch, a head per task, SGD written out.

It shares no code with the harness. Weights are dicts of tensors under the names that the harness stores.
"""

import itertools

import torch
from torch.nn import functional as F


def part(weights, prefix):
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def resnet10(weights, x, training):
    def layer(name, x, stride):
        w = part(weights, name + ".")
        x = F.conv2d(x, w["conv.weight"], stride=stride, padding=w["conv.weight"].shape[-1] // 2)
        return F.batch_norm(
            x, w["norm.running_mean"], w["norm.running_var"], w["norm.weight"], w["norm.bias"], training
        )

    x = layer("stem", x.contiguous(), 2).relu()
    for stage in range(4):
        block, stride = f"stages.{stage}.0", 2 if stage else 1
        shortcut = layer(f"{block}.shortcut", x, stride) if stage else x
        x = (layer(f"{block}.second", layer(f"{block}.first", x, stride).relu(), 1) + shortcut).relu()
    return x.mean(dim=(2, 3))


def supernet_head(weight, features, tasks):
    return torch.cat([f @ w.T for f, w in zip(features, weight.split(tasks), strict=True)], dim=1)


def der_head(weight, features, tasks):
    return torch.cat(features, dim=1) @ weight.T


def branch_losses(head, old_branches, tasks, weights, images, labels):
    """`weights` holds the new branch, the head and the auxiliary head as 0, 1 and 2."""
    features = [resnet10(old, images, False) for old in old_branches] + [resnet10(part(weights, "0."), images, True)]
    old_classes = sum(tasks[:-1])
    auxiliary_labels = torch.tensor([0 if y < old_classes else y - old_classes + 1 for y in labels.tolist()])
    return {
        "classes": F.cross_entropy(head(weights["1.weight"], features, tasks), labels),
        "auxiliary": F.cross_entropy(features[-1] @ weights["2.weight"].T, auxiliary_labels),
    }


def head_losses(head, branches, tasks, weights, images, labels):
    features = [resnet10(branch, images, False) for branch in branches]
    return {"loss": F.cross_entropy(head(weights["0.weight"], features, tasks) / 5, labels)}


def best_assignment(similarity):
    """By trying every one: for each row, its column."""
    rows, columns = similarity.shape
    return max(
        itertools.permutations(range(columns), rows),
        key=lambda chosen: sum(similarity[row, column] for row, column in enumerate(chosen)),
    )


def gate_losses(teacher, tasks, centroid_counts, class_counts, weights, images, labels):
    features = resnet10(part(weights, "0.network."), images, True)
    centroids = weights["0.centroids"]
    target, prior = {}, []
    for task, (size, count) in enumerate(zip(tasks, centroid_counts, strict=True)):
        first_class, first = sum(tasks[:task]), sum(centroid_counts[:task])
        present = [c for c in range(first_class, first_class + size) if c in labels]
        if present:
            prototypes = torch.stack([features[labels == c].mean(dim=0) for c in present]).detach()
            chosen = best_assignment((prototypes @ centroids[first : first + count].detach().T).numpy())
            target |= {c: first + column for c, column in zip(present, chosen, strict=True)}
        prior += [sum(class_counts[first_class : first_class + size]) / sum(class_counts) / count] * count
    d = features @ centroids.T
    centroid_loss = F.cross_entropy(d + torch.tensor(prior).log(), torch.tensor([target[y] for y in labels.tolist()]))
    frequency = torch.tensor(class_counts) / sum(class_counts)
    student = (d @ weights["0.aligner.weight"].T + weights["0.aligner.bias"] + frequency.log()).softmax(dim=1)
    taught = teacher(images).softmax(dim=1)
    return {
        "centroids": centroid_loss * sum(tasks) / sum(centroid_counts),
        "distillation": (taught * (taught / student).log()).sum(dim=1).mean(),
    }


def train(start, losses, batches, rates):
    """The weights after SGD over `batches`, split evenly over the epochs' `rates`, and each epoch's mean losses."""
    weights = {name: value.clone() for name, value in start.items() if value.is_floating_point()}
    trained = [value.requires_grad_() for name, value in weights.items() if "running" not in name]
    momenta = [torch.zeros_like(value) for value in trained]
    per_epoch, history = len(batches) // len(rates), []
    for epoch, rate in enumerate(rates):
        means = {}
        for images, labels in batches[epoch * per_epoch : (epoch + 1) * per_epoch]:
            terms = losses(weights, images, labels)
            gradients = torch.autograd.grad(sum(terms.values()), trained)
            with torch.no_grad():
                for value, gradient, momentum in zip(trained, gradients, momenta, strict=True):
                    momentum.mul_(0.9).add_(gradient + 5e-4 * value)
                    value -= rate * momentum
            means = {name: means.get(name, 0) + term.item() / per_epoch for name, term in terms.items()}
        history.append(means)
    return {name: value.detach() for name, value in weights.items()}, history


def gated_prediction(logits, similarities, tasks, centroid_counts, zeta, top):
    """Eq. 4-6 for one image."""
    w = torch.tensor([float(d.max()) for d in similarities.split(centroid_counts)])
    weights = (w / zeta).softmax(dim=0)
    active = sorted(range(len(tasks)), key=lambda task: -w[task])[:top]
    scores = {
        sum(tasks[:task]) + index: float(weights[task] * logit)
        for task in active
        for index, logit in enumerate(logits.split(tasks)[task])
    }
    return max(scores, key=scores.get)
