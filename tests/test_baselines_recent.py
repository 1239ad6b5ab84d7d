"""PODNet, RPSNet, DyTox and FOSTER, against values worked out from their formulas."""

import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from test_baselines_classic import LN2, LN3, grown, images_of, values
from torch import nn, tensor

from harness.api import Step
from harness.baselines import convit, dytox, foster, podnet, rpsnet
from harness.data.herding import herd
from harness.train.method import add_task

RESNET18 = 11_168_832


def kl(target, student):
    return sum(p * math.log(p / q) for p, q in zip(target, student, strict=True))


def counts_by_step(name, protocol, **settings):
    with torch.device("meta"):
        method, counts = grown(name, 0, protocol, "paper", **settings), []
        for _ in method.setup.planned_tasks:
            add_task(method)
            counts.append(method.parameter_count())
    return counts


@pytest.fixture
def phases(harness, monkeypatch):
    """Trains at smoke scale, and gives by (step, phase) what `fit` got and which of the method's tensors changed."""
    fit, seen = Step.fit, {}

    def watched(step, phase, *arguments, **options):
        method = step._context.method
        before = {name: value.clone() for name, value in method.state_dict().items()}
        fit(step, phase, *arguments, **options)
        changed = {name for name, value in method.state_dict().items() if not torch.equal(value, before[name])}
        data = options.get("data", step.data)
        seen[step.number, phase] = SimpleNamespace(step=step, data=data, before=before, changed=changed)

    def train(name, *options):
        harness("run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, "--method", name, *options)
        return seen

    monkeypatch.setattr(Step, "fit", watched)
    return train


def test_podnet_weighs_a_class_s_proxies_by_their_softmax():
    proxies = tensor([[[2.0, 0], [0, 5]], [[-3, 0], [-1, 0]]])
    scores = podnet.class_scores(tensor([[7.0, 0]]), proxies)
    assert scores[0].tolist() == approx([-2 / (1 + math.e**2), -4])


@pytest.mark.parametrize(("label", "expected"), [(0, math.log(1 + 2 / 3 + 1 / 3)), (1, math.log((2 + 1 / 3) * 3 / 2))])
def test_podnet_nca_loss_is_the_released_one(label, expected):
    assert podnet.nca_loss(tensor([[LN3, LN2, 0]]) + 9, tensor([label])).item() == approx(expected, abs=1e-5)


def test_podnet_pools_squares_over_width_and_height():
    assert podnet.pooled(tensor([[[[1.0, -2], [0, 0]]]]))[0].tolist() == approx(np.array([5, 0, 1, 4]) / 42**0.5)


def test_podnet_distances_are_unsquared_and_have_a_gradient_at_zero():
    same = tensor([[1.0, 0]], requires_grad=True)
    student = {"stage1": tensor([[0.0, 1]]), "stage2": same, "features": tensor([[3.0, 4]])}
    terms = podnet.pod_losses(student, dict.fromkeys(student, tensor([[1.0, 0]])))
    assert values(terms) == approx({"spatial": 2**0.5 / 2, "flat": 1 - 3 / 5})
    terms["spatial"].backward()
    assert same.grad.isfinite().all()


def test_podnet_proxies_start_at_cluster_centres():
    tight, rng = tensor([[24.0, 7], [24, -7], [-24, 7], [-48, -14]]), np.random.default_rng(0)
    assert np.array(sorted(podnet.cluster_centres(tight, 2, rng).tolist())) == approx(np.array([[-0.96, 0], [0.96, 0]]))
    assert podnet.cluster_centres(tight[[0, 0]], 3, rng).numpy() == approx(np.array([[0.96, 0.28]] * 3))


def test_podnet_trains_old_proxies_only_in_its_balanced_phase(phases):
    seen = phases("podnet", "--steps", 2)
    assert list(seen) == [(1, "train"), (2, "train"), (2, "finetune")]
    train, finetune = seen[2, "train"], seen[2, "finetune"]
    # Four images are fewer than ten proxies, so each proxy is one image's unit feature times the old mean length.
    length = train.before["proxies.0"].norm(dim=2).mean().item()
    assert train.before["proxies.1"].norm(dim=2).numpy() == approx(length, rel=1e-5)
    assert {"proxies.1", "scale"} <= train.changed and "proxies.0" not in train.changed
    assert finetune.changed == {"proxies.0", "proxies.1"}
    assert finetune.data.counts().tolist() == [2, 2, 2, 2]


def test_podnet_is_the_tables_backbone_plus_its_proxies():
    assert round(RESNET18 / 1e6, 1) == 11.2
    assert counts_by_step("podnet", "cifar100_b50s2") == [RESNET18 + 1 + 10 * 512 * c for c in (50, 75, 100)]


def test_rpsnet_distils_towards_old_logits_and_a_one_hot_without_negative_terms():
    # The target logits are (2 ln 3, 1, 0): at temperature 2, weights of 3, √e and 1. Only the first exceeds a third.
    first = 3 / (4 + math.e**0.5)
    loss = rpsnet.clamped_distillation(torch.zeros(2, 3), tensor([[2 * LN3]] * 2), tensor([1, 2]))
    assert loss.item() == approx(first * math.log(3 * first))


def test_rpsnet_distillation_grows_from_the_fourth_step():
    assert [rpsnet.distillation_weight(step, 2.5) for step in (2, 3, 4, 5, 10)] == [1, 1, 2.5, 5, 17.5]


def test_rpsnet_holds_out_a_share_of_each_class_but_never_its_last_image():
    train, held = rpsnet.hold_out(images_of(1, 2, 50), 0.1, np.random.default_rng(0))
    assert (train.counts().tolist(), held.counts().tolist()) == ([1, 1, 45], [0, 1, 5])
    assert sorted((train + held).ids) == list(range(53))


def test_rpsnet_shares_a_unit_that_is_drawn_again():
    method = grown("rpsnet", 5)
    for draws in ([0, 1, 7, 0, 0, 0, 0, 0, 3], [1, 1, 2, 0, 0, 0, 0, 0, 0]):
        method.draw_path(SimpleNamespace(integers=lambda units, size, draws=draws: np.array(draws)))
    assert method.counts.tolist() == [2, 2, 3, 1, 1, 1, 1, 1, 2]
    assert method.fresh.nonzero().flatten().tolist() == [0, 2]


def test_rpsnet_keeps_the_candidate_that_is_best_on_images_it_did_not_train_on(phases, monkeypatch):
    scored = []

    def second_is_best(candidate, step, images):
        scored.append((candidate, images))
        return float(len(scored) == 2)

    monkeypatch.setattr(rpsnet.Rpsnet, "balanced_accuracy", second_is_best)
    seen = phases("rpsnet", "--steps", 4, "--set", "rpsnet.candidates=3")
    assert list(seen) == [(1, "train"), (2, "train"), (3, "path1"), (3, "path2"), (3, "path3"), (4, "train")]
    for number, (_, held) in enumerate(scored, 1):
        path = seen[3, f"path{number}"]
        assert sorted((path.data + held).ids) == sorted(path.step.data.ids)
    winner, last = scored[1][0], seen[4, "train"]
    assert all(torch.equal(value, last.before[name]) for name, value in winner.state_dict().items())
    first_path = {name for name in last.changed if ".units.0." in name}
    assert {name.split(".")[-1] for name in first_path} == {"running_mean", "running_var", "num_batches_tracked"}
    assert "network.layers.3.skip.convs.0.weight" in last.changed
    for layer, fresh in enumerate(winner.fresh.tolist()):
        assert (f"network.layers.{layer}.units.1.convs.0.weight" in last.changed) == fresh


def test_rpsnet_counts_its_active_units_and_cannot_reach_the_tables_number():
    def conv(inputs, outputs):
        return 9 * inputs * outputs + 3 * outputs

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    path = conv(3, 64) + sum(conv(a, b) + conv(b, b) for a, b in pairwise(widths))
    skips = conv(64, 128) + conv(128, 256) + conv(256, 512)
    method = grown("rpsnet", 5, "cifar100_b0s5", "paper")
    assert method.parameter_count() == path + skips + 100 * 513
    method.counts.fill_(3)
    assert method.parameter_count() == 3 * path + skips + 100 * 513 < 60.6e6


def test_dytox_loss_terms_are_means_over_elements():
    logits, old, divergence = tensor([[0, 0, LN3]]), tensor([[LN3, 0]]), tensor([[-LN3, LN3]])
    assert values(dytox.incremental_loss(logits, old, divergence, tensor([2]), 0.1)) == approx(
        {
            "classes": 1 / 3 * (2 * LN2 + math.log(4 / 3)) / 3,
            "distillation": 2 / 3 * kl((3 / 4, 1 / 4), (1 / 2, 1 / 2)) / 2,
            "divergence": 0.1 * math.log(4 / 3),
        },
        rel=1e-5,
    )


def test_dytox_shows_a_third_of_the_images_three_times():
    batches = dytox.repeated_batches(14, 3, np.random.default_rng(0), [6, 6])
    assert [np.unique(batch, return_counts=True)[1].tolist() for batch in batches] == [[3, 3], [3, 3]]
    assert not set(batches[0]) & set(batches[1])


def test_dytox_nine_heads_start_on_the_nine_neighbours():
    weights = convit.GatedPositionalAttention(24, 12, 5).by_offset()[:9, 12]
    assert sorted(weights.argmax(dim=1).tolist()) == [6, 7, 8, 11, 12, 13, 16, 17, 18]
    assert weights[4, 12].item() == approx(1 / (1 + 2 / math.e + 2 / math.e**4) ** 2)


def test_dytox_gate_mixes_attention_by_content_and_by_offset():
    attention = convit.GatedPositionalAttention(1, 1, 2)
    nn.init.zeros_(attention.query.weight)
    nn.init.ones_(attention.output.weight)
    gate, own = 1 / (1 + 1 / math.e), 1 / (1 + 1 / math.e) ** 2
    assert attention(tensor([[[1.0], [0], [0], [0]]]))[0, 0].item() == approx((1 - gate) / 4 + gate * own)


def test_dytox_tokens_in_one_pass_equal_a_pass_for_each():
    torch.manual_seed(0)
    attention, tokens, patches = convit.TaskAttention(8, 2), 20 * torch.randn(3, 4, 8), 20 * torch.randn(3, 5, 8)
    reference = nn.MultiheadAttention(8, 2, bias=False, batch_first=True)
    reference.in_proj_weight.data = torch.cat([attention.query.weight, attention.key.weight, attention.value.weight])
    reference.out_proj.weight = attention.output.weight
    alone = [reference(token, *[torch.cat([token, patches], dim=1)] * 2)[0] for token in tokens.split(1, dim=1)]
    torch.testing.assert_close(attention(tokens, patches), torch.cat(alone, dim=1))


def test_dytox_freezes_old_tokens_and_then_the_encoder(phases):
    seen = phases("dytox", "--steps", 2)
    train, finetune = seen[2, "train"], seen[2, "finetune"]
    old, new = {"decoder.tokens.0", "heads.0.1.weight"}, {"decoder.tokens.1", "heads.1.1.weight"}
    assert new | {"encoder.positions"} <= train.changed and not old & train.changed
    assert old | new <= finetune.changed and not any(name.startswith("encoder") for name in finetune.changed)
    assert finetune.data.counts().tolist() == [2, 2, 2, 2]


def test_dytox_refuses_heads_that_do_not_divide_its_width(harness):
    output = harness("run", "--protocol", "digits_b0s5", "--method", "dytox", "--set", "dytox.heads=7", fails=True)
    assert "must be a multiple of dytox.heads (7)" in output


@pytest.mark.parametrize(
    ("protocol", "published"), [("cifar100_b0s5", 10.7), ("cifar100_b0s50", 10.7), ("imagenet100_b0s10", 11.0)]
)
def test_dytox_has_the_tables_parameters(protocol, published):
    assert round(np.mean(counts_by_step("dytox", protocol)) / 1e6, 1) == published


def test_dytox_on_imagenet1000_has_the_tables_parameters_at_its_last_step():
    assert round(counts_by_step("dytox", "imagenet1000_b0s10")[-1] / 1e6, 1) == 11.4


def test_foster_weighs_classes_by_their_effective_number():
    # With β = 1/2, one image counts as 1 and two as 3/2.
    assert foster.class_weights(tensor([1, 2]), 0.5).tolist() == approx([6 / 5, 4 / 5])


def test_foster_boosting_divides_the_logits_only_for_its_main_term():
    joint, alone, old = tensor([[2 * LN2, 0, LN3 / 2]]), torch.zeros(1, 3), tensor([[0, 2 * LN3]])
    assert values(foster.boosting_loss(joint, alone, old, tensor([2]), tensor([2, 0.5, 0.5]))) == approx(
        {"classes": LN2, "enhancement": LN3, "distillation": kl((1 / 4, 3 / 4), (2 / 3, 1 / 3))}, rel=1e-5
    )


def test_foster_compression_reweighs_the_teacher_s_probabilities():
    loss = foster.compression_loss(tensor([[2 * LN2, 0]]), tensor([[0, 2 * LN2]]), tensor([0.5, 1.5]))
    assert loss.item() == approx(kl((1 / 7, 6 / 7), (2 / 3, 1 / 3)), rel=1e-5)


@pytest.mark.parametrize(
    ("protocol", "betas"),
    [
        ("cifar100_b0s5", [0.97, 0.96, 0.95, 0.94]),
        ("cifar100_b0s10", [0.98, 0.975, 0.97, 0.965, 0.96, 0.955, 0.95, 0.945, 0.94]),
        ("cifar100_b0s20", [0.96] * 19),
        ("cifar100_b50s10", [0.94] * 10),
        ("imagenet100_b50s10", [0.97] * 10),
    ],
)
def test_foster_has_the_released_betas(protocol, betas):
    method = grown("foster", 0, protocol)
    assert [method.boosting_beta(step) for step in range(2, len(betas) + 2)] == approx(betas)


def test_foster_s_herding_is_the_shared_one():
    features = torch.randn(30, 6, generator=torch.Generator().manual_seed(0))
    unit, picks = nn.functional.normalize(features), []
    for count in range(1, 11):
        distances = (unit.mean(dim=0) - (unit[picks].sum(dim=0) + unit) / count).norm(dim=1)
        distances[picks] = math.inf
        picks.append(int(distances.argmin()))
    assert herd(features, 10).tolist() == picks


def test_foster_boosts_beside_the_last_student_and_then_compresses_into_it(phases):
    seen = phases("foster", "--steps", 3)
    train, compress = seen[3, "train"], seen[3, "compress"]
    assert {name.split(".")[0] for name in train.changed} == {"booster", "joint_head"}
    assert {name.split(".")[0] for name in compress.changed} == {"network", "head"}
    start = train.before
    for branch in ("old_branch", "booster"):
        assert torch.equal(start[f"{branch}.stem.conv.weight"], start["network.stem.conv.weight"])
    for head in ("head", "joint_head"):
        assert torch.equal(start[f"{head}.weight"][:4, :64], train.step.previous.head.weight)


def test_foster_counts_its_student_which_on_cifar_is_the_tables_size_only_with_resnet18():
    assert round(np.mean(counts_by_step("foster", "cifar100_b0s5")) / 1e6, 2) == 0.47
    assert round(np.mean(counts_by_step("foster", "cifar100_b0s5", backbone="resnet18")) / 1e6, 1) == 11.2
    assert round(np.mean(counts_by_step("foster", "imagenet100_b0s10")) / 1e6, 1) == 11.2


@pytest.mark.parametrize(("name", "rules"), [("podnet", ["head", "nearest_mean"]), ("foster", ["student", "teacher"])])
def test_both_rules_are_returned_with_the_tables_one_first(name, rules):
    assert list(grown(name, 2, backbone="resnet32")(torch.zeros(1, 3, 8, 8))) == rules


@pytest.mark.parametrize("name", ["rpsnet", "dytox"])
@pytest.mark.parametrize(("size", "protocol"), [(8, "cifar100_b0s5"), (37, "cifar100_b0s5"), (65, "imagenet100_b0s10")])
def test_own_networks_take_any_image_size(name, size, protocol):
    usual = grown(name, 0, protocol, "small")
    method = type(usual)(replace(usual.setup, image_size=size))
    add_task(method)
    assert method(torch.zeros(2, 3, size, size)).shape == (2, method.classes)
