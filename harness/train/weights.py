"""A method's state at the end of each step.

A finished branch is written only with the step that trained it. So a method with `Branches` keeps every step's file,
and any other only its latest. Each file also holds the record so far, from which a damaged record is rebuilt.
"""

from contextlib import suppress
from dataclasses import asdict

import torch
from torch import Tensor

from harness.data.dataset import Dataset, Indices
from harness.errors import HarnessError
from harness.spec.methods import load_method
from harness.spec.recipe import Setting
from harness.spec.run import Run
from harness.store import DamagedError, Record, RunFolder
from harness.store.tensors import prefixed, read_tensors, under, write_tensors
from harness.train.branches import Branches
from harness.train.method import Method, Setup, add_task
from harness.train.step import place_on


def new_method(run: Run, tasks: tuple[int, ...]) -> Method:
    setup = Setup(run.recipe, Setting.of(run.protocol, run.scale), run.protocol.image_size, tasks)
    return load_method(run.method)(setup)


def branches_of(method: Method) -> dict[str, Branches]:
    return {name: child for name, child in method.named_children() if isinstance(child, Branches)}


def freeze_branches(method: Method) -> None:
    for branches in branches_of(method).values():
        branches.freeze()


def step_state(method: Method) -> dict[str, Tensor]:
    """The `state_dict`, less the branches that earlier steps stored."""
    branches = branches_of(method)
    state = method.state_dict() if not branches else _without_children(method, branches)
    for name, container in branches.items():
        if len(container) != len(method.tasks):
            raise HarnessError(f"grow must add exactly one branch to self.{name} in each step.")
        state |= container.newest.state_dict(prefix=f"{name}.{len(container) - 1}.")
    return state


def _without_children(method: Method, names: dict[str, Branches]) -> dict[str, Tensor]:
    state = {name: tensor.detach() for name, tensor in method.named_parameters(recurse=False)}
    state |= dict(method.named_buffers(recurse=False))
    for name, child in method.named_children():
        if name not in names:
            state |= child.state_dict(prefix=f"{name}.")
    return state


def save_step(folder: RunFolder, method: Method, memory: Indices, dataset: Dataset, record: Record) -> None:
    step = len(method.tasks)
    tensors = prefixed("method", step_state(method)) | {"memory": torch.from_numpy(memory)}
    tensors["normalisation"] = torch.tensor([dataset.mean, dataset.std])
    note = {
        "record": record.to_json(),
        "setting": asdict(method.setup.setting),
        "image_size": method.setup.image_size,
        "needs_earlier": bool(branches_of(method)),
    }
    write_tensors(folder.weights_file(step), tensors, note)
    folder.checkpoint_file.unlink(missing_ok=True)
    if not branches_of(method):
        # Until the run is finished, the step before is the way back from a damaged file.
        for earlier in range(1, step if record.finished else step - 1):
            folder.weights_file(earlier).unlink(missing_ok=True)


def load_step(folder: RunFolder, method: Method, step: int, device: torch.device) -> Indices:
    """Grows `method` to `step` and loads it. Returns the ids of the exemplars held after that step."""
    assert len(method.tasks) < step
    while len(method.tasks) < step:
        add_task(method)
        if len(method.tasks) == step or branches_of(method):
            tensors, _ = read_tensors(path := folder.weights_file(len(method.tasks)))
            stored, state = under("method", tensors), step_state(method)
            if {name: value.shape for name, value in stored.items()} != {k: v.shape for k, v in state.items()}:
                raise HarnessError(f"{path} does not fit the method's networks as its code now builds them.")
            for name, value in state.items():
                value.copy_(stored[name])
            freeze_branches(method)
    place_on(method, device).eval()
    return tensors["memory"].numpy()


def stored_setup(folder: RunFolder, step: int) -> tuple[Setup, Tensor]:
    """What building the stored method takes, without its dataset; and the channel means and standard deviations."""
    tensors, note = read_tensors(folder.weights_file(step))
    record = Record.from_json(note["record"])
    setup = Setup(record.recipe, Setting(**note["setting"]), note["image_size"], tuple(record.tasks))
    return setup, tensors["normalisation"]


def record_in_weights(folder: RunFolder) -> Record | None:
    """The record as of the latest step that can be loaded."""
    latest, loadable = None, {0}
    for step in folder.weights_steps():
        with suppress(DamagedError):
            _, note = read_tensors(folder.weights_file(step))
            if step - 1 in loadable or not note["needs_earlier"]:
                latest = note["record"]
                loadable.add(step)
    return Record.from_json(latest) if latest else None
