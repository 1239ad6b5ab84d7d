"""Replays a whole update (forward, loss, backward and optimiser) as CUDA graphs."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from harness.train.batches import Batch, HostFunction, call_on_host
from harness.train.feed import each
from harness.train.network import compiling

_WARM_UP_UPDATES = 2


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """One for all phases, since the allocator keeps memory apart by stream."""
    return torch.cuda.Stream(device)


class _HostCall(NamedTuple):
    function: HostFunction
    argument: Tensor
    result: Tensor


class ReplayedUpdate:
    """Runs the first full batches eagerly, records the next, and replays it from then on.

    A call to the host, such as the gate's matching, ends one graph and starts the next.
    """

    def __init__(self, update: Callable[[Batch], None], batch_size: int, *, compiled: bool) -> None:
        self._update, self._batch_size, self._compiled = update, batch_size, compiled
        torch.cuda.empty_cache()  # Nothing else frees the memory of earlier phases' graphs.
        self._pool = torch.cuda.graph_pool_handle()
        self._warm_ups = 0
        self._static: Batch | None = None
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._host_results: list[Tensor] = []
        self._host_calls: list[_HostCall] = []

    def __call__(self, batch: Batch) -> None:
        if len(batch.labels) != self._batch_size:
            self._update(batch)
            return
        if self._static is None:
            self._static = Batch(batch.images.clone(), batch.labels.clone(), each(Tensor.clone, batch.frozen))
        for target, source in zip(_tensors(self._static), _tensors(batch), strict=True):
            target.copy_(source)
        if self._warm_ups < _WARM_UP_UPDATES:
            self._warm_ups += 1
            self._host_results.clear()
            self._on_side_stream(self._update, replace(self._static, on_host=self._rehearse_host_call))
            return
        if not self._graphs:
            self._on_side_stream(self._record, replace(self._static, on_host=self._record_host_call))
        for graph, call in zip(self._graphs, self._host_calls, strict=False):
            graph.replay()
            call.result.copy_(torch.from_numpy(call.function(call.argument.cpu().numpy())), non_blocking=True)
        self._graphs[-1].replay()

    def _on_side_stream(self, function: Callable[[Batch], None], batch: Batch) -> None:
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())), compiling(self._compiled):
            function(batch)
        torch.cuda.synchronize()

    def _record(self, batch: Batch) -> None:
        self._begin_graph()
        try:
            self._update(batch)
        finally:
            self._graphs[-1].capture_end()

    def _begin_graph(self) -> None:
        self._graphs.append(torch.cuda.CUDAGraph())
        # Relaxed, because the thread that reads images ahead keeps using the device meanwhile.
        self._graphs[-1].capture_begin(self._pool, capture_error_mode="relaxed")

    def _rehearse_host_call(self, function: HostFunction, tensor: Tensor) -> Tensor:
        self._host_results.append(call_on_host(function, tensor))
        return self._host_results[-1]

    def _record_host_call(self, function: HostFunction, tensor: Tensor) -> Tensor:
        self._graphs[-1].capture_end()
        self._host_calls.append(_HostCall(function, tensor.detach(), self._host_results[len(self._host_calls)]))
        self._begin_graph()
        return self._host_calls[-1].result


def _tensors(batch: Batch) -> list[Tensor]:
    frozen = batch.frozen.values() if isinstance(batch.frozen, Mapping) else [batch.frozen]
    return [tensor for tensor in (batch.images, batch.labels, *frozen) if tensor is not None]
