"""DyTox's transformer: ConViT's gated positional attention (d'Ascoli et al., ICML 2021), then task attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.api import Network

DEEPEST_DROP_RATE = 0.1


def small_normal(*shape: int) -> nn.Parameter:
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(shape), std=0.02))


def linear(inputs: int, outputs: int, *, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    layer.weight = small_normal(outputs, inputs)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value = (linear(width, width, bias=False) for _ in range(3))
        self.output = linear(width, width)

    def by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 2, (self.heads, -1)).transpose(1, 2)

    def merged(self, x: Tensor) -> Any:
        return self.output(x.transpose(1, 2).flatten(2))


class GatedPositionalAttention(_Attention):
    """Each head mixes attention by content with attention by offset, and starts out much like a convolution's tap."""

    offsets: Tensor

    def __init__(self, width: int, heads: int, side: int) -> None:
        super().__init__(width, heads)
        self.gate = nn.Parameter(torch.ones(heads, 1, 1))
        self.position = linear(3, heads)
        cells = torch.cartesian_prod(*[torch.arange(float(side))] * 2).flip(1)
        shifts = cells - cells[:, None]
        self.register_buffer("offsets", torch.cat([shifts, shifts.square().sum(2, keepdim=True)], 2), persistent=False)
        taps = torch.arange(kernel := math.isqrt(heads)) - (kernel - 1) / 2
        with torch.no_grad():
            self.position.weight[: kernel**2] = F.pad(2 * torch.cartesian_prod(taps, taps), (0, 1), value=-1)
            nn.init.eye_(self.value.weight)

    def by_offset(self) -> Tensor:
        """Heads x queries x keys."""
        # Squared distances need more digits than half precision has.
        with torch.autocast(self.offsets.device.type, enabled=False):
            scores: Tensor = self.position(self.offsets)
            return scores.permute(2, 0, 1).softmax(dim=2)

    def forward(self, x: Tensor) -> Any:
        query, key, value = (self.by_head(layer(x)) for layer in (self.query, self.key, self.value))
        by_content = F.scaled_dot_product_attention(query, key, value)
        by_offset = torch.einsum("hqk,nhkd->nhqd", self.by_offset().to(value.dtype), value)
        return self.merged(torch.lerp(by_content, by_offset, self.gate.sigmoid().to(value.dtype)))


class TaskAttention(_Attention):
    """Each task token attends to itself and the patches. All go in one pass, which projects the patches only once."""

    def forward(self, tokens: Tensor, patches: Tensor) -> Any:
        everything = torch.cat([tokens, patches], dim=1)
        keys = torch.arange(everything.shape[1], device=tokens.device)
        visible = (keys == keys[: tokens.shape[1], None]) | (keys >= tokens.shape[1])
        projected = self.query(tokens), self.key(everything), self.value(everything)
        query, key, value = map(self.by_head, projected)
        return self.merged(F.scaled_dot_product_attention(query, key, value, attn_mask=visible))


class Block(nn.Module):
    def __init__(self, attention: nn.Module, width: int, drop_rate: float) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), attention
        self.mlp = nn.Sequential(nn.LayerNorm(width), linear(width, 4 * width), nn.GELU(), linear(4 * width, width))
        self.drop_rate = drop_rate

    def forward(self, x: Tensor, *context: Tensor) -> Tensor:
        # Stochastic depth drops an image's patches together, but each task token on its own.
        draws = (len(x), x.shape[1] if context else 1, 1)
        x = x + self._dropped(self.attention(*map(self.norm, (x, *context))), draws)
        return x + self._dropped(self.mlp(x), draws)

    def _dropped(self, branch: Tensor, draws: tuple[int, ...]) -> Tensor:
        if not (self.training and self.drop_rate):
            return branch
        return branch * F.dropout(branch.new_ones(draws), self.drop_rate)


class Encoder(Network):
    """From images to patch tokens: at most `grid` to a side, padded where they do not tile the image."""

    def __init__(self, image_size: int, grid: int, width: int, heads: int, depth: int) -> None:
        super().__init__()
        patch = math.ceil(image_size / grid)
        side = math.ceil(image_size / patch)
        self.dim, self.padding = width, side * patch - image_size
        self.patches = nn.Conv2d(3, width, patch, stride=patch)
        self.positions = small_normal(side**2, width)
        rates = [DEEPEST_DROP_RATE * index / depth for index in range(depth)]
        self.blocks = nn.Sequential(*(Block(GatedPositionalAttention(width, heads, side), width, r) for r in rates))

    def compute(self, images: Tensor, **_: Any) -> Any:
        if self.padding:
            images = F.pad(images, (0, self.padding, 0, self.padding))
        return self.blocks(self.patches(images).flatten(2).transpose(1, 2) + self.positions)


class Decoder(Network):
    """From patch tokens to one embedding per task: images x tasks x width."""

    compilable = False  # It has one more token in every step.

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.dim = width
        self.block = Block(TaskAttention(width, heads), width, DEEPEST_DROP_RATE)
        self.tokens = nn.ParameterList()

    def compute(self, images: Tensor, **_: Any) -> Any:
        return self.block(torch.stack(list(self.tokens)).expand(len(images), -1, -1), images)
