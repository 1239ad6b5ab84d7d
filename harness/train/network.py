"""The part of a model that runs in mixed precision. Heads and losses outside it stay in float32."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


class Network(nn.Module):
    """A feature extractor. Subclasses write `compute`; callers get float32, whatever the run's precision."""

    precision: ClassVar[torch.dtype] = torch.float32
    compiling: ClassVar[bool] = False
    compilable: ClassVar[bool] = True
    """False for a network whose structure changes between steps or phases, so that each would compile it afresh."""
    dim: int
    """The width of its features."""

    def compute(self, images: Tensor, **options: Any) -> Any:
        """A tensor, or a list of them."""
        raise NotImplementedError

    def fold(self) -> None:
        """Turns this network, for good, into one that is faster at inference and cannot be trained."""

    def forward(self, images: Tensor, **options: Any) -> Any:
        compute = _compiled() if Network.compiling and self.compilable and self.training else _in_precision
        return compute(self, images, Network.precision, options)


def _in_precision(network: Network, images: Tensor, precision: torch.dtype, options: dict[str, Any]) -> Any:
    # Cached casts would go stale inside a CUDA graph.
    with torch.autocast(images.device.type, precision, enabled=precision != torch.float32, cache_enabled=False):
        outputs = network.compute(images, **options)
    return outputs.float() if isinstance(outputs, Tensor) else [output.float() for output in outputs]


@cache
def _compiled() -> Callable[..., Any]:
    """One function for all networks: a copy of a compiled architecture reuses its kernels."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device="cuda"))
    except Exception as error:
        print(f"torch.compile is unavailable ({type(error).__name__}); running eagerly.", file=sys.stderr)
        return _in_precision
    # One process may train many methods and batch sizes, and past the limit torch would stop compiling.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(_in_precision, dynamic=False)


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    before = getattr(Network, name)
    setattr(Network, name, value)
    try:
        yield
    finally:
        setattr(Network, name, before)


@contextmanager
def mixed_precision(precision: torch.dtype) -> Iterator[None]:
    with _setting("precision", precision):
        yield


@contextmanager
def compiling(enabled: bool) -> Iterator[None]:
    with _setting("compiling", enabled):
        yield


def snapshot(module: M) -> M:
    """A frozen copy in eval mode, with BatchNorm folded into the convolutions: a teacher."""
    frozen = copy.deepcopy(module).eval().requires_grad_(False)
    _fold(frozen)
    return frozen


def _fold(module: nn.Module) -> None:
    if isinstance(module, Network):
        module.fold()
    elif not getattr(module, "folds_itself", False):
        for child in module.children():
            _fold(child)
