"""RPSNet's network: nine layers, each the sum of its active parallel units and a skip connection."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional as F

from harness.api import Network

WIDTHS = (1, 1, 1, 2, 2, 4, 4, 8, 8)
"""Of each layer, relative to the first."""
UNITS = 8
"""The most that a layer can hold."""


class Unit(nn.Module):
    """The paper's "module": convolution, BatchNorm and ReLU, then (if `deep`) convolution and BatchNorm."""

    def __init__(self, inputs: int, outputs: int, *, deep: bool, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.convs = nn.ModuleList([nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)])
        if deep:
            self.convs.append(nn.Conv2d(outputs, outputs, 3, padding=1))
        self.norms = nn.ModuleList(nn.BatchNorm2d(outputs) for _ in self.convs)

    def forward(self, x: Tensor) -> Any:
        x = self.norms[0](self.convs[0](x)).relu_()
        return self.norms[1](self.convs[1](x)) if len(self.convs) > 1 else x


class Layer(nn.Module):
    def __init__(self, inputs: int, outputs: int, skip: nn.Module | None, **unit: Any) -> None:
        super().__init__()
        self.units, self.skip = nn.ModuleList(), skip
        self._unit = {"inputs": inputs, "outputs": outputs, **unit}

    def new_unit(self) -> Unit:
        return Unit(**self._unit)

    def active(self, count: int) -> list[Unit]:
        return cast(list[Unit], list(self.units)[:count])

    def forward(self, x: Tensor, count: int) -> Tensor:
        first, *others = (part(x) for part in (*self.active(count), self.skip) if part is not None)
        return F.relu(sum(others, first))


class PathNetwork(Network):
    """Units are interchangeable until they are trained, so a layer's active ones are simply its first `count`.

    `coarse` is the layout for ImageNet: a first layer of stride 2, and four poolings in place of two.
    """

    compilable = False  # Every candidate path is another graph.

    def __init__(self, width: int, first_kernel: int, *, coarse: bool) -> None:
        super().__init__()
        self.layers = [Layer(3, width, None, deep=False, kernel=first_kernel, stride=2 if coarse else 1)]
        for number in range(2, len(WIDTHS) + 1):
            inputs, outputs = width * WIDTHS[number - 2], width * WIDTHS[number - 1]
            skip = Unit(inputs, outputs, deep=False) if inputs != outputs else nn.Identity()
            # The released network has no skip connection in layer 7.
            self.layers.append(Layer(inputs, outputs, None if number == 7 else skip, deep=True))
        self.layers = cast(list[Layer], nn.ModuleList(self.layers))
        self.pooled = (3, 5, 7, 9) if coarse else (5, 7)
        self.dim = width * WIDTHS[-1]

    def compute(self, images: Tensor, *, counts: Sequence[int] = (), **_: Any) -> Tensor:
        x = images
        for number, (layer, count) in enumerate(zip(self.layers, counts, strict=True), 1):
            x = layer(x, count)
            if number in self.pooled:
                x = F.max_pool2d(x, 2, ceil_mode=True)
        return x.float().mean(dim=(2, 3))
