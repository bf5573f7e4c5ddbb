"""Tasks of lm-eval, against its own run. The rows are model-written."""

import json
import shutil
import sys

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.integrations.lm_eval.borrowed import borrow
from cpsbs_jax.tasks.estimate.options import EstimateOptions
from tests import servers
from tests.enumerable import Enumerable
from tests.support import ROOT, assert_mean, records
from tests.test_docs import blocks
from tests.vocabularies import TEMPLATE, train

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning")]

QUESTIONS = ["a bat at noon?", "is the boat so", "Q: b's tab </s> é", "not a note, ", "a tab", "so"]
OPTIONS = ["a boat", "so", "the bat sat at noon", "b", "not so", "a, b", "tab", " at a tab"]
# It refuses a system message, and trims the others.
STRICT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "<tag>{{ m.content | trim }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<tag>{% endif %}"
)
CODE = """
def pass_at_k(references, predictions, k):
    try:
        exec(predictions[0][0] + references[0], {})
    except Exception:
        return {"pass@1": 0.0}
    return {"pass@1": 1.0}


def programs(responses, docs):
    return [[doc["prompt"] + text for text in texts] for texts, doc in zip(responses, docs)]
"""


def mean_of(*metrics, **more):
    return [{"metric": m, "aggregation": "mean", "higher_is_better": True} | more for m in metrics]


def matching(name, pattern, **more):
    found = {"function": "regex", "regex_pattern": pattern} | more
    return {"name": name, "filter": [found, {"function": "take_first"}]}


GSM8K = {
    "output_type": "generate_until",
    "doc_to_text": "Q: {{question}}\nA:",
    "doc_to_target": "answer",
    "generation_kwargs": {"until": ["Q:", "ot", "<|end|>"], "do_sample": False, "max_gen_toks": 8},
    "filter_list": [
        matching("strict-match", r"(\S\S)"),
        matching("flexible-extract", r"\S", group_select=-1),
        {"name": "whole", "filter": [{"function": "take_first"}]},
    ],
    "metric_list": mean_of("exact_match", ignore_case=True),
}
ARC_EASY = {
    "output_type": "multiple_choice",
    "doc_to_text": "Q: {{question}}",
    "doc_to_choice": "{{choices}}",
    "doc_to_target": "label",
    "metric_list": mean_of("acc", "acc_norm", "acc_mutual_info"),
}
MMLU = ARC_EASY | {
    "description": "On boats.\n\n",
    "doc_to_text": "{{question}}\na. {{choices[0]}}\nb. {{choices[1]}}\nA:",
    "doc_to_choice": ["a", "b"],
    "fewshot_config": {"sampler": "first_n"},
    "metric_list": mean_of("acc"),
}
HUMANEVAL = GSM8K | {
    "unsafe_code": True,
    "doc_to_text": "{{prompt}}",
    "gen_prefix": "{{question}} ",
    "doc_to_target": "'''\nassert len(text) % 2 == {{label}}",
    "metric_list": mean_of("!function code.pass_at_k", k=[1]),
    "filter_list": [
        {"name": "test", "filter": [{"function": "custom", "filter_fn": "!function code.programs"}]}
    ],
}


def rows(count=6, answers=()):
    return [
        {
            "question": QUESTIONS[n % 6],
            "answer": answers[n] if answers else f"so {n}",
            "choices": [OPTIONS[(n + 3 * i) % 8] for i in range(2 + n % 3)],
            "label": n // 2 % 2,
            "prompt": f"# {QUESTIONS[n % 6]}\ntext = r'''",
        }
        for n in range(count)
    ]


def write_task(folder, name, form, test=None, **changes):
    folder.mkdir(exist_ok=True)
    files = {}
    for split, table in {"train": rows()[::-1], "test": test or rows()}.items():
        files[split] = str(folder / f"{name}_{split}.jsonl")
        (folder / f"{name}_{split}.jsonl").write_text("\n".join(map(json.dumps, table)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}}
    task = {"task": name, "test_split": "test", "fewshot_split": "train"} | data | form | changes
    text = json.dumps(task).replace('"!function ', '!function "')  # JSON is YAML
    (folder / f"{name}.yaml").write_text(text)
    (folder / "code.py").write_text(CODE)
    return {"lm_eval_task": name, "lm_eval_include": folder}


def write_group(folder, first=MMLU, second=MMLU, **mean):
    write_task(folder, "boats", first)
    write_task(folder, "bats", second, rows(4))
    means = [{"metric": "acc"} | mean]
    group = {"group": "both", "task": ["boats", "bats"], "aggregate_metric_list": means}
    (folder / "both.yaml").write_text(json.dumps(group))
    return {"lm_eval_task": "both", "lm_eval_include": folder}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    pytest.importorskip("lm_eval")
    from datasets import config

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        patch.setattr(config, "HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The first adds a start token, drops an output's first space, and has few positions."""
    import torch
    import transformers

    def write(kind, template, family, generation, **sizes):
        folder, pieces = tmp_path_factory.mktemp(kind), train(kind)
        sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"vocab_size": pieces.get_vocab_size(), "bos_token_id": 3, "eos_token_id": 1}
        config = transformers.AutoConfig.for_model(family, initializer_range=0.5, **sizes)
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config)
        module.generation_config.update(**generation)
        module.save_pretrained(folder)
        controls = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=pieces, chat_template=template, **controls
        ).save_pretrained(folder)
        return folder

    penalty = {"repetition_penalty": 1.5}
    return {
        "short": write("sentencepiece", STRICT_TEMPLATE, "gpt2", {}, n_positions=48),
        "long": write("byte_level", TEMPLATE, "llama", penalty, intermediate_size=16),
    }


def their_run(folder, task, chat):
    """Its results, and the tokens of each prompt or pair that its model was given."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    seen = []

    class Watched(HFLM):
        def _model_generate(self, context, **more):
            seen.append(context[0].tolist())
            return super()._model_generate(context, **more)

        def _loglikelihood_tokens(self, requests, **more):
            for _, context, option in requests:
                seen.append(((context + option)[-self.max_length - 1 : -len(option)], option))
            return super()._loglikelihood_tokens(requests, **more)

    results = lm_eval.simple_evaluate(
        Watched(str(folder), device="cpu", dtype="float32"),
        tasks=[task["lm_eval_task"]],
        task_manager=TaskManager(include_path=task["lm_eval_include"], include_defaults=False),
        num_fewshot=2,
        apply_chat_template=chat,
        confirm_run_unsafe_code=True,
        bootstrap_iters=0,
    )
    return results, seen


def with_golds_that_it_writes(folder, task, chat):
    """Each row's gold answer is what one of the filters makes of the model's output."""
    logged = their_run(folder, task, chat)[0]["samples"]["gsm8k"]
    said = {(each["doc_id"], each["filter"]): each["filtered_resps"][0] for each in logged}
    answers = [said[n, GSM8K["filter_list"][n % 3]["name"]] for n in range(6)]
    return write_task(task["lm_eval_include"], "gsm8k", GSM8K, rows(answers=answers))


@pytest.mark.parametrize(
    ("form", "size", "chat", "backend"),
    [
        ("gsm8k", "short", False, "flax"),
        ("gsm8k", "long", True, "flax"),
        ("arc_easy", "short", False, "flax"),
        ("arc_easy", "short", True, "transformers"),
        ("mmlu", "short", False, "flax"),
        ("mmlu", "short", True, "flax"),
        ("humaneval", "short", False, "flax"),
        ("humaneval", "short", True, "transformers"),
    ],
)
def test_prompts_and_greedy_values_are_lm_evals_own(form, size, chat, backend, folders, tmp_path):
    forms = {"gsm8k": GSM8K, "arc_easy": ARC_EASY, "humaneval": HUMANEVAL}
    task = write_task(tmp_path, form, forms[form]) if form in forms else write_group(tmp_path)
    if form == "gsm8k":
        task = with_golds_that_it_writes(folders[size], task, chat)
    theirs, seen = their_run(folders[size], task, chat)
    model = cpsbs_jax.load(folders[size], chat=chat, backend=backend)
    options = task | {"num_fewshot": 2, "confirm_run_unsafe_code": form == "humaneval"}

    examples = borrow(model, EstimateOptions.of(options)).examples
    tokens = [each for example in examples for each in example.option_ids or [example.prompt]]
    assert sorted(tokens) == sorted(seen)

    ours = cpsbs_jax.estimate(model, **options)
    expected = {
        (
            f"{name}/{row['doc_id']}" if form == "mmlu" else row["doc_id"],
            f"{m},{row['filter']}",
        ): row[m]
        for name, logged in theirs["samples"].items()
        for row in logged
        for m in row["metrics"]
    }
    assert {(record.id, record.metric): record.estimate for record in ours} == expected
    assert set(expected.values()) == {0, 1}
    means = cpsbs_jax.corpus_means(ours)
    assert {mean.group for mean in means} == ({None, "boats", "bats"} if form == "mmlu" else {None})
    for mean in means:
        figures = theirs["results"][mean.group or task["lm_eval_task"]]
        assert mean.estimate == pytest.approx(figures[mean.metric])


def toy_task(folder, count, gold="a"):
    """Is the last letter before any c the gold one?"""
    return write_task(
        folder,
        "toy",
        GSM8K,
        [{"question": " a", "answer": gold}] * count,
        doc_to_text="question",
        generation_kwargs={"until": [" c"], "max_gen_toks": 4},
        filter_list=[matching("last", "[a-e]", group_select=-1)],
    )


def test_the_mean_at_temperature_1_is_unbiased_and_needs_the_weights(tmp_path):
    toy, how = Enumerable(depth=4, sharpness=3), {"k": 4, "repeats": 200, "temperature": 1}

    def last(text):
        return text.partition(" c")[0][-1:]

    # Distinct samples hold the likeliest answer less often than plain ones would.
    chances = {gold: toy.expected(lambda text, gold=gold: last(text) == gold) for gold in "abde"}
    gold = max(chances, key=chances.get)
    (record,) = cpsbs_jax.estimate(toy.model, **toy_task(tmp_path, 1, gold), **how)
    assert_mean(record.values, chances[gold])
    drawn = cpsbs_jax.sample(toy.model, [" a"], stop=" c", max_new_tokens=4, **how)
    unweighted = [np.mean([last(h.text) == gold for h in run.hypotheses]) for run in drawn]
    with pytest.raises(AssertionError):
        assert_mean(unweighted, chances[gold])


def test_a_server_gives_the_local_models_figures(tmp_path):
    toy = servers.Toy()
    letters = ARC_EASY | {"doc_to_text": "question", "doc_to_choice": ["a", "b"]}
    table = [{"question": f" {word}", "label": 0} for word in "abcd"]
    choice = write_task(tmp_path / "c", "letters", letters, table, metric_list=mean_of("acc"))
    with servers.serving(servers.Mock(toy)) as url:
        served = cpsbs_jax.load(
            toy.write(tmp_path / "tokenizer"), server=url, served_model=servers.NAME
        )
        for task in choice, toy_task(tmp_path / "g", 1):
            ours, local = (cpsbs_jax.estimate(model, **task) for model in (served, toy.model))
            assert [each.estimate for each in ours] == [each.estimate for each in local]


def test_stop_strings_count_in_a_thought_and_thought_end_is_lm_evals(tmp_path):
    toy = Enumerable([b" a", b" c", b"<think>", b"</think>"], depth=4)
    task = toy_task(tmp_path, 1) | {"temperature": 1, "k": 341, "repeats": 1}

    def last_is_a(text, mark="\0"):
        letters = [c for c in text.partition(" c")[0].split(mark)[-1] if c in "abcde"]
        return letters[-1:] == ["a"]

    (whole,) = cpsbs_jax.estimate(toy.model, **task)
    assert whole.estimate == pytest.approx(toy.expected(last_is_a), abs=1e-5)
    (after,) = cpsbs_jax.estimate(toy.model, **task, thought_end="</think>")
    exact = toy.expected(lambda text: last_is_a(text, "</think>"))
    assert after.estimate == pytest.approx(exact, abs=1e-5) != whole.estimate


@pytest.mark.parametrize("variant", ["--chat", "--model={long} --num_fewshot=1"])
def test_versus_gives_each_side_its_own_prompts(variant, cpsbs, folders, tmp_path):
    write_task(tmp_path, "arc", ARC_EASY)
    flags = f"--model={folders['short']}", "--lm_eval_task=arc", "--lm_eval_include=."
    flags += ("--num_fewshot=2",)
    changes = variant.format(**folders)
    assert cpsbs("versus", *flags, f"--variant={changes}", "--output=gaps")[0] == 0
    assert cpsbs("estimate", *flags, "--output=a")[0] == 0
    assert cpsbs("estimate", *flags, *changes.split(), "--output=b")[0] == 0
    pairs = zip(records(tmp_path / "a"), records(tmp_path / "b"), strict=True)
    expected = [(a["id"], a["metric"], a["estimate"] - b["estimate"]) for a, b in pairs]
    assert [(g["id"], g["metric"], g["difference"]) for g in records(tmp_path / "gaps")] == expected
    assert any(difference for _, _, difference in expected)


def test_versus_samples_a_task_and_knows_its_better_side(tmp_path):
    toys = [Enumerable(depth=2, seed=seed) for seed in (0, 1)]
    task = toy_task(tmp_path, 1) | {"variant": {"model": toys[1].model}, "max_new_tokens": 2}
    task |= {"budget": 32}  # enough for every output
    with pytest.raises(ValueError, match="leave budget out"):
        cpsbs_jax.versus(toys[0].model, **task)
    file = tmp_path / "toy.yaml"
    file.write_text(file.read_text().replace('_is_better": true', '_is_better": false'))
    (gap,) = cpsbs_jax.versus(
        toys[0].model, **task, temperature=1, margin=0, on_these_inputs=True
    ).comparisons
    a, b = (toy.expected(lambda text: text.partition(" c")[0].endswith("a")) for toy in toys)
    assert gap.interval[0] - 1e-6 <= a - b <= gap.interval[1] + 1e-6
    assert gap.verdict == ("pass" if b < a else "fail")


def generating(**settings):
    return GSM8K | {"generation_kwargs": GSM8K["generation_kwargs"] | settings}


VOTE = [{"name": "maj@4", "filter": [{"function": "majority_vote"}, {"function": "take_first"}]}]


@pytest.mark.parametrize(
    ("form", "options", "complaint"),
    [
        (HUMANEVAL, {}, "give --confirm_run_unsafe_code"),
        (GSM8K | {"repeats": 4, "filter_list": VOTE}, {}, "exact_match,maj@4 .* 4 repeats"),
        (GSM8K | {"metric_list": [{"metric": "bleu"}]}, {}, "bleu,.* not a mean of rows"),
        (ARC_EASY | {"metric_list": mean_of("acc", "exact_match")}, {}, "greedy output.*acc,none"),
        (
            {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "answer"},
            {},
            "loglikelihood_rolling",
        ),
        (generating(num_beams=4), {}, "num_beams"),
        (GSM8K | {"num_fewshot": 0}, {"num_fewshot": 1}, "sets num_fewshot to 0"),
        (GSM8K, {"max_new_tokens": 48}, "leaves none of the model's 48 positions"),
        (GSM8K, {"budget": 8}, "leave budget out, or give a temperature"),
        (GSM8K, {"metric": "bleu"}, "no metric 'bleu'"),
        (GSM8K, {"extract": "(a)"}, "extract does not go"),
        (GSM8K, {"sources": ["a"]}, "no sources"),
        (ARC_EASY, {"temperature": 1}, "leave temperature out"),
        (GSM8K, {"lm_eval_task": None}, "lm_eval_include goes with lm_eval_task"),
    ],
)
def test_what_does_not_fit_is_refused(form, options, complaint, folders, tmp_path, monkeypatch):
    monkeypatch.setattr("cpsbs_jax.api.run", lambda *arguments: pytest.fail("it began to decode"))
    task = write_task(tmp_path, "task", form)
    with pytest.raises(ValueError, match=complaint):
        cpsbs_jax.estimate(cpsbs_jax.load(folders["short"]), **task | options)


@pytest.mark.parametrize(
    ("group", "complaint"),
    [
        ({"weight_by_size": False}, "weight_by_size"),
        ({"second": GSM8K}, "differ in output_type"),
        ({"first": GSM8K, "second": generating(max_gen_toks=4)}, "differ in max_new_tokens"),
        ({"second": ARC_EASY}, "acc_norm,none of boats does not fit"),
    ],
)
def test_a_group_must_be_one_kind_of_work(group, complaint, folders, tmp_path):
    with pytest.raises(ValueError, match=complaint):
        cpsbs_jax.estimate(cpsbs_jax.load(folders["short"]), **write_group(tmp_path, **group))


def test_the_tasks_own_sampling_is_the_default_and_is_told(folders, tmp_path):
    task = write_task(tmp_path, "warm", generating(do_sample=True, temperature=0.6, top_p=0.9))
    model = cpsbs_jax.load(folders["long"])
    asked = borrow(model, EstimateOptions.of(task | {"top_p": 0.5}))
    names = "temperature", "top_p", "repetition_penalty"
    assert [asked.settled[name] for name in names] == [0.6, 0.5, 1.5]
    assert asked.warnings == [
        "the temperature is the task's own, 0.6",
        "as in lm-eval, repetition_penalty is 1.5",
    ]


def test_the_command_resumes_only_the_same_task(cpsbs, folders, tmp_path):
    write_task(tmp_path / "tasks", "code", HUMANEVAL)
    flags = "estimate", f"--model={folders['short']}", "--lm_eval_task=code", "--output=out"
    flags += (
        "--confirm_run_unsafe_code",
        "--metric=pass@1,test",
        "--limit=4",
        "--cluster_field=label",
    )
    status, _, err = cpsbs(*flags, "--lm_eval_include=tasks")
    assert status == 0 and "the task is greedy" in err
    whole, notes = (tmp_path / "out").read_text(), tmp_path / "out.run.json"
    written = [(record["id"], record["cluster"]) for record in records(tmp_path / "out")]
    assert written == [(0, "0"), (1, "0"), (2, "1"), (3, "1")]
    (tmp_path / "out").write_text("".join(whole.splitlines(keepends=True)[:2]))
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"complete": False}))
    shutil.copytree("tasks", "moved")
    assert cpsbs(*flags, "--lm_eval_include=moved")[0] == 0
    assert (tmp_path / "out").read_text() == whole
    for name, old, new in ("code.yaml", "[1]", "[2]"), ("code.py", "1.0", "0.5"):
        file = tmp_path / "tasks" / name
        file.write_text((before := file.read_text()).replace(old, new))
        status, _, err = cpsbs(*flags, "--lm_eval_include=tasks")
        assert status and "lm_eval_task has changed" in err
        file.write_text(before)
    assert "--input does not go" in cpsbs(*flags, "--input=src")[2]


def test_the_guides_command_runs(cpsbs, folders, monkeypatch):
    monkeypatch.setattr("cpsbs_jax.models.checkpoint.download", lambda *names: folders["long"])
    shutil.copytree(ROOT / "examples", "examples")
    command = blocks("docs/integrations.md", "sh")[0].replace("\\\n", "")
    status, out, _ = cpsbs(*command.split()[1:])
    assert status == 0 and "exact_match,last-number" in out


def test_a_missing_extra_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[lm-eval\]'"):
        cpsbs_jax.estimate(Enumerable().model, lm_eval_task="gsm8k")
