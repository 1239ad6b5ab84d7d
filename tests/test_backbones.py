"""The ResNets' strided convolutions, at the shapes that oneDNN gets wrong."""

import math

import pytest
import torch
from torch.nn import functional as F

from harness.train.backbones import build_backbone


def test_taps_that_see_only_padding_get_no_gradient_in_bfloat16():
    conv = build_backbone("resnet10_smoke", 8).stages[-1][0].first.conv.bfloat16()
    for _ in range(30):
        # Freed at once, for the backward pass to find.
        [torch.full((conv.weight.numel() * halves // 2,), math.nan) for halves in (1, 2, 4, 8)]
        conv(torch.randn(12, 32, 1, 1).bfloat16()).sum().backward()
    assert conv.weight.grad.any(dim=(0, 1)).nonzero().tolist() == [[1, 1]]


@pytest.mark.parametrize(("size", "sides"), [(8, [4, 2, 1, 1]), (9, [5, 3, 2, 1]), (65, [17, 9, 5, 3])])
def test_every_stage_halves_a_map_of_more_than_one_pixel(size, sides):
    *maps, _ = build_backbone("resnet10_smoke", size)(torch.zeros(2, 3, size, size), maps=True)
    assert [stage.shape[-1] for stage in maps] == sides


@pytest.mark.parametrize("width", [4, 8, 16])
@pytest.mark.parametrize("side", [7, 56])
@pytest.mark.parametrize("preactivation", [False, True])
def test_a_narrow_shortcut_has_the_gradient_of_a_strided_convolution(width, side, preactivation):
    torch.manual_seed(0)
    network = build_backbone("resnet10_smoke", 224, widths=(width, 2 * width), preactivation=preactivation)
    shortcut = network.stages[1][0].shortcut
    conv = shortcut if preactivation else shortcut.conv
    maps = torch.randn(10, width, side, side).contiguous(memory_format=torch.channels_last)
    # Float64 does not go through oneDNN.
    exact = conv.weight.detach().double().requires_grad_()
    F.conv2d(maps.double(), exact, stride=2).square().mean().backward()
    conv(maps).square().mean().backward()
    torch.testing.assert_close(conv.weight.grad, exact.grad.float())
