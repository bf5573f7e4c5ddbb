"""The solver and the scorer wrapper, under the real Inspect."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import cpsbs_jax
from tests.enumerable import Enumerable
from tests.support import LEVEL, ROOT, assert_mean, chi_square_p

pytest.importorskip("inspect_ai")

import inspect_ai
from inspect_ai import scorer, solver
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import GenerateConfig, ModelOutput, ModelUsage, get_model
from inspect_ai.tool import think

from cpsbs_jax.integrations import inspect_scoring
from cpsbs_jax.integrations.inspect_ai import weighted, weighted_generate

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

TOY = Enumerable([b" a", b" b", b" c"], depth=3, seed=1, sharpness=1.5)
MODEL, PROMPT = TOY.model, " a"
SHORT = {"k": 4, "max_new_tokens": 3}
EXACT = TOY.expected(lambda text: "b" in text)


@pytest.fixture
def run(tmp_path):
    def evaluate(steps=None, scorers=None, rows=2, dataset=None, **arguments):
        task = inspect_ai.Task(
            dataset or [Sample(PROMPT, target="b") for _ in range(rows)],
            solver=steps or weighted_generate(MODEL, **SHORT),
            scorer=scorers or weighted(scorer.includes()),
        )
        arguments = {"model": "mockllm/model", "log_realtime": False} | arguments
        return inspect_ai.eval(task, log_dir=str(tmp_path), display="none", **arguments)[0]

    return evaluate


def metrics_of(log, place=0):
    return {name: each.value for name, each in log.results.scores[place].metrics.items()}


def drawn(sample):
    return sample.store["cpsbs_jax"]["hypotheses"]


def test_the_mean_is_unbiased_and_is_not_without_the_weights(run, monkeypatch):
    threads, draw = [], cpsbs_jax.Sampler.draw

    def counted(*arguments):
        threads.append(threading.current_thread())
        return draw(*arguments)

    monkeypatch.setattr(cpsbs_jax.Sampler, "draw", counted)
    scorers = [weighted(scorer.includes()), scorer.includes()]
    log = run(scorers=scorers, rows=40, epochs=2, max_samples=80)
    assert len(threads) < 20 and threading.main_thread() not in threads

    values = [sample.scores["weighted"].value for sample in log.samples]
    assert_mean(values, EXACT)
    alike = [np.mean(["b" in h["text"] for h in drawn(sample)]) for sample in log.samples]
    with pytest.raises(AssertionError):
        assert_mean(alike, EXACT)
    figures = metrics_of(log)
    assert figures["mean"] == pytest.approx(np.mean(values))
    assert figures["low"] < EXACT < figures["high"]
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    assert 2 * error < figures["high"] - figures["low"] < 8 * error

    # A sample's own output is a plain sample, and independent of its other epoch's.
    exact = {}
    for tokens, chance in TOY.outputs().items():
        exact[MODEL.text(tokens)] = exact.get(MODEL.text(tokens), 0) + chance
    assert chi_square_p([sample.output.completion for sample in log.samples], exact) > LEVEL
    right = {(s.id, s.epoch): s.scores["includes"].value == "C" for s in log.samples}
    chances = {True: EXACT, False: 1 - EXACT}
    both = {(a, b): chances[a] * chances[b] for a in chances for b in chances}
    assert chi_square_p([(right[n, 1], right[n, 2]) for n in range(1, 41)], both) > LEVEL

    # The log keeps the weights, for `compare` and for grading again.
    gaps = {gap.metric: gap for gap in cpsbs_jax.compare(log.location, log.location)}
    assert gaps["weighted"].a == pytest.approx(figures["mean"])
    assert gaps["includes"].a == pytest.approx(metrics_of(log, 1)["accuracy"])
    again = cpsbs_jax.estimate(samples=log.location, metric="contains")
    assert cpsbs_jax.corpus_means(again)[0].estimate == pytest.approx(figures["mean"])


def test_the_intervals_are_those_of_estimate_and_batches_do_not_change_them(run):
    dataset = [Sample(prompt, target="b") for prompt in (" a", " b", " c", " a b", " b c")]
    logs = [run(dataset=dataset, max_samples=size) for size in (5, 2)]
    texts = [[[h["tokens"] for h in drawn(sample)] for sample in log.samples] for log in logs]
    assert texts[0] == texts[1]
    again = cpsbs_jax.estimate(samples=logs[0].location, metric="contains")
    (mean,) = cpsbs_jax.corpus_means(again)
    expected = [mean.estimate, *mean.interval, *mean.interval_over_inputs]
    assert list(metrics_of(logs[0]).values()) == pytest.approx(expected)


def test_built_in_scorers_see_each_distinct_text_once(run):
    asked = []

    def grade(messages, *_):
        asked.append(messages[-1].text)
        text = asked[-1].partition("Answer:")[2].partition(";")[0]
        output = ModelOutput.from_content("grader", f"GRADE: {'C' if 'b' in text else 'I'}")
        return output.model_copy(update={"usage": ModelUsage()})

    grader = get_model("mockllm/model", custom_outputs=grade)
    graded = scorer.model_graded_qa("Answer:{answer}; {instructions}", model=grader)
    others = [scorer.match("any"), scorer.exact(), scorer.f1(), scorer.pattern("(b)")]
    log = run(scorers=[weighted(each) for each in (scorer.includes(), graded, *others)])
    assert len(asked) == sum(len({h["text"] for h in drawn(sample)}) for sample in log.samples)
    for sample in log.samples:
        weights = [(h["text"].split(), np.exp(h["log_weight"])) for h in drawn(sample)]
        has_b = sum(weight for words, weight in weights if "b" in words)
        includes, by_model, match, exact, f1, pattern = (s.value for s in sample.scores.values())
        assert [includes, by_model, match, pattern] == pytest.approx([has_b] * 4)
        assert exact <= f1 + 1e-9 <= has_b + 2e-9


def test_a_text_with_no_score_widens_the_interval(run):
    @scorer.scorer(metrics=[])
    def failing():
        async def score(state, target):
            has_b = "b" in state.output.completion
            return scorer.Score.unscored() if has_b else scorer.Score(value="I")

        return score

    log = run(scorers=[weighted(failing(), metric_range=(0, 1)), weighted(scorer.includes())])
    assert (
        metrics_of(log)["mean"] == 0 and metrics_of(log)["high"] >= metrics_of(log, 1)["mean"] > 0
    )


def test_a_thought_is_not_scored():
    thinking = cpsbs_jax.Hypothesis("<think>Lyon?</think>Paris", [], 0, 0, 0, True)
    sample = SimpleNamespace(in_thought=None, thought_end=None)
    assert inspect_scoring.completion_of(sample, thinking) == "Paris"


def test_inspects_settings_are_obeyed(run):
    settings = {"temperature": 0.5, "top_k": 3, "max_tokens": 2, "stop_seqs": [" c"], "seed": 7}
    (sample,) = run(weighted_generate(MODEL, k=4), rows=1, **settings).samples
    options = {"temperature": 0.5, "top_k": 3, "max_new_tokens": 2, "stop": " c", "seed": 7}
    (expected,) = cpsbs_jax.Sampler(MODEL, k=4, **options).draw([PROMPT], ['["1", 1]'])
    assert drawn(sample) == [
        {name: getattr(h, name) for name in drawn(sample)[0]} for h in expected.hypotheses
    ]


def test_temperature_zero_gives_the_greedy_output_for_certain(run):
    log = run(temperature=0)
    (greedy,) = cpsbs_jax.sample(MODEL, [PROMPT], method="greedy", max_new_tokens=3)
    assert [[h["text"] for h in drawn(sample)] for sample in log.samples] == [[greedy.best]] * 2
    figures = metrics_of(log)
    assert [figures["low"], figures["high"]] == pytest.approx([figures["mean"]] * 2, abs=1e-3)


def test_a_bad_prompt_fails_only_its_own_sample(run):
    dataset = [Sample(text, target="b") for text in (PROMPT, "\0", PROMPT, "")]
    log = run(dataset=dataset, fail_on_error=False)
    assert [sample.error is not None for sample in log.samples] == [False, True, False, True]


def ours():
    return weighted_generate(MODEL, **SHORT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"frequency_penalty": 1.0}, "cannot obey Inspect's frequency_penalty"),
        (lambda: {"max_tokens": 9}, "max_tokens is 9, and weighted_generate has max_new_tokens=3"),
        (
            lambda: {"model": get_model("mockllm/model", config=GenerateConfig(best_of=2))},
            "best_of",
        ),
        (lambda: {"epochs": inspect_ai.Epochs(2, "max")}, "cannot reduce by max"),
        (lambda: {"epochs": inspect_ai.Epochs(2, "max"), "log_format": "json"}, "reduce by max"),
        (lambda: {"token_limit": 50}, "token_limit"),
        (lambda: {"system_message": "Be brief."}, "chat template"),
        (lambda: {"steps": [solver.use_tools(think()), ours()]}, "with tools"),
        (lambda: {"steps": [ours(), ours()]}, "several turns"),
        (lambda: {"steps": [ours(), solver.user_message("And?")]}, "several turns"),
        (lambda: {"dataset": [Sample(PROMPT, choices=["a", "b"])]}, "multiple_choice()"),
        (lambda: {"steps": solver.system_message("Hello.")}, "needs the solver weighted_generate"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(run, arguments, message):
    log = run(rows=1, **arguments())
    assert log.status == "error" and message in log.error.message.replace("\\'", "'")


def test_a_mistake_is_refused_before_the_run():
    with pytest.raises(ValueError, match=r"choice\(\)"):
        weighted(scorer.choice())
    with pytest.raises(TypeError, match="did you mean temperature"):
        weighted_generate(MODEL, temprature=1)
    with pytest.raises(ValueError, match="chat is for `load`"):
        weighted_generate(MODEL, chat=True)


def test_the_entry_point_does_not_import_jax():
    code = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='inspect_ai')['cpsbs_jax'].load(); assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_inspect_eval_runs_the_example_with_the_solver_by_its_name(tiny_folder, tmp_path):
    # Like the `inspect` script, -P keeps the clone off the path. Its egg-info hides the install.
    command = [sys.executable, "-P", "-m", "inspect_ai", "eval", "examples/inspect_task.py"]
    command += ["--solver=cpsbs_jax/weighted_generate", f"-Smodel={tiny_folder}", "-Sk=3"]
    command += ["--max-tokens=4", f"--log-dir={tmp_path}", "--display=none"]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    (file,) = tmp_path.glob("*.eval")
    log = read_eval_log(file)
    assert log.status == "success" and [len(drawn(sample)) for sample in log.samples] == [3] * 4
    assert list(metrics_of(log)) == ["mean", "low", "high", "low_over_inputs", "high_over_inputs"]
