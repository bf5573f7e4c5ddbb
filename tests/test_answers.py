"""Answers, pass@k, corpus intervals, comparisons and kl, against enumeration."""

from collections import Counter

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.grading.normal_forms import squad
from tests.enumerable import Enumerable, coverage
from tests.support import assert_mean, first_is_fast

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY, OTHER = Enumerable(), Enumerable(seed=1)
LAST_TWO = {"extract": r"(\w \w)$", "normalize": "none"}
STEPS = {"max_new_tokens": 5}


def distribution(toy=TOY, kind=1):
    mass = Counter()
    for tokens, p in toy.outputs(kind).items():
        words = toy.written(tokens).decode().split()
        mass[" ".join(words[-2:]) if len(words) > 1 else None] += p
    return mass


def ask(kinds, golds, toy=TOY, **options):
    return cpsbs_jax.answers(toy.model, [[kind] for kind in kinds], golds, **STEPS | options)


@pytest.mark.parametrize("budget", first_is_fast([16, 64]))
def test_answers_are_exact_in_expectation_and_covered(budget):
    exact = distribution()
    no_answer = exact.pop(None)
    (top, chance), *_ = exact.most_common()
    found = ask([1] * 1000, [top] * 1000, budget=budget, **LAST_TWO)
    tables = [{a["answer"]: a["probability"] for a in each.answers} for each in found]
    assert_mean([[table.get(a, 0) for a in exact] for table in tables], list(exact.values()))
    assert_mean([each.no_answer_mass for each in found], no_answer)
    cut = sum(p for tokens, p in TOY.outputs().items() if tokens[-1] != 0)
    assert_mean([each.unfinished_mass for each in found], cut)
    listed = [answer for each in found for answer in each.answers]
    truths = np.array([exact[answer["answer"]] for answer in listed])
    assert coverage([answer["interval"] for answer in listed], truths) >= 0.93
    assert_mean([each.correct["estimate"] for each in found], chance)
    assert coverage([each.correct["interval"] for each in found], chance) >= 0.93
    passing = 1 - (1 - chance) ** 10
    assert coverage([each.pass_at["10"]["interval"] for each in found], passing) >= 0.93
    assert found[0].majority == max(tables[0], key=tables[0].get) and "entropy" in found[0].biased


@pytest.mark.slow
def test_the_corpus_interval_of_pass_at_k_covers_over_500_inputs():
    rng, exact = np.random.default_rng(0), {kind: distribution(kind=kind) for kind in range(6)}
    kinds = rng.integers(6, size=500).tolist()
    golds = [" ".join(rng.choice(list("abcde"), 2)) for _ in kinds]
    chances = np.array([exact[kind][gold] for kind, gold in zip(kinds, golds, strict=True)])
    ks, intervals, plug_ins = (1, 10, 100), [], []
    for seed in range(15):
        found = ask(kinds, golds, budget=16, pass_at=ks, seed=seed, **LAST_TWO)
        intervals.append([mean.interval for mean in cpsbs_jax.corpus_means(found)[1:]])
        plug_ins.append(np.mean([1 - (1 - each.correct["estimate"]) ** 10 for each in found]))
    truths = [np.mean(1 - (1 - chances) ** k) for k in ks]
    for column, truth in enumerate(truths):
        assert coverage(np.array(intervals)[:, column], truth) >= 0.93
    assert max(plug_ins) < truths[1]


@pytest.mark.slow
def test_corpus_means_and_differences_have_both_intervals():
    def count(text, references=()):
        return text.count("a")

    sides, size, rng = (TOY, OTHER), 20, np.random.default_rng(0)
    exact = np.array([[toy.expected(count, kind) for kind in range(6)] for toy in sides])
    kinds = rng.integers(6, size=(300, size))
    inputs, options = kinds.reshape(-1, 1).tolist(), {"metric": count, "budget": 16} | STEPS
    a, b = (cpsbs_jax.estimate(toy.model, inputs, **options) for toy in sides)
    parts = [slice(start, start + size) for start in range(0, kinds.size, size)]
    means = [cpsbs_jax.corpus_means(a[part])[0] for part in parts]
    differences = [cpsbs_jax.compare(a[part], b[part])[0] for part in parts]
    for found, truth in ((means, exact[0]), (differences, exact[0] - exact[1])):
        assert coverage([each.interval for each in found], truth[kinds].mean(axis=1)) >= 0.93
        assert coverage([each.interval_over_inputs for each in found], truth.mean()) >= 0.93
    rows = [row for each in differences for row in each.rows]
    gaps = (exact[0] - exact[1])[kinds.ravel()[[row["input"] - 1 for row in rows]]]
    assert coverage([row["difference_interval"] for row in rows], gaps) >= 0.93
    assert_mean([each.difference for each in differences], (exact[0] - exact[1]).mean())


def test_kl_is_exact_in_expectation():
    p, q = TOY.outputs(), OTHER.outputs()
    exact = sum(p[y] * np.log(p[y] / q[y]) for y in p)
    options = {"metric": "kl", "budget": 16} | STEPS
    found = cpsbs_jax.estimate(TOY.model, [[1]] * 200, against=OTHER.model, **options)
    assert_mean([each.estimate for each in found], exact)
    another_tokenizer = Enumerable([b" a", b" b", b" c", b" d", b" x"]).model
    with pytest.raises(ValueError, match="token 5 is"):
        cpsbs_jax.estimate(TOY.model, [[1]], against=another_tokenizer, **options)


def test_saved_samples_give_the_figures_of_a_direct_run():
    inputs, golds, runs = [[1], [2]], ["a b", "c c"], {"k": 16, "repeats": 2} | STEPS
    samples = cpsbs_jax.sample(TOY.model, inputs, method="pivotal", **runs)
    direct = cpsbs_jax.answers(TOY.model, inputs, golds, **runs, **LAST_TWO)
    assert cpsbs_jax.answers(references=golds, samples=samples, **LAST_TWO) == direct
    direct = cpsbs_jax.estimate(TOY.model, inputs, golds, metric="f1", **runs)
    assert cpsbs_jax.estimate(references=golds, samples=samples, metric="f1") == direct


def test_a_metric_may_take_a_batch():
    calls = []

    def reward(texts, references):
        calls.append(texts)
        return np.array([len(text) for text in texts])

    metrics = [reward, lambda text, references: len(text)]
    batched, single = cpsbs_jax.estimate(TOY.model, [[1]], metric=metrics, budget=16, **STEPS)
    assert batched.estimate == single.estimate and [len(texts) for texts in calls] == [16]


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("The  Eiffel Tower!", "eiffel tower"),
        ("an apple, a pear", "apple pear"),
        ("51.0", "51"),
        ("3.50", "3.5"),
        ("$1,200.", "1200"),
        ("-4", "-4"),
        ("-.5", "-0.5"),
        ("0,125", "0.125"),
        ("1/2", "1/2"),
        ("3.5kg,", "3.5kg"),
    ],
)
def test_squads_normal_form(text, normal):
    assert squad(text) == normal
