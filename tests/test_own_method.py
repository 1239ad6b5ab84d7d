"""The manual's example, run as it is printed, and the mistakes that are made with it."""

import re
import shlex
from pathlib import Path

import pytest

from harness.spec import digest, methods, run

PAGE = (Path(__file__).parent.parent / "docs" / "own-method.md").read_text(encoding="utf-8")
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
RUN = ["run", "--protocol", "digits_b0s5", "--scale", "smoke", "--seeds", 1, "--steps", 2]


def save(text, name="my_method.py"):
    """As if between two commands, each of which is a process of its own."""
    Path(name).write_text(text)
    for cached in (digest.code_digest, digest._file_digest, methods.load_method, run.method_keys):
        cached.cache_clear()


def test_the_manuals_commands_work(harness, stored):
    save(EXAMPLE)
    commands = [shlex.split(line)[1:] for line in re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()]
    _, tuning, _, comparison, _ = (harness(*command, "--scale", "smoke") for command in commands)
    assert ("validation" in tuning.lower(), "validation" in comparison.lower()) == (True, False)
    averages = [stored()["my_method.py", "alpha=0.3", seed].average() for seed in (0, 1)]
    assert f"{sum(averages) / 2:.2f}" in comparison
    assert "my_method.py" in next(Path("figures").rglob("*.csv")).read_text()


def test_the_example_learns_and_can_be_loaded(harness, stored):
    import harness as package

    save(EXAMPLE)
    harness("run", "--protocol", "digits_b0s5", "--seeds", 1, "--steps", 2, "--method", "my_method.py")
    assert stored()["my_method.py", "", 0].steps[-1].top1 >= 90
    assert package.load_model("results").classes == stored()["my_method.py", "", 0].class_names[:4]


def test_editing_the_file_or_a_neighbour_outdates_its_own_runs_only(harness):
    both = [*RUN, "--method", "my_method.py", "--method", "der"]
    save("WEIGHT = 1", "my_constants.py")
    save(text := "import my_constants\n" + EXAMPLE)
    harness(*both)
    save("# A remark.\n" + text)
    assert "0 to train" in harness(*both)
    for edit in ((text.replace("temperature=2", "temperature=3"),), ("WEIGHT = 2", "my_constants.py")):
        save(*edit)
        refusal = harness(*both, fails=True)
        assert ("my_method.py seed 0: was trained by other code" in refusal, " der " in refusal) == (True, False)
        assert "1 to train, 1 already done" in harness(*both, "--force")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x = 1\ndef broken(:\n", "line 2: SyntaxError"),
        ("x = 1\n\nimport nowhere\n", "line 3: ModuleNotFoundError"),
        ("x = 1\n", "must define one subclass"),
        (EXAMPLE.replace("def embed", "def embedding"), "must also define embed"),
        (EXAMPLE.replace("Key(1.0,", "Key(one,"), "line 10: NameError"),
    ],
)
def test_a_broken_file_is_refused_before_anything_is_stored(harness, text, cause):
    save(text)
    assert cause in harness(*RUN, "--method", "my_method.py", fails=True)
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("        step.fit(", "        self.gamma = 0.5\n        step.fit(", "learn changed self.gamma"),
        (
            "        step.fit(",
            "        self.network.gamma = 0.5\n        step.fit(",
            "learn changed self.network.gamma",
        ),
        ("frozen=step.previous", "data=type(step.new)(step.new.ids + 8, step.new.labels)", "only the new classes"),
        ("self.network.dim, self.classes)", "self.network.dim, 10)", "one score per image and class seen"),
        ("batch.labels)}", "batch.label)}", "line 32: AttributeError"),
    ],
)
def test_a_mistake_gives_a_message_and_no_number(harness, stored, old, new, cause):
    assert old in EXAMPLE
    save(EXAMPLE.replace(old, new))
    assert cause in harness(*RUN, "--method", "my_method.py", fails=True)
    assert stored()["my_method.py", "", 0].steps == []
    save(EXAMPLE)
    harness(*RUN, "--method", "my_method.py")


def test_another_file_of_the_same_name_never_gets_the_stored_numbers_unremarked(harness):
    from fake_data import class_image, save_image

    save(EXAMPLE)
    Path("order.txt").write_text("0 1 2 3 4 5 6 7 8 9")
    harness(*RUN[:-2], "--method", "my_method.py", "--set", "order=order.txt")
    save_image(Path("image.png"), class_image(0, 0))
    compare, predict = ["compare", "--set", "order=order.txt"], ["predict", "image.png", "--set", "order=order.txt"]
    assert "trained" not in harness(*compare, "my_method.py") + harness(*predict)

    Path("v2").mkdir()
    save(EXAMPLE.replace("return self.head(", "return -self.head("), "v2/my_method.py")
    assert "Two different files" in harness(*compare, "my_method.py@old", "v2/my_method.py@new", fails=True)
    assert "does not exist" in harness(*compare, "typo/my_method.py", fails=True)
    assert "does not exist" in harness("compare", "my_method.py:order=typo/order.txt", fails=True)
    assert "other code" in harness(*compare, "v2/my_method.py")
    assert "other code" in harness(*predict, "--method", "v2/my_method.py")
    Path("order.txt").write_text("1 0 2 3 4 5 6 7 8 9")
    assert "another class order" in harness(*compare, "my_method.py")


def test_a_figure_of_any_method_plans_a_users_own(harness):
    save(EXAMPLE)
    assert "my_method.py" in harness(*RUN, "--for", "steps", "--method", "my_method.py", "--dry-run")


def test_two_methods_never_share_a_neighbour_of_one_name(harness):
    for name in ("a", "b"):
        Path(name).mkdir()
        save(f"NAME = {name!r}", f"{name}/shared_name.py")
        save("import shared_name\n" + EXAMPLE, f"{name}/{name}.py")
    assert "Run them apart" in harness(*RUN, "--method", "a/a.py", "--method", "b/b.py", fails=True)
