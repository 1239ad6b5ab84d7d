"""Replayed updates equal eager ones, checked on the CPU with a stand-in that has a CUDA graph's semantics.

It finds what would go stale in a graph: Python values, rebound tensors, and results of host calls. It says nothing
about CUDA itself, which the tests marked `cuda` cover.
"""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_data import write_folder
from test_own_method import EXAMPLE, save
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.spec.methods import METHODS, find_method
from harness.spec.protocol import load_protocol
from harness.spec.run import method_keys
from harness.train import graphs
from harness.train.feed import each
from harness.train.step import Step


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def memory(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    """Recording leaves no effect. Replaying runs the same operations on the same memory, and no Python."""

    replays = 0

    def capture_begin(self, pool, capture_error_mode):
        self.operations, self.before, self.random_state = [], {}, torch.get_rng_state()
        self.__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for tensor in tensors(inputs):
            if memory(tensor) not in self.before:
                self.before[memory(tensor)] = (tensor.untyped_storage(), tensor.untyped_storage().clone())
        result = function(*args, **kwargs or {})
        if tensors((inputs, result)) and function.namespace == "aten":
            self.operations.append((function, inputs, [tensor.detach() for tensor in tensors(result)]))
        return result

    def capture_end(self):
        self.__exit__(None, None, None)
        torch.set_rng_state(self.random_state)
        for storage, content in self.before.values():
            storage.copy_(content)

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, (args, kwargs), outputs in self.operations:
            for output, fresh in zip(outputs, tensors(function(*args, **kwargs)), strict=True):
                if memory(output) != memory(fresh):
                    output.copy_(fresh)


def eagerly(_step, update, _schedule, size):
    """On a dense copy of full batches' frozen values, as a graph has. CPU kernels round a strided slice differently."""

    def run(batch):
        full = len(batch.labels) == size
        update(replace(batch, frozen=each(torch.Tensor.clone, batch.frozen)) if full else batch)

    return run


@pytest.fixture
def eager_and_replayed(harness, stored, monkeypatch):
    write_folder(Path("images"), classes=4, train=14, test=2, size=16)
    Path("four.toml").write_text('dataset = "images"\nbase = 2\nincrement = 2\nmemory = 16\nimage_size = 16\n')

    def run(method):
        keys = method_keys(find_method(method), load_protocol("four.toml"), "small")
        sizes = {"epochs": 3, "batch_size": 10, "lr": 0.01, "backbone": "resnet10_smoke", "precision": "fp32"}
        settings = [f"--set={key}={sizes[name]}" for key in keys if (name := key.rpartition(".")[2]) in sizes]
        command = ["run", "--protocol", "four.toml", "--scale", "small", "--seeds", 1, "--method", method, *settings]
        monkeypatch.setattr(Step, "_fastest", eagerly)
        harness(*command, "--results", "eager")
        for name in ("empty_cache", "graph_pool_handle", "synchronize", "current_device"):
            monkeypatch.setattr(torch.cuda, name, lambda: None)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(graphs, "_side_stream", lambda device: None)
        monkeypatch.setattr(Graph, "replays", 0)
        monkeypatch.setattr(
            Step, "_fastest", lambda _, update, __, size: graphs.ReplayedUpdate(update, size, compiled=False)
        )
        harness(*command, "--results", "replayed")
        assert Graph.replays >= 8
        return [
            {key: [step.outputs for step in record.steps] for key, record in stored(root).items()}
            for root in ("eager", "replayed")
        ]

    return run


@pytest.mark.parametrize("method", METHODS)
def test_every_builtin_method_keeps_its_promise_to_be_replayable(eager_and_replayed, method):
    eager, replayed = eager_and_replayed(method)
    assert replayed == eager


def test_the_stand_in_notices_a_python_value_that_changes(eager_and_replayed):
    save(
        "import random\n"
        + EXAMPLE.replace("logits = self(batch.images)", "logits = self(batch.images) * random.random()")
    )
    eager, replayed = eager_and_replayed("my_method.py")
    assert replayed != eager
