import csv
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pandas as pd
import pytest
from planting import FIXTURES, GOLDEN, golden_output, harness, plant, plant_each

from harness.report.frame import load_results
from harness.report.published import der_curve, published

AWKWARD = "=[a_b] & 50% $x^2$ #1 {\\z} <i>|*ζé*~"


def rows(*words):
    result = harness(*words)
    assert result.exit_code == 0, result.output
    return list(csv.DictReader(io.StringIO(result.stdout)))


def lines(*words):
    """A text table's lines from its first row on, with single spaces."""
    body = harness(*words).stdout.partition("--\n")[2]
    return [" ".join(line.split()) for line in body.splitlines()]


def cell(root, *words, method="mctd", metric="avg_top1", protocol="cifar100_b0s10"):
    found = rows("table", "1", "--format", "csv", "--results", root, *words)
    (row,) = [row for row in found if (row["method"], row["metric"], row["protocol"]) == (method, metric, protocol)]
    return row


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_outputs(name):
    assert golden_output(GOLDEN[name]) == (FIXTURES / name).read_text(encoding="utf-8")


def test_an_empty_store_gives_published_values_and_the_command(tmp_path):
    output = harness("table", "1", "--results", tmp_path).stdout
    assert "77.40 ± 0.94" in output
    assert "harness run --for table1" in output
    row = cell(tmp_path)
    assert (row["mean"], row["n"], row["gap"], row["published"]) == ("", "0", "not run", "77.40")


@pytest.mark.parametrize("command", ["table 1", "compare der", "verify"])
def test_the_commands_can_be_left_out(tmp_path, command):
    words = (*command.split(), "--results", tmp_path)
    assert "harness run" in harness(*words).output
    assert not re.search("harness run| Run", harness(*words, "--no-commands").output)


def test_an_unfinished_seed_counts_in_no_mean(tmp_path):
    plant_each(tmp_path, "mctd", [77.0, 79.0])
    plant(tmp_path, "mctd", 10.0, seed=2, steps=9)
    row = cell(tmp_path)
    assert (row["mean"], row["std"], row["n"], row["difference"]) == ("78.0", "1.414214", "2", "0.6")


def test_the_scale_is_the_highest_that_the_table_selects(tmp_path):
    plant(tmp_path, "mctd", 10.0, scale="smoke")
    plant(tmp_path, "mctd", 60.0, scale="small")
    plant(tmp_path, "mctd", 70.0, steps=0)
    plant(tmp_path, "mctd", 90.0, protocol="digits_b0s5")
    plant(tmp_path, "mctd", 80.0, overrides={"train.epochs": 2})
    row = cell(tmp_path)
    assert (row["scale"], row["mean"], row["difference"]) == ("small", "60.0", "")
    assert cell(tmp_path, "--scale", "smoke")["mean"] == "10.0"


@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        ([], "70.0"),
        (["train.epochs=130"], "70.0"),
        (["gate.zeta=12"], "70.0"),
        (["train.milestones=0.80/.5"], "70.0"),
        (["train.epochs=2.0"], "20.0"),
        (["train.epochs=3"], ""),
        (["gate.adjust=False", "gate.tau=2"], "30.0"),
        (["gate.centroids=1", "gate.matching=fixed"], "40.0"),
    ],
)
def test_settings_pick_the_runs_that_they_would_train(tmp_path, settings, mean):
    plant(tmp_path, "mctd", 70.0)
    plant(tmp_path, "mctd", 20.0, overrides={"train.epochs": 2})
    plant(tmp_path, "mctd", 30.0, overrides={"gate.adjust": False}, unread=["gate.tau"])
    plant(tmp_path, "mctd", 40.0, overrides={"gate.centroids": 1}, unread=["gate.matching"])
    assert cell(tmp_path, *(f"--set={setting}" for setting in settings))["mean"] == mean


def test_validation_runs_show_only_on_request_and_labelled(tmp_path):
    plant(tmp_path, "mctd", 70.0, overrides={"validate": 0.1})
    assert cell(tmp_path)["n"] == "0"
    assert rows("export", "--results", tmp_path) == []
    row = cell(tmp_path, "--set", "validate=0.1")
    assert (row["split"], row["mean"], row["published"], row["difference"]) == ("validation", "70.0", "", "")
    assert {row["split"] for row in rows("export", "--results", tmp_path, "--set", "validate=0.1")} == {"validation"}
    assert "cannot stand together" in harness("compare", "mctd", "mctd:validate=0.1", "--results", tmp_path).stderr


def test_a_copy_counts_once_and_another_training_is_a_conflict(tmp_path):
    for store in "ab":
        plant(tmp_path / store, "mctd", 70.0)
    plant(tmp_path / "c", "mctd", 71.0, uid="again")
    assert cell(tmp_path / "a", "--results", tmp_path / "b")["n"] == "1"
    assert cell(tmp_path / "a", "--results", tmp_path / "c")["gap"] == "conflict"


@pytest.mark.parametrize("change", [{"data": "other"}, {"protocol_fields": {"increment": 3}}, {"recipe": {"x": 1}}])
def test_different_things_of_one_name_are_never_averaged(tmp_path, change):
    plant(tmp_path, "mctd", 70.0)
    odd = plant(tmp_path, "mctd", 72.0, seed=1, **change)
    assert (cell(tmp_path)["gap"], cell(tmp_path)["mean"]) == ("conflict", "")
    assert str(odd.path) in harness("table", "1", "--results", tmp_path).stdout


def test_a_damaged_record_and_mixed_code_are_named(tmp_path):
    plant(tmp_path, "mctd", 70.0)
    plant(tmp_path, "mctd", 72.0, seed=1, code="edited")
    damaged = plant(tmp_path, "mctd", 99.0, seed=2).record_file
    damaged.write_text(damaged.read_text().replace("99.0", "98.0"))
    output = harness("table", "1", "--results", tmp_path).stdout
    assert "71.00 ± 1.41 (n=2)" in output
    assert f"{damaged} is damaged" in output
    assert "digests edited, planted" in output


@pytest.mark.parametrize("odd", ["mctd", "der"])
@pytest.mark.parametrize("command", ["table 1", "compare mctd --against der", "verify"])
def test_a_run_that_its_hardware_gave_another_precision_is_named(tmp_path, odd, command):
    plant(tmp_path, "mctd", 70.0)
    plant(tmp_path, "der", 68.0)
    assert "fp32" not in harness(*command.split(), "--results", tmp_path).stdout
    plant(tmp_path, odd, 72.0, seed=1, precision="bf16")
    output = " ".join(harness(*command.split(), "--results", tmp_path).stdout.split())
    assert re.findall(r"(\w+) on cifar100_b0s10: has training in (\w+)", output) == [(odd.upper(), "bf16")]


def test_a_precision_that_the_label_shows_gets_no_note(tmp_path):
    plant(tmp_path, "der", 68.0)
    plant(tmp_path, "der", 69.0, overrides={"precision": "bf16"}, precision="bf16")
    output = harness("compare", "der", "der:precision=bf16", "--results", tmp_path).stdout
    assert ("69.00" in output, "68.00" in output, "has training in" in output) == (True, True, False)


@pytest.mark.parametrize("outputs", [0, 7])
def test_a_gate_on_a_retrained_supernet_is_named(tmp_path, outputs):
    parent = plant(tmp_path, "supernet", 60.0).record()
    folder = plant(tmp_path, "mctd", 62.0, parent=parent.key)
    gate = folder.record()
    folder.write_record(replace(gate, steps=[replace(step, parent_outputs=outputs) for step in gate.steps]))
    assert ("another training of its parent" in harness("table", "5", "--results", tmp_path).stdout) == bool(outputs)


@pytest.mark.parametrize("typed", ["birds", "gone/birds.toml", "bir*"])
def test_a_users_protocol_needs_no_file(tmp_path, typed):
    plant(tmp_path, "mctd", 70.0, name="birds")
    assert cell(tmp_path, "--protocol", typed, protocol="birds")["mean"] == "70.0"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table 6", "tables 1 to 5"),
        ("table 5 --protocol cifar100_b0s11", "Did you mean 'cifar100_b0s10'"),
        ("table 5 --set train.epoch=2", "Did you mean 'train.epochs'"),
        ("table 5 --set train.epochs=2,3", "one value"),
        ("compare mctdd", "Did you mean 'mctd'"),
        ("compare supernet:gate.zeta=4", "Unknown recipe key 'gate.zeta'"),
        ("compare mctd@A supernet@A", "labelled 'A'"),
        ("plot temprature", "Did you mean 'temperature'"),
    ],
)
def test_wrong_input_is_refused(tmp_path, words, message):
    plant(tmp_path, "mctd", 70.0)
    plant(tmp_path, "supernet", 68.0)
    result = harness(*words.split(), "--results", tmp_path)
    assert result.exit_code == 1
    assert message in result.stderr


def test_compare_pairs_only_equal_class_orders(tmp_path):
    plant_each(tmp_path, "der", [60.0, 70.0, 80.0, 0.0])
    plant_each(tmp_path, "mine.py", [61.0, 72.0, 83.0], overrides={"alpha": 0.3})
    plant(tmp_path, "mine.py", 90.0, seed=3, overrides={"alpha": 0.3}, class_order=list(range(100)))
    words = ("compare", "mine.py:alpha=0.3@Ours", "--against", "der", "--metric", "avg", "--results", tmp_path)
    _, ours = rows(*words, "--format", "csv")
    # Differences 1, 2 and 3: 2 ± 4.302653 / sqrt(3).
    assert [ours[name] for name in ("label", "n", "pairs", "low", "high")] == [
        "Ours",
        "4",
        "3",
        "-0.484138",
        "4.484138",
    ]
    assert "**76.50" in harness(*words, "--format", "markdown").stdout


def test_compare_sweeps_a_key(tmp_path):
    plant(tmp_path, "der", 60.0)
    plant(tmp_path, "der", 20.0, overrides={"train.epochs": 2})
    found = rows("compare", "--set", "train.epochs=2,130", "--metric", "last", "--format", "csv", "--results", tmp_path)
    assert {row["settings"]: row["mean"] for row in found} == {"train.epochs=2": "20.0", "train.epochs=130": "60.0"}


def test_users_names_stay_text(tmp_path):
    plant(tmp_path, "der", 60.0)
    words = ("compare", f"der@{AWKWARD}", "--results", tmp_path, "--format")
    assert rows(*words, "csv")[0]["label"] == f"'{AWKWARD}"
    assert r"=\[a_b\] \& 50% \$x^2\$ #1 {\\z} \<i\>\|\*ζé\*\~" in harness(*words, "markdown").stdout
    assert r"={[}a\_b{]} \& 50\% \$x\textasciicircum{}2\$ \#1" in harness(*words, "latex").stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    plant(tmp_path, "der", 60.0, name=AWKWARD, notes=[AWKWARD])
    parts = [golden_output((*words, "--format", "latex")) for words in (*(("table", n) for n in "12345"), ("verify",))]
    parts.append(harness("compare", f"der@{AWKWARD[1:]}", "--results", tmp_path, "--format", "latex").stdout)
    text = "\n".join([r"\documentclass{article}\usepackage{booktabs}\begin{document}", *parts, r"\end{document}"])
    (tmp_path / "all.tex").write_text(text, encoding="utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "all.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout[-800:]


def test_the_frame_is_what_export_prints(tmp_path):
    plant(tmp_path, "mctd", [80.0, 90.0, 60.0], protocol="cifar100_b50s2", overrides={"gate.distill": False})
    frame = load_results(tmp_path)
    printed = pd.read_csv(io.StringIO(harness("export", "--results", tmp_path).stdout))
    pd.testing.assert_frame_equal(frame, printed)
    assert frame.classes.tolist() == [50, 75, 100]
    assert frame.forgetting.tolist()[1:] == [-10.0, 30.0]
    assert frame.task_accuracy.tolist() == [81.0, 91.0, 61.0]
    assert set(frame.overrides) == {"gate.distill=false"}


def test_export_follows_a_run_that_moved_to_another_machine(tmp_path):
    folder = plant(tmp_path, "der", 60.0, protocol="cifar100_b50s2")
    record = folder.record()
    moved = replace(record.provenance[0], from_step=3, code="newer", hardware="GPU", precision="bf16")
    folder.write_record(replace(record, provenance=[*record.provenance, moved]))
    found = [(row["code"], row["hardware"], row["precision"]) for row in rows("export", "--results", tmp_path)]
    assert found == [("planted", "none", "fp32"), ("planted", "none", "fp32"), ("newer", "GPU", "bf16")]


@pytest.mark.parametrize("protocol", ["cifar100_b0s5", "cifar100_b0s50", "cifar100_b50s5", "imagenet100_b0s10"])
def test_ders_curves_average_to_the_tables(protocol):
    curve = der_curve(protocol)
    printed = published(protocol, "der", f"avg_{curve[0]['metric']}")
    assert fmean(float(row["value"]) for row in curve) == pytest.approx(float(printed.value), abs=0.01)


def test_tables_and_export_import_nothing_heavy():
    code = (
        "import sys; from harness.cli import main\n"
        "for words in (['table', '1', '--set', 'train.epochs=130'], ['export']):\n"
        "    main([*words, '--results', sys.argv[1]], standalone_mode=False)\n"
        "assert not {'torch', 'pandas', 'scipy', 'matplotlib', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, FIXTURES / "store"], check=True, capture_output=True)


@pytest.mark.parametrize("setting", ["gate.centroids=true", "backbone=resnet23", "train.epochs=abc"])
def test_a_value_that_no_run_could_have_is_refused(tmp_path, setting):
    plant(tmp_path, "mctd", 40.0, overrides={"gate.centroids": 1})
    result = harness("table", 1, "--results", tmp_path, "--set", setting)
    assert (result.exit_code, "must be" in result.output) == (1, True)


def test_the_command_that_fills_a_gap_stays_at_the_stores_scale(tmp_path):
    plant(tmp_path, "mctd", 40.0, scale="smoke")
    assert "--scale smoke" in harness("compare", "mctd:gate.zeta=4", "--results", tmp_path).output


def test_means_are_ranked_on_their_common_seeds(tmp_path):
    plant_each(tmp_path, "der", [60.0, 50.0])
    plant(tmp_path, "mctd", 59.0)
    words = ("compare", "der", "mctd", "--metric", "avg", "--results", tmp_path)
    assert lines(*words)[:3] == ["DER 55.00 ± 7.07 (n=2)", "DER, common seeds 60.00 (n=1) *", "MCTD 59.00 (n=1)"]
    plant(tmp_path, "mctd", 49.0, 1)
    assert lines(*words)[:2] == ["DER 55.00 ± 7.07 (n=2) *", "MCTD 54.00 ± 7.07 (n=2)"]
    assert "ommon seeds" not in harness(*words).output


def test_rows_without_a_common_seed_are_not_ranked(tmp_path):
    plant(tmp_path, "der", 60.0)
    plant(tmp_path, "mctd", 59.0, seed=1)
    output = harness("compare", "der", "mctd", "--results", tmp_path).output
    assert ("*" in output, "cannot be compared" in output) == (False, True)


def test_an_ablation_with_fewer_seeds_stands_beside_those_seeds_of_the_full_method(tmp_path):
    plant_each(tmp_path, "mctd", [60.0, 50.0, 52.0])
    plant(tmp_path, "mctd", 59.0, overrides={"gate.distill": False})
    words = ("table", "5", "--results", tmp_path)
    assert [line for line in lines(*words) if "common seeds" in line] == [
        "Gate + DA + KD + LA common seeds 60.00 (n=1) 60.00 (n=1)"
    ]
    found = [row for row in rows(*words, "--format", "csv") if row["mean"] and row["metric"] == "avg_top1"]
    assert [(row["mean"], row["common_mean"]) for row in found] == [("59.0", "59.0"), ("54.0", "60.0")]
