"""The ResNets of the published recipes, and the small ones of the other scales."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.spec.protocol import LARGEST_SMALL_IMAGE
from harness.train.network import Network


@dataclass(frozen=True)
class Shape:
    widths: tuple[int, ...] = (64, 128, 256, 512)
    blocks: int = 2
    """Per stage."""
    stem_stride: int = 1
    """On small images. Large ones get ImageNet's 7x7 stride-2 stem and max-pool, unless `fine_stem` is set."""
    fine_stem: bool = False
    """PODNet's stem for large images: 3x3, stride 1, then max-pool."""
    preactivation: bool = False
    padded_shortcuts: bool = False
    """He et al.'s CIFAR networks: shortcuts without parameters, and no BatchNorm that starts at zero."""
    stage_relu: bool = True
    last_relu: bool = True


SHAPES = {
    "resnet18": Shape(),
    "resnet18_preact": Shape(preactivation=True),
    "resnet18_stride1": Shape(fine_stem=True),
    "resnet18_podnet": Shape(fine_stem=True, stage_relu=False),
    "resnet32": Shape((16, 32, 64), blocks=5, padded_shortcuts=True),
    "resnet10_small": Shape((32, 64, 128, 256), blocks=1, stem_stride=2),
    "resnet10_digits": Shape((16, 32, 64, 128), blocks=1),
    "resnet10_smoke": Shape((8, 16, 32, 64), blocks=1, stem_stride=2),
}


_VECTOR_CHANNELS = 16
"""The float32 values in an AVX-512 register."""


class _SubsampledConv(nn.Conv2d):
    """A 1x1 convolution of stride 2, taken as one of stride 1 on every second pixel.

    With a stride and fewer inputs than fill a register, oneDNN's float32 weight gradient overruns its buffer.
    """

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x[:, :, ::2, ::2])


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    conv: nn.Conv2d
    if (kernel, stride) == (1, 2) and inputs < _VECTOR_CHANNELS:
        conv = _SubsampledConv(inputs, outputs, kernel, bias=False)
    else:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


class ConvNorm(nn.Module):
    """Convolution, BatchNorm, an optional residual and an optional ReLU: one cuDNN kernel, once folded."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, relu: bool = True) -> None:
        super().__init__()
        self.conv = _conv(inputs, outputs, kernel, stride)
        self.norm: nn.BatchNorm2d | None = nn.BatchNorm2d(outputs)
        self.relu = relu

    def fold(self) -> None:
        if self.norm is not None:
            fused = nn.utils.fuse_conv_bn_eval(self.conv, self.norm)
            self.conv, self.norm = fused.to(Network.precision).to(memory_format=torch.channels_last), None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        # The fused kernels have no gradient, and ROCm builds lack them.
        if self.norm is None and self.relu and x.is_cuda and torch.version.cuda and not x.requires_grad:
            return self._fused(x, residual)
        y: Tensor = self.conv(x) if self.norm is None else self.norm(self.conv(x))
        if residual is not None:
            y += residual
        return y.relu_() if self.relu else y

    def _fused(self, x: Tensor, residual: Tensor | None) -> Tensor:
        conv: Any = self.conv
        x, weight = x.to(conv.weight.dtype), conv.weight
        rest = (conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, *rest)
        return torch.cudnn_convolution_add_relu(x, weight, residual, 1.0, *rest)


class _PaddedShortcut(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        x = x[:, :, ::2, ::2]
        return torch.cat([x, torch.zeros_like(x)], dim=1)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, relu: bool, shape: Shape) -> None:
        super().__init__()
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = ConvNorm(outputs, outputs, 3, relu=relu)
        self.shortcut: nn.Module = nn.Identity()
        if stride > 1:
            self.shortcut = _PaddedShortcut() if shape.padded_shortcuts else ConvNorm(inputs, outputs, 1, 2, relu=False)
        if self.second.norm is not None and not shape.padded_shortcuts:
            nn.init.zeros_(self.second.norm.weight)

    def forward(self, x: Tensor) -> Any:
        return self.second(self.first(x), self.shortcut(x))


class PreactivationBlock(nn.Module):
    """DER's variant, which also normalises the block's output."""

    def __init__(self, inputs: int, outputs: int, stride: int, relu: bool, shape: Shape) -> None:
        super().__init__()
        self.before = nn.BatchNorm2d(inputs)
        self.first = ConvNorm(inputs, outputs, 3, stride)
        self.second = _conv(outputs, outputs, 3)
        self.shortcut = _conv(inputs, outputs, 1, stride) if stride > 1 else None
        self.after = nn.BatchNorm2d(outputs)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        active = self.before(x).relu_()
        y: Tensor = self.after(self.second(self.first(active)) + (self.shortcut(active) if self.shortcut else x))
        return y.relu_() if self.relu else y


class ResNet(Network):
    """Gives pooled features; with `maps=True`, a list of each stage's output and then the features."""

    def __init__(self, shape: Shape, image_size: int) -> None:
        super().__init__()
        large = image_size > LARGEST_SMALL_IMAGE
        kernel, stride = (3, shape.stem_stride) if not large else (3, 1) if shape.fine_stem else (7, 2)
        width = shape.widths[0]
        self.stem = (_conv if shape.preactivation else ConvNorm)(3, width, kernel, stride)
        self.pool = nn.MaxPool2d(3, 2, padding=1) if large else nn.Identity()
        self.stages = nn.ModuleList()
        block = PreactivationBlock if shape.preactivation else Block
        for stage, outputs in enumerate(shape.widths):
            ends_in_relu = shape.stage_relu and (shape.last_relu or outputs != shape.widths[-1])
            blocks = nn.Sequential()
            for index in range(shape.blocks):
                relu = ends_in_relu or index < shape.blocks - 1
                blocks.append(block(width, outputs, 2 if stage and not index else 1, relu, shape))
                width = outputs
            self.stages.append(blocks)
        self.rectify = shape.last_relu and not shape.stage_relu
        self.dim = width
        self._unstride_single_pixels(math.ceil(image_size / stride / (2 if large else 1)))

    def _unstride_single_pixels(self, side: int) -> None:
        """On a 1x1 map a stride changes nothing, but with one, oneDNN's bfloat16 weight gradients hold stray memory."""
        for halvings, stage in enumerate(self.stages[1:]):
            for conv in stage.modules():
                if isinstance(conv, nn.Conv2d) and side <= 2**halvings:
                    conv.stride = (1, 1)

    def compute(self, images: Tensor, *, maps: bool = False, **_: Any) -> Tensor | list[Tensor]:
        x = self.pool(self.stem(images))
        outputs = []
        for stage in self.stages:
            x = stage(x)
            if maps:
                outputs.append(x)
        features: Tensor = F.adaptive_avg_pool2d((x.relu() if self.rectify else x).float(), 1).flatten(1)
        return [*outputs, features] if maps else features

    def fold(self) -> None:
        for module in list(self.modules()):
            if isinstance(module, ConvNorm):
                module.fold()


def build_backbone(name: str, image_size: int, **changes: Any) -> ResNet:
    return ResNet(replace(SHAPES[name], **changes), image_size)
