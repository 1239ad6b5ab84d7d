"""What only a GPU runs: folded branches, float16, CUDA graphs and torch.compile."""

from itertools import product

import pytest
import torch
from fake_data import write_folder

from harness.spec.recipe import BACKBONES
from harness.store import Store
from harness.train.backbones import build_backbone
from harness.train.devices import use_device
from harness.train.graphs import ReplayedUpdate
from harness.train.network import mixed_precision, snapshot
from harness.train.step import place_on

pytestmark = pytest.mark.cuda


def settled(name, images):
    """A backbone whose every BatchNorm has a scale, a shift and the statistics of `images`."""
    network = build_backbone(name, images.shape[-1])
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.6)
            torch.nn.init.normal_(module.bias, 0, 0.1)
    with torch.no_grad():
        network(images)
    return network.eval()


@pytest.mark.parametrize(("name", "size"), [*((name, 32) for name in BACKBONES), ("resnet18", 96)])
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16, torch.float16])
def test_a_folded_branch_gives_the_features_of_the_cpu(name, size, precision):
    torch.manual_seed(0)
    network = settled(name, images := torch.randn(16, 3, size, size))
    with torch.no_grad():
        expected = network(images)
    with mixed_precision(precision):
        frozen = snapshot(place_on(network, torch.device("cuda")))
        # cuDNN picks its kernels by batch size and layout.
        for copies, layout in product((1, 67), (torch.channels_last, torch.contiguous_format)):
            # The fused kernels get uninitialised output buffers, so leave NaN for them to find.
            poison = [torch.full((count,), torch.nan, dtype=precision, device="cuda") for count in [2**28, 2**17]]
            del poison
            features = frozen(images.repeat(copies, 1, 1, 1).cuda().contiguous(memory_format=layout)).cpu()
            wanted = expected.repeat(copies, 1)
            assert (features - wanted).norm() < (0.04 if precision == torch.bfloat16 else 0.005) * wanted.norm()


def test_gradients_pass_through_a_folded_branch():
    torch.manual_seed(0)
    use_device(device := torch.device("cuda"))
    network = settled("resnet10_small", images := torch.randn(16, 3, 32, 32))
    (expected,) = torch.autograd.grad(network(images.requires_grad_()).sum(), images)
    (gradient,) = torch.autograd.grad(snapshot(place_on(network, device))(images.cuda()).sum(), images)
    assert (gradient - expected).norm() < 0.005 * expected.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mctd_learns_the_digits_from_replayed_graphs(harness, stored, monkeypatch, precision):
    recorded = []
    record = ReplayedUpdate._record
    monkeypatch.setattr(ReplayedUpdate, "_record", lambda *arguments: recorded.append(record(*arguments)))
    harness("run", "--protocol", "digits_b0s5", "--seeds", 1, "--device", "cuda", "--set", f"precision={precision}")
    assert len(recorded) == 5 + 4 + 5
    for record in stored().values():
        assert record.steps[-1].top1 >= 90
        assert (record.provenance[0].precision, record.provenance[0].hardware) == (
            precision,
            torch.cuda.get_device_name(),
        )


def test_a_run_goes_on_from_the_gpu_to_the_cpu_and_back(harness, stored):
    for steps, device in ((1, "cuda"), (2, "cpu"), (3, "cuda")):
        harness("run", "--protocol", "digits_b0s5", "--seeds", 1, "--device", device, "--steps", steps)
    record = stored()["mctd", "", 0]
    assert [entry.from_step for entry in record.provenance] == [1, 2, 3]
    assert record.steps[-1].top1 >= 90


def test_streamed_images_train_while_the_next_chunk_is_read(harness, stored, tmp_path):
    write_folder(tmp_path / "images", classes=4, train=24, test=8, size=80)
    (tmp_path / "large.toml").write_text('dataset = "images"\nbase = 2\nincrement = 2\nmemory = 20\nimage_size = 72\n')
    sizes = [
        "--set",
        "train.batch_size=16",
        "--set",
        "train.lr=0.02",
        "--set",
        "gate.batch_size=16",
        "--set",
        "gate.lr=0.02",
    ]
    harness("run", "--protocol", "large.toml", "--scale", "small", "--seeds", 1, "--device", "cuda", *sizes)
    assert all(record.steps[-1].top1 >= 70 for record in stored().values())


def test_the_backbone_compiles_once_for_all_steps(harness, tmp_path):
    from torch._dynamo.utils import counters

    write_folder(tmp_path / "images", classes=6, train=32, test=8)
    (tmp_path / "mine.toml").write_text('dataset = "images"\nbase = 2\nincrement = 2\nmemory = 48\n')
    settings = ["backbone=resnet10_smoke", "train.epochs=10", "train.batch_size=16", "train.lr=0.02"]
    command = ["run", "--protocol", "mine.toml", "--method", "supernet", "--seeds", 1, "--device", "cuda"]
    command += [part for setting in settings for part in ("--set", setting)]
    before = counters["stats"]["unique_graphs"]
    harness(*command, "--steps", 1)
    after_one = counters["stats"]["unique_graphs"]
    harness(*command)
    assert before < after_one == counters["stats"]["unique_graphs"]
    ((_, record),) = Store(tmp_path / "results").read()[0]
    assert record.steps[-1].top1 >= 80
