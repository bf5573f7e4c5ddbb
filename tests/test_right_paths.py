"""One input's interval for `exact_match` ends where the outputs that could be right do."""

import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cpsbs_jax
from cpsbs_jax.data.examples import examples_of
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators.intervals.majority import majority_at_k
from cpsbs_jax.estimators.intervals.pooling import sampling_bar
from cpsbs_jax.grading.normal_forms import NORMAL_FORMS, plain
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.records.terms import terms_of
from cpsbs_jax.strategies.answer_paths import ANYWHERE, OFF, START, UNKNOWN, Paths
from cpsbs_jax.strategies.floor_pivotal import FloorAndWanted, FloorPivotal
from cpsbs_jax.tasks.answers.chances import majority_chance
from cpsbs_jax.tasks.spending.right_paths import RightPaths, skeleton
from cpsbs_jax.text.thoughts import after_thought
from tests import toys
from tests.enumerable import Enumerable, coverage
from tests.support import assert_mean

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# A right answer has many spellings here: with an article, in two cases, and with marks around it.
PIECES = [b" a", b" b", b"B", b"c", b".", b"\xc3", b"\xa9", b".c"]
TOY, TRIALS = Enumerable(PIECES), 400
TOY.params[..., 6:] -= 3  # the last three cannot be followed, and are rare in real models too
OPTIONS = {"metric": "exact_match", "budget": 16, "max_new_tokens": 5, "cut": "text"}


def right_outputs(gold, stop=None, toy=TOY):
    def is_right(tokens):
        text = toy.written(tokens).decode(errors="replace")
        said = after_thought(text.split(stop)[0] if stop else text)
        return said is not None and plain(said) == plain(gold)

    return {tokens: p for tokens, p in toy.outputs().items() if is_right(tokens)}


def chance(gold, stop=None, toy=TOY):
    return sum(right_outputs(gold, stop, toy).values())


def estimates(gold, toy=TOY, **options):
    return cpsbs_jax.estimate(toy.model, [[1]] * TRIALS, [gold] * TRIALS, **OPTIONS | options)


def paths_to(gold, stop=None, toy=TOY):
    system = System(toy.model, Distribution(stop=stop, max_new_tokens=5), Resources())
    (example,) = system.read(examples_of([[1]], [gold]))
    return RightPaths(system, GradingOptions()).of(example)


def is_narrowed(record):
    return record.interval_of_draws is not None


@pytest.mark.parametrize(
    ("gold", "stop"),
    [("bc", None), ("bé", None), pytest.param("bc", ".", marks=pytest.mark.slow)],
)
def test_the_ceiling_is_never_below_the_truth(gold, stop):
    exact, found = chance(gold, stop), estimates(gold, stop=stop)
    assert_mean([each.estimate for each in found], exact, rounding=1e-4)
    narrowed = list(filter(is_narrowed, found))
    assert len(narrowed) > TRIALS / 2
    assert all(exact <= each.interval[1] < each.interval_of_draws[1] for each in narrowed)
    assert coverage([each.interval for each in found], exact) >= 0.93


@pytest.mark.parametrize(("gold", "stop"), [("bc", None), ("bé", None), ("bc", ".")])
def test_the_paths_hold_every_right_output(gold, stop):
    """The ceiling has some slack, which would hide a rare spelling that the paths lack."""
    paths = paths_to(gold, stop)
    edges = {(source, token): target for source, token, target in zip(*paths[:3], strict=True)}

    def could_be_right(tokens):
        node = START
        for token in tokens:
            target = edges.get((node, token), edges.get((ANYWHERE, token), OFF))
            if target in (OFF, UNKNOWN):
                return target == UNKNOWN
            node = node if target == ANYWHERE else target
            if stop and stop.encode() in TOY.written([token]):
                break
        return paths.is_whole[node]

    assert all(map(could_be_right, right_outputs(gold, stop)))
    assert not could_be_right((4, 2, 0)) and not could_be_right((2, 0))  # "c b", and " b"


@pytest.mark.parametrize(
    ("edges", "start"),
    [
        ([(START, 3, UNKNOWN), (OFF, 0, OFF), (OFF, 0, OFF)], (3,)),
        ([(START, 2, 1), (1, 1, 2), (2, 2, 3)], (2, 1, 2)),  # the limit cuts it before it is whole
    ],
)
def test_what_could_be_right_is_found_or_counted_as_dropped(edges, start):
    def for_each_run(array):
        return np.broadcast_to(array, (1, toys.BLOCK, *np.shape(array)))

    paths = Paths(*np.array(edges, np.int32).T, np.zeros(4, bool), np.float32(0))
    given = FloorAndWanted(np.float32(0), np.zeros((0, 3), np.int32), paths)
    beams = toys.run(FloorPivotal(4), runs=toys.BLOCK, given=jax.tree.map(for_each_run, given))
    exact = toys.prefix_masses(toys.TOY.enumerate(toys.PARAMS))[start]
    is_missed = np.array([start not in found for found in toys.sequences(beams)])
    dropped = beams.report["could_be_right"]
    assert dropped[is_missed].min() == pytest.approx(exact, rel=1e-4)
    assert not dropped[~is_missed].any()


@pytest.mark.slow
def test_a_corpus_mean_keeps_the_allowance_of_the_draws():
    found = estimates("bc")
    narrowed = next(filter(is_narrowed, found))
    ((_, term),) = terms_of(narrowed)
    _, high = sampling_bar([term], 1).interval
    assert high == pytest.approx(narrowed.interval_of_draws[1])

    chances = cpsbs_jax.answers(TOY.model, [[1]] * TRIALS, ["bc"] * TRIALS, **OPTIONS)
    intervals = [each.correct["interval"] for each in chances]
    np.testing.assert_allclose(intervals, np.clip([each.interval for each in found], 0, 1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"normalize": "squad"}, {"stop": "c"}])
def test_no_ceiling_where_other_letters_can_be_right(options):
    assert not any(map(is_narrowed, estimates("b", **options)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pieces", "most"),
    [([b"</think>"], 0), ([b"</th", b"ink>"], TRIALS)],
)
def test_no_ceiling_where_thoughts_are_written(pieces, most):
    """The vocabulary shows a whole mark. One in parts shows only in the outputs."""
    thinker = Enumerable([*PIECES[: -len(pieces)], *pieces])
    assert paths_to("b", toy=thinker).missed == (len(pieces) == 1)
    found = cpsbs_jax.answers(thinker.model, [[1]] * TRIALS, ["b"] * TRIALS, **OPTIONS)
    assert coverage([each.correct["interval"] for each in found], chance("b", toy=thinker)) >= 0.93
    narrowed = [each for each in found if "interval_of_draws" in each.correct]
    assert len(narrowed) <= most
    assert not any("</think>" in s["text"] for each in narrowed for s in each.samples)


def test_a_ceiling_leaves_room_for_wrong_votes_that_were_not_found():
    answers = [{"answer": "b", "probability": 0.1, "interval": [0.1, 0.25], "correct": True}]
    correct = {"estimate": 0.1, "interval": [0.1, 0.101], "interval_of_draws": [0.1, 0.25]}
    low, _ = majority_chance(16, answers, correct)["interval"]
    assert low < majority_at_k(16, np.array([0.1, 0.04]), np.array([True, False]))


@pytest.mark.slow
def test_a_target_error_below_the_ceiling_is_met_by_more_runs():
    toy = Enumerable([b" b", b" c", b" d", b" e", b" f", b"["])
    toy.params[:] = [-3, 0, 0, 0, 0, 0, -30]
    toy.params[1, 0] = np.log([1e-9, 0.1, 0.22, 0.22, 0.22, 0.22, 0.02])  # "[" cannot be followed
    toy.params[1, 2, 0] = 30  # " b" ends
    found = cpsbs_jax.estimate(toy.model, [[1]] * 2, ["b"] * 2, target_error=0.015, **OPTIONS)
    assert [each.warnings for each in found] == [[], []]


@settings(derandomize=True, database=None, max_examples=500)
@given(
    st.lists(st.sampled_from([*"aAbßΣİ01.,+$'\"*() \n¿“Ａ５é\u0301한", "the ", "An "]), max_size=8)
)
def test_normal_forms_keep_the_skeleton_but_for_an_article(parts):
    whole = "".join(map(skeleton, parts))
    for name in ("plain", "lower", "none"):
        kept = skeleton(NORMAL_FORMS[name]("".join(parts)))
        assert whole in (article + kept for article in ("", "a", "an", "the"))


@pytest.mark.slow
def test_no_character_changes_its_skeleton_in_the_plain_form():
    letters = (chr(code) for code in range(sys.maxunicode) if chr(code).isprintable())
    assert [each for each in letters if skeleton(plain(each)) != skeleton(each)] == []
