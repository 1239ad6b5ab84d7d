"""Fine-tuning, the bound, iCaRL, UCIR, BiC, WA, CCGN and DER + gate, against values worked out from their formulas."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn, tensor

from harness.api import Batch, ImageSet, Schedule, Step
from harness.baselines.bic import BiasCorrection, hold_out
from harness.baselines.icarl import sigmoid_loss
from harness.baselines.linear import mixed_loss
from harness.baselines.nearest_mean import NearestMean
from harness.baselines.ucir import CosineHead, margin_ranking
from harness.spec.methods import find_method
from harness.spec.protocol import DATASETS, load_protocol
from harness.spec.recipe import Setting
from harness.spec.run import resolve
from harness.train.batches import batch_sizes
from harness.train.method import add_task
from harness.train.weights import new_method

SINGLE_NETWORK = ("finetune", "bound", "icarl", "ucir", "bic", "wa")
LN2, LN3 = math.log(2), math.log(3)


def grown(name, steps, protocol="digits_b0s5", scale="smoke", **settings):
    run = resolve(load_protocol(protocol), find_method(name), scale, 0, settings)
    method = new_method(run, run.protocol.tasks(DATASETS[run.protocol.dataset].classes))
    for _ in range(steps):
        add_task(method)
    return method.eval()


def images_of(*counts):
    return ImageSet(np.arange(sum(counts)), np.repeat(np.arange(len(counts)), counts))


def values(terms):
    return {name: term.item() for name, term in terms.items()}


@pytest.fixture
def phases(harness, monkeypatch):
    """Trains a method on the digits at smoke scale, and gives each call of `fit` by (step, phase)."""
    fit, calls = Step.fit, {}

    def spy(step, phase, modules, loss, **options):
        method = step._context.method
        before = {name: value.clone() for name, value in method.state_dict().items()}
        fit(step, phase, modules, loss, **options)
        after = {name: value.clone() for name, value in method.state_dict().items()}
        data = options.get("data", step.data)
        calls[step.number, phase] = SimpleNamespace(step=step, data=data, before=before, after=after, options=options)

    def run(method, *arguments, steps=3):
        harness("run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, "--steps", steps,
                "--method", method, *arguments)  # fmt: skip
        return calls

    monkeypatch.setattr(Step, "fit", spy)
    return run


def test_mixed_loss_weighs_distillation_by_the_old_classes_share():
    # The student is uniform. At temperature 2 the teacher's [2 ln 3, 0] is (3/4, 1/4).
    terms = mixed_loss(torch.zeros(1, 3), tensor([2]), tensor([[2 * LN3, 0]]), 2)
    divergence = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert values(terms) == approx({"classes": LN3 / 3, "distillation": 2 / 3 * divergence}, abs=1e-6)


def test_finetune_sees_only_the_new_classes(phases):
    assert phases("finetune")[3, "train"].data.counts().tolist() == [0, 0, 0, 0, 4, 4]


def test_bound_starts_afresh_on_every_image(phases):
    third = phases("bound")[3, "train"]
    assert third.data.counts().tolist() == [4] * 6
    assert third.before["network.stem.norm.num_batches_tracked"] == 0


@pytest.mark.parametrize(("outputs", "divisor"), [(3, 100), (100, 100), (1000, 1000)])
def test_icarl_gives_an_exemplar_the_teachers_sigmoid_and_not_its_label(outputs, divisor):
    logits = torch.full((2, outputs), -50.0)
    logits[:, :3] = LN3
    # Each output says 3/4. Targets: (1/2, 0, 0) for the exemplar of class 0, and (3/4, 1, 0) for the new image.
    yes, no = math.log(4 / 3), math.log(4)
    expected = ((0.5 + 0.75 + 1) * yes + (0.5 + 2 + 0.25 + 1) * no) / 2 / divisor
    assert sigmoid_loss(logits, tensor([0, 1]), tensor([[0], [LN3]])).item() == approx(expected)


@pytest.mark.parametrize(("family", "first_mean"), [("cifar", [0.5**0.5] * 2), ("digits", [2 / 5**0.5, 1 / 5**0.5])])
def test_class_means_average_unit_features_and_mirror_all_but_digits(family, first_mean):
    # Two-pixel images are their own features. Class 0's unit features, (1, 0) and (0.6, 0.8), average (0.8, 0.4).
    pixels = tensor([[10.0, 0], [3, 4], [-1, -1]])
    step = SimpleNamespace(
        remember=lambda: images_of(2, 1), apply=lambda function, images: function(pixels[images.ids]), tensor=tensor
    )
    rule = NearestMean(2, 2, Setting(family, "paper", 2, 2))
    rule.measure(step, lambda images: images)
    assert rule(tensor([[5.0, 0], [0, 2]])).T.flatten().tolist() == approx([*first_mean, -(0.5**0.5), -(0.5**0.5)])


@pytest.mark.parametrize(("name", "rules"), [("icarl", ["nearest_mean", "head"]), ("ucir", ["head", "nearest_mean"])])
def test_both_rules_are_recorded_and_the_first_is_the_tables(phases, stored, name, rules):
    assert list(grown(name, 1)(torch.zeros(1, 3, 8, 8))) == rules
    phases(name)
    for step in stored()[name, "", 0].steps:
        assert step.top1 == step.rules[rules[0]]
        assert rules[1] in step.rules


def test_ucir_imprints_a_new_class_with_the_old_weights_mean_length():
    head = CosineHead()
    head.add(2, 2)
    head.add(1, 2)
    head.by_task[0].copy_(tensor([[2.0, 0], [0, 4]]))
    head.imprint(tensor([[10.0, 0], [0, 1]]), tensor([0, 0]))
    assert head.by_task[1].flatten().tolist() == approx([3 / 2**0.5] * 2)


def test_ucir_ranks_old_images_against_the_closest_new_classes():
    cosines = tensor([[0.6, 0.9, 0.4, 0.3, -0.5], [0.0, 0.8, 0.1, 0.5, 0.2], [0.9, 0.9, 0.0, 0.9, 0.9]])
    labels = tensor([0, 1, 2])
    # Hinges: 0.3 and 0.2; 0.2 and 0; none for the new image.
    assert margin_ranking(cosines, labels, 2, 0.5, 2).item() == approx(0.7 / 4)
    assert margin_ranking(cosines[:, :3], labels, 2, 0.5, 2).item() == approx(0.3 / 2)
    assert margin_ranking(cosines[2:], labels[2:], 2, 0.5, 2).item() == 0


def test_ucir_loss():
    method = grown("ucir", 3)
    axes = torch.eye(method.network.dim)
    method.network = nn.Identity()
    with torch.no_grad():
        method.head.scale.fill_(LN2)
        for weights, rows in zip(method.head.by_task, axes.split(2), strict=False):
            weights.copy_(7 * rows)
    # An image of class 0 that lies on class 4's axis, at a cosine of 0.6 to where the teacher has it.
    terms = method.loss(Batch(3 * axes[4:5], tensor([0]), 3 * axes[4:5] + 4 * axes[:1]))
    assert values(terms) == approx({"classes": math.log(7), "less_forget": 5 * 2**0.5 * 0.4, "margin": (1.5 + 0.5) / 2})


def test_ucir_trains_only_the_newest_class_weights_and_has_signed_features(phases):
    third = phases("ucir", "--set", "precision=fp32")[3, "train"]
    kept = [torch.equal(third.before[name], third.after[name]) for name in third.after if "by_task" in name]
    assert kept == [True, True, False]
    assert third.step.previous.embed(torch.linspace(-2, 2, 192).view(1, 3, 8, 8)).min() < 0


@pytest.mark.parametrize(
    ("exemplars", "share", "held"), [(200, 0.1, 20), (66, 0.1, 6), (20, 0.1, 2), (2, 0.1, 1), (100, 0.29, 29)]
)
def test_bic_holds_out_equally_many_of_each_class(exemplars, share, held):
    data = images_of(exemplars, exemplars, 500)
    train, validation = hold_out(data, share, np.random.default_rng(0))
    assert validation.counts().tolist() == [held] * 3
    assert sorted((train + validation).ids) == data.ids.tolist()


def test_bic_corrects_only_the_newest_classes():
    correction = BiasCorrection(2)
    correction.load_state_dict({"alpha": tensor(0.5), "beta": tensor(-1.0)})
    assert correction(tensor([[1.0, 2, 6, 8]])).tolist() == [[1, 2, 2, 3]]
    method = grown("bic", 2)
    method.correction = correction
    terms = method.correction_loss(Batch(None, tensor([0]), tensor([[0.0, 0, 2, 2]])))
    assert values(terms) == approx({"classes": math.log(4), "beta": 0.05})


def test_bic_fits_two_numbers_on_images_that_its_network_did_not_train_on(phases):
    calls = phases("bic", "--set", "precision=fp32")
    train, correction = calls[3, "train"], calls[3, "correction"]
    assert sorted((train.data + correction.data).ids) == sorted(train.step.data.ids)
    assert correction.data.counts().tolist() == [1] * 6
    changed = {name for name, value in correction.after.items() if not torch.equal(value, correction.before[name])}
    assert changed == {"correction.alpha", "correction.beta"}
    assert (correction.before["correction.alpha"], correction.before["correction.beta"]) == (1, 0)
    teacher, images = train.options["frozen"], torch.ones(1, 3, 8, 8)
    alpha, beta = (calls[2, "correction"].after[f"correction.{name}"] for name in ("alpha", "beta"))
    assert torch.allclose(teacher(images)[:, 2:], alpha * teacher.logits(images)[:, 2:] + beta)


@pytest.mark.parametrize(
    ("protocol", "decays"), [("imagenet100_b0s10", [1e-3, 5e-4, 1e-4]), ("cifar100_b0s10", [2e-4] * 3)]
)
def test_bic_weight_decay_falls_on_imagenet(protocol, decays):
    method = grown("bic", 0, protocol)
    assert [method.schedule(step).weight_decay for step in (1, 2, 10)] == approx(decays)


def test_wa_scales_new_logits_and_leaves_the_weights():
    method = grown("wa", 2)
    method.network = nn.Identity()
    weights = tensor([[3.0, 4], [1, 0], [0, 4], [8, 0]])
    method.head.weight = nn.Parameter(weights.clone())
    method.align()
    # γ = mean(5, 1) / mean(4, 8).
    assert method(torch.ones(1, 2)).tolist() == [[7, 1, 2, 4]]
    assert torch.equal(method.head.weight, weights)


def test_wa_clamps_its_head_and_distils_from_the_aligned_teacher(phases):
    calls = phases("wa")
    weights = calls[2, "train"].after["head.weight"]
    assert weights.min() == 0
    gamma = (weights[:2].norm(dim=1).mean() / weights[2:].norm(dim=1).mean()).item()
    assert calls[3, "train"].options["frozen"].alignment.tolist() == approx([1, 1, gamma, gamma])


def test_wa_restarts_its_head_once_after_the_warm_up(phases):
    call = phases("wa", "--set", "train.epochs=4", "--set", "train.warmup=0.5", steps=1)[1, "train"]
    head, restarts = call.step._context.method.head, []
    for epoch in range(4):
        before = head.weight.clone()
        call.options["before_epoch"](epoch)
        restarts.append(not torch.equal(before, head.weight))
    assert restarts == [False, False, True, False]


def test_ccgn_lets_only_the_predicted_tasks_head_answer():
    outputs, supernet = {"tasks": tensor([[0.0, 1], [1, 0]])}, {"logits": tensor([[9.0, 8, -2, -1], [1, 2, 9, 8]])}
    rules = dict(grown("ccgn", 2).rules(outputs, supernet))
    assert rules["logits"].tolist() == [[-math.inf, -math.inf, -2, -1], [1, 2, -math.inf, -math.inf]]


@pytest.mark.parametrize(("balanced", "counts"), [("false", [2, 2, 4, 4]), ("true", [2, 2, 2, 2])])
def test_ccgn_trains_on_the_supernets_memory(phases, balanced, counts):
    assert phases("ccgn", "--set", f"ccgn.balanced={balanced}", steps=2)[2, "ccgn"].data.counts().tolist() == counts


def test_the_gate_reuses_a_stored_der(phases, stored):
    phases("der", steps=2).clear()
    assert set(phases("der+gate", steps=2)) == {(1, "gate"), (2, "gate")}
    der, gated = (stored()[name, "", 0].steps for name in ("der", "der+gate"))
    assert [step.rules["ungated"] for step in gated] == [step.top1 for step in der]


@pytest.mark.parametrize("name", SINGLE_NETWORK)
@pytest.mark.parametrize("protocol", ["cifar100_b0s10", "cifar100_b50s5", "imagenet100_b0s10"])
def test_parameters_are_the_tables_11_2_million(name, protocol):
    with torch.device("meta"):
        method, counts = grown(name, 0, protocol, "paper"), []
        for _ in method.setup.planned_tasks:
            add_task(method)
            counts.append(method.parameter_count())
    assert round(np.mean(counts) / 1e6, 1) == 11.2


def test_parameters_that_the_gates_add():
    assert grown("ccgn", 10, "cifar100_b0s10", "paper").parameter_count() == 5120 * 64 + 64 + 64 * 10 + 10
    assert grown("der+gate", 10, "cifar100_b0s10", "paper").parameter_count() == 11_168_832 + 100 * 512


@pytest.mark.parametrize("name", [*SINGLE_NETWORK, "ccgn", "der+gate"])
@pytest.mark.parametrize(("base", "increment"), [(1, 1), (7, 2)])
def test_tasks_of_one_class_on_resnet32(harness, stored, tmp_path, name, base, increment):
    (tmp_path / "tiny.toml").write_text(f"dataset = 'digits'\nbase = {base}\nincrement = {increment}\nmemory = 20")
    harness("run", "--protocol", "tiny.toml", "--scale", "smoke", "--seeds", 1, "--steps", 3,
            "--method", name, "--set", "backbone=resnet32")  # fmt: skip
    steps = stored()[name, "backbone=resnet32", 0].steps
    assert [step.classes for step in steps] == [base, base + increment, min(10, base + 2 * increment)]


@pytest.mark.parametrize(("images", "sizes"), [(130, [64, 66]), (135, [64, 71]), (136, [64, 64, 8]), (3, [3])])
def test_an_epoch_never_ends_in_a_batch_of_a_few_images(images, sizes):
    assert batch_sizes(images, Schedule(epochs=1, batch_size=64)) == sizes
