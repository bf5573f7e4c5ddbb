"""A rerun never hands back old results for new work."""

import functools
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from tests.saved import refusal, succeed, write_run

LAZY = "def reward(text, references):\n    from lib import helper\n    return helper.TOLERANCE\n"
LAYOUTS = {
    "a constant": ("from limits import TOLERANCE\nreward = lambda t, r: TOLERANCE\n", "limits.py"),
    "a subfolder": (
        "import lib.helper\nreward = lambda t, r: lib.helper.TOLERANCE\n",
        "lib/helper.py",
    ),
    "a lazy import": (LAZY, "lib/helper.py"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_to_what_a_metric_imports_is_refused(cpsbs, layout):
    metric, helper = LAYOUTS[layout]
    Path("lib").mkdir()
    Path("mine.py").write_text(metric)
    Path(helper).write_text("TOLERANCE = 2\n")
    importlib.invalidate_caches()
    command = "estimate", *write_run([("a", "a")]), "--metric=mine:reward"
    try:
        assert succeed(cpsbs, *command)[0]["estimate"] == pytest.approx(2)
        status, _, err = cpsbs(*command, "--output=out")
        assert status == 0 and "nothing was run" in err
        Path(helper).write_text("TOLERANCE = 10\n")
        assert "its metric has changed" in refusal(cpsbs, *command, "--output=out")
    finally:
        sys.modules.pop("lib", None)


def within(tolerance):
    return lambda text, references: len(text) <= tolerance


def up_to(text, references, most):
    return len(text) <= most


class Within:
    def __init__(self, tolerance):
        self.limits = np.append(np.zeros(5000), [tolerance, *np.zeros(5000)])

    def __call__(self, text, references):
        return len(text) <= self.limits.max()


def typed_at_a_prompt(tolerance):
    names = {"__name__": "__main__", "LIMITS": {"most": tolerance}}
    exec("def helper(): return LIMITS['most']\ndef reward(t, r): return len(t) <= helper()", names)
    return names["reward"]


@pytest.mark.parametrize(
    "metric", [within, lambda n: functools.partial(up_to, most=n), Within, typed_at_a_prompt]
)
def test_a_function_with_other_values_is_refused(cpsbs, metric):
    write_run([("abc", "a")])
    estimate = functools.partial(cpsbs_jax.estimate, samples="samples", output="out")
    assert estimate(metric=metric(2))[0].estimate == 0
    with pytest.warns(UserWarning, match="nothing was run"):
        assert estimate(metric=metric(2))[0].estimate == 0
    with pytest.raises(ValueError, match="its metric has changed"):
        estimate(metric=metric(10))
    assert estimate(metric=metric(10), overwrite=True)[0].estimate == pytest.approx(1)


def test_overwriting_a_killed_run_keeps_no_row_of_another_grader(cpsbs):
    write_run([("abc", "a")] * 3)
    estimate = functools.partial(cpsbs_jax.estimate, samples="samples", output="out")
    estimate(metric=within(2))
    Path("out").write_bytes(Path("out").read_bytes()[:-9])
    notes = Path("out.run.json")
    notes.write_text(notes.read_text().replace('"complete": true', '"complete": false'))
    values = [record.estimate for record in estimate(metric=within(10), overwrite=True)]
    assert values == pytest.approx([1, 1, 1])
