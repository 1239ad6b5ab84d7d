import csv

import pytest
from PIL import Image
from planting import harness, plant, plant_each

from harness.errors import HarnessError
from harness.report.figures import gather
from harness.report.selection import Selection
from harness.report.studies import FIGURES, catalogue, requests
from harness.spec.methods import METHODS, find_method
from harness.spec.protocol import load_protocol
from harness.spec.run import resolve

RULES = {"zeta=0.5": -2.0, "zeta=12": 0.0, "ungated": -3.0, "top=1": -1.0, "top=2": 0.0}
DETAILS = {
    "confusion": {"counts": [[row * column for column in range(10)] for row in range(10)], "centroids": [2] * 5},
    "tsne": {"points": [[0, 1], [2, 3]], "labels": [0, 3], "centroids": [[1, 1], [2, 2]], "centroid_tasks": [0, 1]},
    "timing": {"images": 9, "hardware": "none", "supernet_seconds": 2.0, "top_seconds": {"1": 0.8, "2": 1.2}},
}


def panels(root, name, *entries, **selection):
    (plot,), _ = gather(name, Selection([root], **selection), entries, None)
    return plot.panels


def test_plot_all_draws_every_figure_with_awkward_names(tmp_path):
    odd = {"protocol": "digits_b0s5", "name": r"$\nope$", "class_names": [rf"$\bad{n}$" for n in range(10)]}
    plant(tmp_path, r"_$\mine$.py", 50.0, **odd)
    plant_each(tmp_path, "supernet", [60.0, 62.0], rules={"true_task": 20.0, "random_branch": -30.0}, **odd)
    for folder in plant_each(tmp_path, "mctd", [63.0, 65.0], rules=RULES, **odd):
        folder.add_details(DETAILS)
        folder.add_epoch({"step": 1, "phase": "gate", "epoch": 1, "lr": 0.1, "losses": {"kd": 2.0}, "stats": {}})
    out = tmp_path / "out"
    result = harness("plot", "all", "--results", tmp_path, "--out", out, "--width", "4")
    assert {path.name for path in out.iterdir()} == {f"{n}.{end}" for n in FIGURES for end in ("pdf", "png", "csv")}
    assert "centroids has gaps. To fill them: harness run --for centroids" in result.stderr
    with Image.open(out / "steps.png") as image:
        assert image.width / image.info["dpi"][0] == pytest.approx(4, abs=0.01)
    rows = csv.DictReader((out / "temperature.csv").read_text(encoding="utf-8").splitlines())
    assert [(row["series"], row["x"], row["y"], row["std"], row["n"]) for row in rows][:3] == [
        ("MCTD", "0.5", "62.0", "1.414214", "2"),
        ("MCTD", "12.0", "64.0", "1.414214", "2"),
        ("Supernet, no gate", "0.5", "61.0", "1.414214", "2"),
    ]


def test_a_figure_without_data_is_an_error_with_the_command(tmp_path):
    result = harness("plot", "temperature", "--results", tmp_path, "--out", tmp_path / "out")
    assert result.exit_code == 1
    assert "harness run --for temperature" in result.stderr
    assert not (tmp_path / "out").exists()


def test_figures_without_data_are_listed_beside_the_others(tmp_path):
    plant(tmp_path, "der", 60.0)
    plots, missing = gather("all", Selection([tmp_path]), (), None)
    assert [plot.name for plot in plots] == ["steps"]
    assert sum(line.startswith("No data for") for line in missing) == len(FIGURES) - 1


def test_the_papers_protocol_comes_first(tmp_path):
    plant(tmp_path, "mctd", 60.0, protocol="cifar100_b0s50", rules=RULES)
    assert list(panels(tmp_path, "temperature")) == ["cifar100_b0s50"]
    plant(tmp_path, "mctd", 60.0, scale="smoke", rules=RULES)
    assert list(panels(tmp_path, "fig5d")) == ["cifar100_b0s10"]


@pytest.mark.parametrize("scale", ["paper", "small"])
def test_ders_published_curve_shows_at_paper_scale_only(tmp_path, scale):
    plant(tmp_path, "mctd", 60.0, protocol="imagenet100_b0s10", scale=scale)
    points = panels(tmp_path, "steps")["imagenet100_b0s10"]
    assert any(point.series == "DER (published)" for point in points) == (scale == "paper")
    assert (points[0].axis, points[0].y) == ("Top-5 accuracy (%)", 75.0)


def test_steps_takes_the_selection_of_compare(tmp_path):
    plant(tmp_path, "mctd", 60.0, scale="small")
    plant(tmp_path, "der", 50.0, scale="small")
    plant(tmp_path, "der", 20.0, scale="small", overrides={"train.epochs": 2})
    points = panels(tmp_path, "steps", "der@D", settings=["train.epochs=2,130"])["cifar100_b0s10"]
    assert {point.series: point.y for point in points} == {"D train.epochs=2": 20.0, "D train.epochs=130": 50.0}


@pytest.mark.parametrize(
    ("name", "method", "overrides"),
    [
        ("steps", "der", {}),
        ("task-id", "supernet", {}),
        ("centroids", "mctd", {"gate.centroids": 1}),
        ("augmentation", "mctd", {"gate.augment": "cutout"}),
    ],
)
def test_the_series_of_a_panel_show_the_same_seeds(tmp_path, name, method, overrides):
    plant_each(tmp_path, "mctd", [50.0, 60.0, 52.0])
    plant(tmp_path, method, 59.0, seed=1, overrides=overrides)
    (plot,), _ = gather(name, Selection([tmp_path]), (), None)
    assert {(point.y, point.n) for point in plot.panels["cifar100_b0s10"] if point.n} == {(59.0, 1), (60.0, 1)}
    assert f"{name} on cifar100_b0s10 shows only the seeds that all its series have: 1." in plot.advice


def test_series_without_a_common_seed_are_all_drawn_with_a_warning(tmp_path):
    plant(tmp_path, "mctd", 60.0)
    plant(tmp_path, "der", 59.0, seed=1)
    (plot,), _ = gather("steps", Selection([tmp_path]), (), None)
    assert {point.y for point in plot.panels["cifar100_b0s10"] if point.n} == {59.0, 60.0}
    assert any("cannot be compared" in line for line in plot.advice)


def test_training_shows_the_run_under_way(tmp_path):
    for seed, steps in enumerate((None, 0)):
        row = {"step": 1, "phase": "train", "epoch": 1, "lr": 0.1, "losses": {"ce": seed + 1.0}, "stats": {}}
        plant(tmp_path, "der", 60.0, seed, steps=steps).add_epoch(row)
    points = panels(tmp_path, "training")["cifar100_b0s10"]
    assert [(point.series, point.y) for point in points] == [("train: ce", 2.0), ("train: lr", 0.1)]


def test_requests_cover_the_ablations():
    assert len(requests("table5", [])) == 9
    counts = [request.overrides["gate.centroids"] for request in requests("centroids", [load_protocol("digits_b0s5")])]
    assert counts == [1, 2, 4, "class"]
    assert {request.protocol for request in requests("fig5b", [])} == {"cifar100_b50s10"}
    assert {request.method for name in catalogue() for request in requests(name, [])} <= METHODS.keys()
    with pytest.raises(HarnessError, match="Did you mean 'table5'"):
        requests("tabel5", [])


@pytest.mark.parametrize("name", ["digits_b0s5", "imagenet100_b0s10"])
def test_reports_find_the_run_that_each_request_resolves_to(tmp_path, name):
    protocol = load_protocol(name)
    asked = [(request.method, request.overrides) for request in requests("all", [protocol])]
    idle = {"gate.tau": 2, "gate.kd_temperature": 3, "gate.matching": "fixed", "gate.as_released": True}
    gates = [settings for method, settings in asked if method == "mctd" and settings.get("gate.centroids") != 5]
    asked += [
        ("mctd", {**idle, **settings}) for settings in gates
    ]  # Fixed matching refuses 5 centroids for 10 classes.
    runs = [resolve(protocol, find_method(method), "smoke", 0, settings) for method, settings in asked]
    for run in runs:
        plant(
            tmp_path,
            run.method.name,
            50.0,
            protocol=name,
            scale="smoke",
            overrides=run.overrides,
            recipe=run.recipe,
            unread=list(run.unread),
        )
    results = Selection([tmp_path]).results
    for (method, settings), run in zip(asked, runs, strict=True):
        assert settings.keys() <= run.recipe.keys()
        assert [found.record.key for found in results.matching(name, method, settings)] == [run.key]
