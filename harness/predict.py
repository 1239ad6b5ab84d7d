"""A stored run as a classifier."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from harness.errors import HarnessError
from harness.mctd.diagnostics import gated_scores
from harness.mctd.gate import Gate
from harness.spec.digest import code_digest
from harness.spec.methods import find_method, load_method
from harness.spec.recipe import Recipe
from harness.spec.values import Key, one_setting
from harness.store import Record, RunFolder, Store
from harness.store.lookup import find_run
from harness.train.devices import PRECISIONS, find_device, find_precision, use_device
from harness.train.method import Method
from harness.train.network import mixed_precision
from harness.train.weights import load_step, stored_setup

_INFERENCE_KEYS = Gate.readout_keys


class Classifier(nn.Module):
    """From RGB images, N x 3 x `image_size` x `image_size` as uint8 or floats in [0, 1], to a score per class."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, record: Record, method: Method, parent: Method | None, normalisation: Tensor, precision: torch.dtype
    ) -> None:
        super().__init__()
        self.record, self.method, self.parent, self.precision = record, method, parent, precision
        self.classes = record.class_names[: method.classes]
        """The dataset's name for each column of the scores."""
        self.image_size = method.setup.image_size
        self.register_buffer("mean", normalisation[0, :, None, None])
        self.register_buffer("std", normalisation[1, :, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.scores_and_tasks(images)[0]

    def scores_and_tasks(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also a gate's score for each task."""
        pixels = images.float() / 255 if images.dtype == torch.uint8 else images.float()
        images = ((pixels - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        method, parent = self.method, self.parent
        with mixed_precision(self.precision):
            if isinstance(method, Gate) and parent is not None:
                return gated_scores(method, parent, images, method.top_branches)
            outputs = method.outputs(images, parent)
            _, scores = next(iter(method.rules(outputs, parent.outputs(images, None) if parent else {})))
            return scores, method.task_scores(outputs)


def load_model(
    results: str | Path = "results",
    *,
    protocol: str | None = None,
    method: str | None = None,
    scale: str | None = None,
    seed: int = 0,
    settings: Sequence[str] = (),
    device: str = "cpu",
) -> Classifier:
    """The model that a stored run's latest step left, in eval mode. The arguments pick the run as `harness show` does.

    `settings` are `KEY=VALUE` texts. `gate.zeta` and `gate.top_branches` take effect without a run of their own.
    """
    store, values = Store(Path(results).expanduser()), one_setting(settings)
    trained = {key: value for key, value in values.items() if key not in _INFERENCE_KEYS}
    folder, record = find_run(store, protocol, method, scale, seed, trained)
    if not record.steps:
        raise HarnessError(f"{record.key} has not finished a step yet.")
    use_device(place := find_device(device))
    step, inference = len(record.steps), {key: value for key, value in values.items() if key in _INFERENCE_KEYS}
    own, normalisation = _load(folder, record, method or record.method, step, inference, place)
    parent = None
    if record.parent:
        below = store.folder(record.parent)
        base = below.record()
        if not base or len(base.steps) < step or base.steps[step - 1].outputs != record.steps[-1].parent_outputs:
            raise HarnessError(f"{record.key} was built on {record.parent}, and that training is not in the store.")
        parent, _ = _load(below, base, base.method, step, {}, place)
    # The precision that it was scored in, unless this device would have to emulate that.
    scored_in = record.provenance[-1].precision
    precision = PRECISIONS[scored_in if scored_in == find_precision("auto", place) else "fp32"]
    return Classifier(record, own, parent, normalisation.to(place), precision).eval().requires_grad_(False)


def _load(
    folder: RunFolder, record: Record, name: str, step: int, inference: Recipe, device: torch.device
) -> tuple[Method, Tensor]:
    if not folder.weights_file(step).exists():
        raise HarnessError(f"The weights of {record.key} are not in the store: `harness clean` removes them.")
    if name.endswith(".py") and not Path(name).expanduser().is_file():
        raise HarnessError(f"{record.key} needs its method's file. Give its path as --method.")
    method_class = load_method(source := find_method(name))
    if code_digest(source) not in record.digests:
        print(f"Note: {record.key} was trained by other code, so it may not predict as it did.", file=sys.stderr)
    if unread := inference.keys() - method_class.readout_keys:
        raise HarnessError(f"{record.method} has no key {min(unread)}.")
    setup, normalisation = stored_setup(folder, step)
    keys = method_class.defaults(setup.setting)
    checked = {key: cast(Key, keys[key]).check(key, value) for key, value in inference.items()}
    with torch.random.fork_rng(devices=[]):
        method = method_class(replace(setup, recipe={**setup.recipe, **checked}))
        load_step(folder, method, step, device)
    return method, normalisation
