import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.spec.methods import find_method
from harness.spec.protocol import load_protocol
from harness.spec.run import resolve
from harness.store import Store

ROOT = Path(__file__).parent.parent
reference = SimpleNamespace(**runpy.run_path(str(ROOT / "figures" / "regenerate.py")))


def numbers(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.csv")}


def test_the_committed_figures_are_those_of_the_committed_records(tmp_path):
    reference.draw_figures(tmp_path)
    assert numbers(tmp_path) == numbers(reference.FIGURES), "run `make reference`"


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_manuals_tables_are_those_of_the_committed_records(path):
    page = path.read_text(encoding="utf-8")
    assert reference.with_current_tables(page) == page, "run `make reference`"


def test_an_edited_number_is_put_right():
    page = reference.with_current_tables("<!-- harness compare der --metric avg -->\n| DER | 99.99 |\n<!-- end -->")
    assert ("| DER" in page, "99.99" in page) == (True, False)


def test_the_committed_records_are_whole_and_name_their_commit():
    stored, damaged = Store(ROOT / "results" / "reference").read()
    assert stored
    assert not damaged
    for _, record in stored:
        assert record.finished
        assert all(entry.commit and "dirty" not in entry.commit for entry in record.provenance)


def test_the_committed_records_have_the_recipes_that_their_commands_give_today():
    for folder, record in Store(ROOT / "results" / "reference").read()[0]:
        protocol, method = load_protocol(record.protocol), find_method(record.method)
        run = resolve(protocol, method, record.scale, record.seed, record.overrides)
        assert (record.recipe, record.overrides) == (run.recipe, run.overrides), f"train {folder.path} again"
