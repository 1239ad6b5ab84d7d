import csv
import io

import pytest
from planting import harness, plant, plant_each

from harness.report.stats import summarise
from harness.report.verify import verdict_on


def finding(root, claim, *words, protocol="cifar100_b0s10"):
    output = harness("verify", "--format", "csv", "--results", root, *words).stdout
    found = csv.DictReader(io.StringIO(output))
    (row,) = [row for row in found if row["claim"].startswith(claim) and row["protocol"] == protocol]
    return row


def test_intervals_agree_with_a_t_table():
    assert summarise([1.0, 2.0, 3.0]).interval() == pytest.approx((2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    assert summarise([1.0, 3.0]).interval() == pytest.approx((2 - 12.706, 2 + 12.706), abs=1e-3)
    assert summarise([1.0]).interval() is None


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ([62.0, 72.1, 81.9], "supported"),  # Far smaller than the spread between orders: only pairing sees it.
        ([58.0, 68.1, 77.9], "contradicted"),
        ([60.5, 69.6, 80.0], "undecided"),
        ([60.0, 70.0, 80.0], "undecided"),
        ([75.0], "undecided"),
        ([], "not run"),
    ],
)
def test_planted_effects_get_their_verdicts(tmp_path, ours, verdict):
    plant_each(tmp_path, "der", [60.0, 70.0, 80.0])
    plant_each(tmp_path, "mctd", ours)
    row = finding(tmp_path, "MCTD beats DER (Avg")
    assert (row["verdict"], row["published"], row["n"]) == (verdict, "2.04", str(len(ours)))
    assert ("--method mctd" in row["command"]) == (verdict in ("undecided", "not run"))
    assert harness("verify", "--results", tmp_path).exit_code == 0
    if verdict in ("contradicted", "not run"):
        assert harness("verify", "--strict", "--results", tmp_path).exit_code == (verdict == "contradicted")


@pytest.mark.parametrize(
    ("values", "scale", "verdict"),
    [
        ([76.0, 77.0, 77.5], "paper", "supported"),
        ([70.0, 70.5, 71.0], "paper", "contradicted"),
        ([72.0, 76.0, 79.0], "paper", "undecided"),
        ([77.4], "paper", "undecided"),
        ([70.0, 70.5, 71.0], "small", "not run"),
        ([77.4, 77.4, 77.4], "small", "not run"),
    ],
)
def test_an_absolute_number_is_judged_at_paper_scale_only(tmp_path, values, scale, verdict):
    plant_each(tmp_path, "mctd", values, scale=scale)
    row = finding(tmp_path, "MCTD reaches")
    assert row["verdict"] == verdict
    assert "--scale" not in row["command"]


def test_a_verdict_at_another_scale_says_so(tmp_path):
    plant_each(tmp_path, "mctd", [60.0, 70.0], scale="small", rules={"zeta=1": -2.0, "zeta=12": 0.0})
    row = finding(tmp_path, "ζ = 1")
    assert (row["verdict"], row["caveat"], row["measured"]) == ("supported", "small scale", "2.0")


def test_a_claim_of_harm_names_the_winner_that_its_sign_is_for(tmp_path):
    stronger = {"train.augment": "randaugment"}
    plant_each(tmp_path, "der", [60.0, 70.0], overrides=stronger)
    plant_each(tmp_path, "der", [62.0, 72.0], overrides=stronger | {"train.born_again": True})
    row = finding(tmp_path, "Born-again does harm: that DER beats it")
    assert (row["verdict"], row["measured"]) == ("contradicted", "-2.0")


def test_one_bad_step_contradicts_every_step(tmp_path):
    plant_each(tmp_path, "der", [60.0, 70.0, 80.0])
    curves = [[base + (-3.0 if step == 7 else 2.0) for step in range(1, 11)] for base in (60, 70.1, 79.9)]
    plant_each(tmp_path, "mctd", curves)
    row = finding(tmp_path, "MCTD beats DER at every step")
    assert (row["verdict"], row["part"]) == ("contradicted", "step 7")


def test_one_unlucky_part_among_many_contradicts_nothing():
    unlucky, good = summarise([-1.0, -1.3, -0.7]), summarise([2.0, 2.1, 1.9])
    assert verdict_on({"a": unlucky}) == ("contradicted", "a")
    assert verdict_on({"a": unlucky, **dict.fromkeys("bcdefghij", good)}) == ("undecided", "a")


def test_the_gain_grows_along_a_run_and_across_protocols(tmp_path):
    for protocol, gain in (("cifar100_b0s5", 1.0), ("cifar100_b0s50", 4.0)):
        plant_each(tmp_path, "der", [60.0, 70.0], protocol=protocol)
        plant_each(tmp_path, "mctd", [60 + gain, 70 + gain], protocol=protocol)
    plant(tmp_path, "der", 60.0)
    plant(tmp_path, "mctd", [60 + step / 2 for step in range(10)])
    row = finding(tmp_path, "The gain over DER grows with", protocol="cifar100_b0s5 to cifar100_b0s50")
    assert (row["measured"], row["published"], row["verdict"]) == ("3.0", "2.05", "supported")
    assert finding(tmp_path, "The gain over DER grows along")["measured"] == "0.5"


@pytest.mark.parametrize(("nearest", "verdict"), [([0, 0, 2, 3], "supported"), ([0, 1, 0, 3], "contradicted")])
def test_only_a_tasks_own_centroids_count_as_shared(tmp_path, nearest, verdict):
    counts = [[9 * (centroid == best) for centroid in range(10)] for best in nearest]
    for folder in plant_each(tmp_path, "mctd", [90.0, 91.0], protocol="digits_b0s5"):
        folder.add_details({"confusion": {"counts": counts, "centroids": [2] * 5}})
    row = finding(tmp_path, "Classes of a task", "--protocol", "digits_b0s5", protocol="digits_b0s5")
    assert row["verdict"] == verdict


@pytest.mark.parametrize(("seconds", "verdict"), [(1.0, "supported"), (3.0, "contradicted")])
def test_the_time_of_five_branches_is_a_ceiling(tmp_path, seconds, verdict):
    for folder in plant_each(tmp_path, "mctd", [70.0, 71.0], protocol="cifar100_b0s50"):
        folder.add_details({"timing": {"supernet_seconds": 10.0, "top_seconds": {"5": seconds}}})
    assert finding(tmp_path, "Five branches take", protocol="cifar100_b0s50")["verdict"] == verdict


def test_a_run_is_not_held_against_itself(tmp_path):
    plant_each(tmp_path, "mctd", [70.0, 71.0], protocol="imagenet100_b0s10")
    row = finding(tmp_path, "Do the release's", "--protocol", "imagenet100_b0s10", protocol="imagenet100_b0s10")
    assert (row["verdict"], row["measured"]) == ("not run", "")
