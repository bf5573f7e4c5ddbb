"""`compare` and `--samples` on logs that the real lm-eval and Inspect wrote, for mock models."""

import json
import shutil
import sys

import pytest

import cpsbs_jax
from tests.support import records

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

ROWS = 40
DOCUMENTS = [{"question": f"Q{n}", "answer": f"A{n}", "story": n // 4} for n in range(ROWS)]
RIGHT = {"good": 36, "bad": 8}  # a model is right on so many of the first rows


def reply(model, prompt):
    number = int(prompt.removeprefix("Q"))
    return f"A{number}" if number < RIGHT[model] else "none"


def refusal(cpsbs, *arguments):
    status, _, err = cpsbs(*arguments)
    assert status == 1 and len(err.splitlines()) == 1, err
    return err


def compared(cpsbs, a, b, *flags):
    status, _, err = cpsbs("compare", f"--a={a}", f"--b={b}", "--output=out", "--overwrite", *flags)
    return status, {record["metric"]: record for record in records("out")}, err


@pytest.fixture(scope="module")
def lm_eval_logs(tmp_path_factory):
    """Each run's folder has a group of two tasks: `written`, with two filters, and `picked`."""
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.api.model import LM
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.tasks import TaskManager

    class Mock(LM):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def generate_until(self, requests):
            return [reply(self.name, request.args[0]) for request in requests]

        def loglikelihood(self, requests):
            pairs = (request.args for request in requests)
            return [(-1.0 - (reply(self.name, q) != a.strip()), False) for q, a in pairs]

        loglikelihood_rolling = None

    def task(name, documents, **config):
        data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
        common = {"task": name, "test_split": "test", "doc_to_text": "question"}
        return common | {"custom_dataset": lambda **_: data} | config

    def mean(metric):
        return {"metric": metric, "aggregation": "mean", "higher_is_better": True}

    def written(name="written", documents=DOCUMENTS, **settings):
        first = {"function": "take_first"}
        return task(
            name,
            documents,
            output_type="generate_until",
            doc_to_target="answer",
            generation_kwargs={"until": ["\n"], **settings},
            metric_list=[mean("exact_match")],
            filter_list=[
                {"name": "whole", "filter": [first]},
                {
                    "name": "even",
                    "filter": [{"function": "regex", "regex_pattern": r"A\d*[02468]$"}, first],
                },
            ],
        )

    def picked():
        return task(
            "picked",
            DOCUMENTS[:10],
            output_type="multiple_choice",
            doc_to_choice="{{[answer, 'none']}}",
            doc_to_target=0,
            metric_list=[mean("acc"), {"metric": "f1", "aggregation": "f1"}],
        )

    folder, manager = tmp_path_factory.mktemp("lm_eval"), TaskManager(include_defaults=False)
    runs = {
        "good": ("good", [written(), picked()]),
        "bad": ("bad", [written(), picked()]),
        "sampled": ("good", [written(do_sample=True, temperature=0.7)]),
        "renamed": ("good", [written("renamed")]),
        "reversed": ("good", [written(documents=DOCUMENTS[::-1])]),
        "fewer": ("good", [written(documents=DOCUMENTS[:30])]),
    }
    for name, (model, tasks) in runs.items():
        tracker = EvaluationTracker(output_path=str(folder / name))
        tracker.general_config_tracker.log_experiment_args(
            "mock", f"model={model}", None, None, False
        )
        results = lm_eval.simple_evaluate(
            Mock(model), tasks=tasks, task_manager=manager, bootstrap_iters=0
        )
        samples = results.pop("samples")
        tracker.save_results_aggregated(results, samples)
        for task_name, rows in samples.items():
            tracker.save_results_samples(task_name, rows)
    return folder


def samples_file(folder, task="written"):
    return next(folder.rglob(f"samples_{task}_*"))


def reported(folder):
    results = json.loads(next(folder.rglob("results_*")).read_text())["results"]
    return results["written"] | results["picked"]


def test_lm_evals_logs_give_its_own_means_and_a_verdict(lm_eval_logs, cpsbs, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)  # reading them needs no extra
    good, bad = lm_eval_logs / "good", lm_eval_logs / "bad"
    status, gaps, err = compared(cpsbs, good, bad, "--margin=0.1", "--metric=exact_match,whole")
    assert status == 3 and gaps["exact_match,whole"]["verdict"] == "fail"
    assert gaps.keys() == {"exact_match,whole", "exact_match,even", "acc,none"}
    for metric, gap in gaps.items():
        assert [gap["a"], gap["b"]] == pytest.approx([reported(run)[metric] for run in (good, bad)])
        assert gap["interval"] == pytest.approx([gap["difference"]] * 2)  # both were greedy
    assert "f1,none is not a mean of rows" in err
    assert gaps["exact_match,whole"]["rows"][0]["input"] == "written/8"

    status, gaps, _ = compared(cpsbs, samples_file(bad), samples_file(good), "--margin=0.1")
    assert status == 0 and gaps["exact_match,whole"]["difference"] == pytest.approx(-0.7)
    (clustered, _) = cpsbs_jax.compare(samples_file(bad), samples_file(good), cluster_field="story")
    assert clustered.clusters == ROWS // 4
    assert clustered.interval_over_inputs[1] > gaps["exact_match,whole"]["interval_over_inputs"][1]


def test_one_sampled_output_has_no_interval_on_these_inputs(lm_eval_logs, cpsbs):
    _, gaps, err = compared(cpsbs, lm_eval_logs / "sampled", samples_file(lm_eval_logs / "bad"))
    gap = gaps["exact_match,whole"]
    assert gap["interval"] is None and gap["interval_over_inputs"][0] > 0
    assert "no interval on these inputs" in err


def test_lm_evals_log_of_other_rows_or_cut_off_is_refused(lm_eval_logs, cpsbs, tmp_path):
    good = samples_file(lm_eval_logs / "good")
    causes = {"renamed": "another task", "reversed": "other rows", "fewer": "b lacks it"}
    for run, cause in causes.items():
        assert cause in refusal(cpsbs, "compare", f"--a={good}", f"--b={lm_eval_logs / run}")
    copy = shutil.copytree(lm_eval_logs / "good", tmp_path / "copy")
    file, text = samples_file(copy), good.read_text()
    lines = text.splitlines(keepends=True)
    for kept in (text[:30], text[:-30], "".join(lines[:-1]), "".join(lines[:ROWS]), ""):
        file.write_text(kept)
        assert "cut off" in refusal(cpsbs, "compare", f"--a={file}", f"--b={file}")
    file.unlink()
    assert "cut off" in refusal(cpsbs, "compare", f"--a={copy}", f"--b={copy}")
    assert "6 runs" in refusal(cpsbs, "compare", f"--a={lm_eval_logs}", f"--b={good}")
    flags = f"--a={good.parent}", f"--b={good.parent}", f"--output={good}", "--overwrite"
    assert "would write over" in refusal(cpsbs, "compare", *flags)


def test_lm_evals_texts_are_graded_again(lm_eval_logs, cpsbs):
    good = samples_file(lm_eval_logs / "good")
    (mean,) = cpsbs_jax.corpus_means(cpsbs_jax.estimate(samples=good, metric="exact_match"))
    assert [mean.estimate, *mean.interval] == pytest.approx([0.9] * 3, abs=1e-3)
    fields = {"input_field": "question", "references_field": "answer", "samples": good}
    assert cpsbs_jax.answers(None, DOCUMENTS, **fields)[0].correct["estimate"] == 1
    with pytest.raises(ValueError, match="give the inputs that were sampled"):
        cpsbs_jax.answers(None, DOCUMENTS[::-1], **fields)
    assert cpsbs("answers", f"--samples={lm_eval_logs / 'sampled'}", "--output=out")[0] == 0
    assert records("out")[0]["correct"]["interval"][0] < 0.5  # one sample says little
    assert "no texts" in refusal(cpsbs, "answers", f"--samples={lm_eval_logs / 'good'}")


@pytest.fixture(scope="module")
def inspect_log(tmp_path_factory):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import ModelOutput, ModelUsage, get_model
    from inspect_ai.scorer import match

    folder = tmp_path_factory.mktemp("inspect")

    def write(model, documents=DOCUMENTS[:12], name="quiz", fails_on=None, **arguments):
        """A second call with one prompt gives a wrong answer."""
        seen = set()

        def answer(messages, *_):
            prompt = messages[-1].text
            assert prompt != fails_on
            text = "none" if prompt in seen else reply(model, prompt)
            seen.add(prompt)
            return ModelOutput.from_content(model, text).model_copy(update={"usage": ModelUsage()})

        dataset = [Sample(d["question"], target=d["answer"], metadata=d) for d in documents]
        (log,) = inspect_ai.eval(
            inspect_ai.Task(dataset, scorer=match(), name=name),
            model=get_model("mockllm/model", custom_outputs=answer),
            log_dir=str(folder),
            display="none",
            log_realtime=False,
            **arguments,
        )
        return log

    return write


def accuracy(log):
    return log.results.scores[0].metrics["accuracy"].value


def test_inspects_logs_give_its_own_means_and_a_verdict(inspect_log, cpsbs):
    good = inspect_log("good", DOCUMENTS[4:20], temperature=0)
    bad = inspect_log("bad", DOCUMENTS[4:20], epochs=2, log_format="json")
    status, gaps, _ = compared(cpsbs, good.location, bad.location, "--margin=0.1")
    gap = gaps["match"]
    assert status == 3 and [gap["a"], gap["b"]] == [accuracy(good), accuracy(bad)] == [1, 0.125]
    assert gap["interval"][0] < 0.875 < gap["interval"][1]
    assert cpsbs_jax.compare(good.location, bad.location, cluster_field="story")[0].clusters == 4
    assert cpsbs_jax.compare(good.location, good.location)[0].interval == [0, 0]
    again = cpsbs_jax.answers(samples=bad.location)
    assert [record.correct["estimate"] for record in again] == [0.5] * 4 + [0] * 12


def test_a_sample_that_failed_counts_as_unknown(inspect_log, cpsbs):
    whole = inspect_log("bad", temperature=0)
    failed = inspect_log("bad", fails_on="Q0", fail_on_error=False, temperature=0)
    _, gaps, err = compared(cpsbs, whole.location, failed.location)
    assert gaps["match"]["b"] == pytest.approx(accuracy(failed)) and "no score" in err
    assert gaps["match"]["interval"] == pytest.approx([0, 1 / 12])


def test_inspects_log_of_other_rows_or_cut_off_is_refused(inspect_log, cpsbs, tmp_path):
    from inspect_ai import Epochs

    few = DOCUMENTS[:2]
    plain, as_json = (inspect_log("good", few, log_format=kind) for kind in ("eval", "json"))
    assert "no interval on these inputs" in compared(cpsbs, plain.location, as_json.location)[2]
    causes = [
        (inspect_log("good", few, name="other").location, "another task"),
        (inspect_log("good", few[::-1]).location, "other rows"),
        (inspect_log("good", few, fails_on="Q1").location, "cut off"),
        (inspect_log("good", few, epochs=Epochs(2, "max")).location, "not a mean of rows"),
    ]
    for log in (plain, as_json):
        cut = shutil.copy(log.location, tmp_path)
        with open(cut, "r+b") as file:
            file.truncate(2000)
        causes.append((cut, "cut off"))
    for other, cause in causes:
        assert cause in refusal(cpsbs, "compare", f"--a={plain.location}", f"--b={other}")
