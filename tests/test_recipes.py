import pytest

from harness.data.augment import POLICIES
from harness.errors import HarnessError
from harness.spec.digest import method_files, source_digest
from harness.spec.methods import MethodRef
from harness.spec.protocol import load_protocol
from harness.spec.recipe import BACKBONES, SCALES, Setting, recipe_keys
from harness.spec.run import resolve
from harness.spec.schedule import AUGMENTATIONS, Schedule
from harness.spec.values import parse_settings
from harness.train.backbones import SHAPES
from harness.train.weights import new_method


def run(method="mctd", protocol="cifar100_b0s10", scale="paper", seed=0, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return resolve(load_protocol(protocol), MethodRef(method), scale, seed, settings)


def rates(stage, phase):
    schedule = Schedule.of(stage.recipe, phase)
    return [schedule.learning_rate(epoch) for epoch in range(schedule.epochs)]


def test_mctds_published_schedule():
    expected = [0.01 + 0.009 * max(e - 1, 0) for e in range(11)] + [0.1] * 59 + [0.01] * 40 + [0.001] * 20
    assert rates(run(), "train") == rates(run(), "gate") == pytest.approx(expected)
    assert rates(run(), "heads") == pytest.approx([0.1] * 15 + [0.01] * 15)
    published = {"train.batch_size": 128, "gate.batch_size": 512, "gate.zeta": 12, "gate.centroids": 10, "gate.tau": 1}
    assert published.items() <= run().recipe.items()


def test_ders_published_schedule():
    expected = [0.01 * (e + 1) for e in range(10)] + [0.1] * 100 + [0.01] * 20 + [0.001] * 40
    assert rates(run("der"), "train") == pytest.approx(expected)
    base = [0.1] * 60 + [0.01] * 60 + [0.001] * 40 + [0.0001] * 40
    assert rates(run("der", "cifar100_b50s5"), "base") == pytest.approx(base)


@pytest.mark.parametrize(
    ("protocol", "backbone", "epochs", "drops", "batches"),
    [
        ("imagenet100_b0s10", "resnet18", 130, [40, 70, 100], (256, 512)),
        ("imagenet100_b50s10", "resnet18_podnet", 120, [50, 70, 90], (256, 512)),
        ("imagenet1000_b0s10", "resnet18_preact", 130, [40, 70, 100], (1024, 1024)),
    ],
)
def test_imagenet_recipes(protocol, backbone, epochs, drops, batches):
    stage = run(protocol=protocol)
    lr = rates(stage, "gate")
    assert (len(lr), [e for e in range(1, epochs) if lr[e] < lr[e - 1]], lr.index(0.1)) == (epochs, drops, 6)
    assert [stage.recipe[key] for key in ("backbone", "train.batch_size", "gate.batch_size")] == [backbone, *batches]


@pytest.mark.parametrize("method", ["supernet", "der", "mctd", "der+gate", "ccgn"])
def test_the_heads_keep_the_published_temperature_except_on_the_small_network(method):
    cases = {("cifar100_b0s5", "paper"): 5, ("cifar100_b0s5", "small"): 1, ("imagenet100_b0s10", "paper"): 1}
    assert {case: run(method, *case).recipe["heads.temperature"] for case in cases} == cases


def test_warm_up_and_milestones_follow_the_epochs():
    assert rates(run(train__epochs=13), "train") == pytest.approx([0.01, 0.01] + [0.1] * 5 + [0.01] * 4 + [0.001] * 2)
    assert rates(run(scale="smoke"), "heads") == [0.1]


@pytest.mark.parametrize(
    ("method", "protocol", "phase", "drops"),
    [
        ("bound", "cifar100_b0s5", "train", [20, 24, 27]),
        ("bic", "cifar100_b0s5", "train", [20, 23, 27]),
        ("der", "cifar100_b50s5", "base", [20, 24, 27]),
        ("mctd", "imagenet100_b0s10", "gate", [20, 23, 27]),
        ("mctd", "cifar100_b0s5", "gate", [16, 25]),
        ("ucir", "cifar100_b0s5", "train", [15, 22]),
        ("rpsnet", "cifar100_b0s5", "train", [20, 22, 25, 28]),
    ],
)
def test_a_shortened_schedule_keeps_its_full_rate_for_at_least_half(method, protocol, phase, drops):
    lr = rates(run(method, protocol, "small"), phase)
    assert [epoch for epoch in range(1, len(lr)) if lr[epoch] < lr[epoch - 1]] == drops


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("mistake", [{"milestones": "30/60"}, {"warmup": 5}, {"decay": "cos"}, {"optimizer": "SGD"}])
def test_a_methods_own_schedule_is_checked_as_a_setting_is(scale, mistake):
    with pytest.raises(HarnessError, match=rf"train\.{next(iter(mistake))} must be"):
        recipe_keys({"train": Schedule(epochs=100, **mistake)}, {}, Setting("cifar", scale, 10, 10))


def test_overrides_are_what_differs_and_matters():
    stage = run(train__epochs=130, train__lr=0.05, gate__distill=False, gate__kd_temperature=4)
    assert stage.key.overrides == "gate.distill=false train.lr=0.05"
    assert stage.parent.key.overrides == "train.lr=0.05"
    assert run(scale="small", train__epochs=130).key.overrides == "train.epochs=130"


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("podnet", "train.milestones", 0.5),
        ("podnet", "train.gamma", 0.5),
        ("mctd", "train.final_lr", 0.01),
        ("icarl", "train.warmup_shape", "tenth"),
        ("der+gate", "base.augment", "cutout"),
    ],
)
def test_a_key_without_effect_makes_no_new_run(method, key, value):
    assert run(method, "cifar100_b50s5", **{key: value}).key == run(method, "cifar100_b50s5").key


@pytest.mark.parametrize("method", ["der", "wa", "supernet"])
def test_train_augment_holds_for_a_large_first_step(method):
    stage = run(method, "cifar100_b50s5", "smoke", train__augment="randaugment")
    assert new_method(stage, (50, 10)).schedule(1).augment == "randaugment"


def test_gates_share_a_supernet_and_inference_keys_share_a_gate():
    assert run(gate__augment="cutout").parent.key == run(gate__centroids="class").parent.key == run("supernet").key
    rescored = run(gate__zeta=4, gate__top_branches=2)
    assert (rescored.readout, rescored.parent.key) == (True, run().key)


def test_identity_covers_what_decides_the_result():
    order = list(range(100))
    identities = [
        run().identity("data", order),
        run().identity("other data", order),
        run().identity("data", order[::-1]),
        run(seed=1).identity("data", order),
        run(train__lr=0.2).identity("data", order),
        run(protocol="cifar100_b50s5").identity("data", order),
    ]
    assert len(set(identities)) == len(identities)
    assert run(train__lr=0.1).identity("data", order) == identities[0]


def test_comma_lists_sweep():
    assert parse_settings(["a=1,2.5", " b = True"]) == [{"a": 1, "b": True}, {"a": 2.5, "b": True}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--protocol", "cifar100_b0s11"], "Did you mean 'cifar100_b0s1"),
        (["--protocol", "nowhere.toml"], "does not exist"),
        (["--method", "icarll"], "Did you mean 'icarl'"),
        (["--set", "train.epoch=3"], "Did you mean 'train.epochs'"),
        (["--set", "train.epochs"], "KEY=VALUE"),
        (["--set", "train.epochs=0"], "at least 1"),
        (["--set", "train.epochs=2.5"], "whole number"),
        (["--set", "train.lr=nan"], "above 0"),
        (["--set", "train.lr=0,1"], "above 0"),
        (["--set", "train.lr=1", "--set", "train.lr=2"], "set twice"),
        (["--set", "train.milestones=70/110"], "fractions"),
        (["--set", "gate.distill=maybe"], "true or false"),
        (["--set", "gate.centroids=many"], "or 'class'"),
        (["--set", "gate.centroids=1000000"], "below"),
        (["--set", "backbone=vgg"], "one of resnet18"),
        (["--set", "order=nowhere.txt"], "no file"),
        (["--method", "der", "--set", "gate.zeta=4"], "Unknown recipe key"),
        (["--validate", "1"], "below 1"),
        (["--validate", "0.999"], "no training image"),
        (["--device", "tpu"], "auto, cpu, cuda"),
        (["--device", "cuda:99"], "not available"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(harness, tmp_path, arguments, cause):
    output = harness("run", "--protocol", "digits_b0s5", *arguments, fails=True)
    assert cause in output
    assert len(output.splitlines()) == 1
    assert not (tmp_path / "results").exists()


def test_names_that_recipes_accept_are_those_that_exist():
    assert set(AUGMENTATIONS) == set(POLICIES)
    assert set(BACKBONES) == set(SHAPES)


SOURCE = '''class A(B):
    """Doc."""
    def f(self, x: int = 1):
        return f"{x:>{x}} é{x!r}", [y for y in x if y]
'''


def test_the_digest_ignores_comments_and_layout_but_not_code():
    reworded = "# A comment.\n" + SOURCE.replace("Doc.", "Other.").replace("self, x", "self,\n  x")
    assert source_digest(reworded) == source_digest(SOURCE)
    assert source_digest(SOURCE.replace("= 1", "= 1.0")) != source_digest(SOURCE)


def test_the_digest_is_the_same_on_every_python():
    assert source_digest(SOURCE)[:16] == "4320a517744e0cf2"


def test_a_methods_digest_covers_its_own_files_only():
    def names(method):
        return {path.name for path in method_files(MethodRef(method))} - {"__init__.py"}

    assert names("der") == {"der.py", "expansion.py"}
    assert names("supernet") == {"supernet.py", "expansion.py", "inference.py"}
    assert names("mctd") == names("supernet") | {"gate.py", "matching.py"}
