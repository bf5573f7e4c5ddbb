"""The server engine, through mocks of vLLM and SGLang, and through the real llama.cpp."""

import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.engines.server import client
from cpsbs_jax.models.checkpoint import Checkpoint
from tests.enumerable import Enumerable
from tests.saved import notes, refusal, succeed
from tests.servers import NAME, Mock, Toy, flags, serving
from tests.support import assert_mean, first_is_fast, records
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY, KEY = Toy(), "sk-secret-123"
STEPS = {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return TOY.write(tmp_path_factory.mktemp("toy"))


def early_letters(text, references=()):
    return sum(letter in "abcdefghijk" for letter in text)


@pytest.mark.parametrize(
    "case",
    first_is_fast(
        [
            ("sglang", "tempered", {"temperature": 1.5}),
            ("vllm", "raw", {"temperature": 0.5}),
            ("vllm", "processed", {"temperature": 0.8, "stop": " c"}),
        ]
    ),
)
def test_estimates_are_those_of_the_model_itself(tokenizer, case):
    kind, mode, options = case

    def graded(text):
        return early_letters(text.partition(options.get("stop", "!"))[0])

    with serving(Mock(TOY, kind, mode)) as url:
        model = cpsbs_jax.load(tokenizer, server=url + "/v1/", served_model=NAME)
        assert model.server.reporting == (mode != "raw", mode == "processed", mode != "raw")
        samples = cpsbs_jax.sample(model, [[1]], k=8, repeats=100, **STEPS, **options)
    (record,) = cpsbs_jax.estimate(samples=samples, metric=early_letters)
    assert record.method == "trunks" and record.unbiased
    assert_mean(record.values, TOY.expected(graded, temperature=options["temperature"]))
    exact = TOY.outputs(temperature=options["temperature"])
    for h in (h for sample in samples for h in sample.hypotheses if tuple(h.tokens) in exact):
        assert (h.least_log_prob is None) == (mode != "raw")
        truth = np.log(exact[tuple(h.tokens)])
        assert (h.least_log_prob or h.log_prob) - 1e-3 <= truth <= h.log_prob + 1e-3


def test_every_command_gives_the_same_records_when_one_request_in_five_fails(
    cpsbs, tokenizer, monkeypatch
):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)
    Path("golds").write_text("a\n\nb c\nc\n")
    commands = [
        ("sample", "--k=4"),
        ("mbr", "--k=4"),
        ("estimate", "--budget=4", "--temperature=0.7"),
        ("answers", "--references=golds", "--corpus_error=0.3"),
    ]
    for failing in (0, 5):
        with serving(Mock(TOY, failing=failing)) as url:
            for name, *more in commands:
                succeed(cpsbs, name, *more, *flags(tokenizer, url), output=f"{name}{failing}")
    for name, *_ in commands:
        assert records(f"{name}5") == records(f"{name}0") and len(records(f"{name}0")) == 4
    assert notes("sample0")["model_rows"] > 12
    entropy, *_ = records("estimate0")  # raw figures only bound it
    assert not entropy["unbiased"] and entropy["bracket"][0] < entropy["bracket"][1]


@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1.0), ("tempered", 0.5)])
def test_letters_get_their_shares_even_if_they_are_not_listed(tokenizer, mode, temperature):
    toy = Toy()
    toy.params[..., -3:] -= 12
    rows = [{"q": " a", "options": ["x", "y", "z"]}]
    options = {"template": "{q}{choices}", "choices_field": "options", "letters": True}
    with serving(Mock(toy, mode=mode)) as url:
        model = cpsbs_jax.load(tokenizer, server=url, served_model=NAME)
        (record,) = cpsbs_jax.answers(model, rows, temperature=temperature, **options)
    shares = np.exp(toy.logits(model.encode_source(record.source))[-3:] / temperature)
    by_letter = {each["answer"]: each["probability"] for each in record.answers}
    assert [by_letter[letter] for letter in "ABC"] == pytest.approx(shares / shares.sum(), rel=1e-3)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sample --method=pivotal", "leave method out"),
        ("sample --regex=a", "regex needs full logits"),
        ("sample --min_new_tokens=2", "min_new_tokens needs full logits"),
        ("sample --top_k=3 --top_p=0.5", "give one"),
        ("sample --dtype=bfloat16", "dtype does nothing"),
        ("sample --served_model=other", "other does not exist"),
        ("sample --max_new_tokens=300", "context size of 300"),
        ("estimate --estimator=stepwise", "ht or normalized"),
        ("score --targets=prompts", "needs full logits"),
        ("sample --server=http://me:password@127.0.0.1", "put a key in CPSBS_API_KEY"),
    ],
)
def test_refusals(cpsbs, tokenizer, command, cause):
    name, *given = command.split()
    with serving(Mock(TOY)) as url:
        named = {flag.partition("=")[0] for flag in given} | {"--max_new_tokens"}
        common = [flag for flag in flags(tokenizer, url) if flag.partition("=")[0] not in named]
        message = refusal(cpsbs, name, *common, *given)
    assert cause in message and "password" not in message


def test_another_tokenizer_is_refused(cpsbs, tokenizer):
    other = Toy()
    other.tokenizer = Enumerable(TOY.pieces[:0:-1], depth=1).tokenizer
    with serving(Mock(other)) as url:
        assert "not those of the model's tokenizer" in refusal(
            cpsbs, "sample", *flags(tokenizer, url)
        )


def test_the_key_is_sent_and_never_shown(cpsbs, tokenizer, monkeypatch):
    with serving(Mock(TOY, key=KEY)) as url:
        monkeypatch.setenv(client.KEY_VARIABLE, KEY + "4")
        message = refusal(cpsbs, "sample", *flags(tokenizer, url))
        assert "401: Unauthorized" in message and KEY not in message
        monkeypatch.setenv(client.KEY_VARIABLE, KEY + "\n")
        succeed(cpsbs, "sample", *flags(tokenizer, url))
    assert KEY not in Path("out").read_text() + Path("out.run.json").read_text()


def test_a_run_that_loses_its_server_keeps_its_records_and_goes_on(cpsbs, tokenizer, monkeypatch):
    class Dying(Mock):
        def answer(self, path, body):
            is_last = body.get("prompt") == [3]
            return (500, {"message": "engine died"}) if is_last else super().answer(path, body)

    monkeypatch.setattr(client, "PATIENCE", 0.2)
    small = "--batch_size=1", "--k=4"
    with serving(Dying(TOY)) as url:
        assert "engine died" in refusal(
            cpsbs, "sample", *flags(tokenizer, url), *small, "--output=out"
        )
    assert len(records("out")) == 3
    with serving(Mock(TOY)) as url:
        for name in ("out", "whole"):
            succeed(cpsbs, "sample", *flags(tokenizer, url), *small, output=name)
    assert records("out") == records("whole")


needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="see `make server`")
ONE_THREAD = "--threads", "1"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Random weights over bytes, so that most outputs end inside a character somewhere."""
    llama = pytest.importorskip("benchmarks.llama")
    folder = write_causal(tmp_path_factory.mktemp("llama"), "byte_level", hidden_size=64)
    return llama, folder, llama.convert(Checkpoint.find(folder), folder / "model.gguf")


@pytest.mark.slow
@needs_llama
def test_llama_cpp_samples_the_checkpoints_own_distribution(converted):
    def broken(text, references=()):
        return text.count("\ufffd")

    llama, folder, file = converted
    here, prompts = cpsbs_jax.load(folder), ["中文 😀 at noon"]
    options = {"temperature": 0.3, "max_new_tokens": 3}
    with llama.served(file, None, *ONE_THREAD) as (url, _):
        model = cpsbs_jax.load(folder, server=url)
        samples = cpsbs_jax.sample(model, prompts, k=16, repeats=60, **options)
        (entropy,) = cpsbs_jax.estimate(model, prompts, budget=64, **options)
    (served,) = cpsbs_jax.estimate(samples=samples, metric=broken)
    local, local_entropy = cpsbs_jax.estimate(
        here, prompts, metric=[broken, "entropy"], budget=4096, **options
    )
    assert local.estimate > 0.5 and samples[0].source == prompts[0]
    assert_mean(served.values, local.estimate)
    assert (
        entropy.unbiased and abs(entropy.estimate - local_entropy.estimate) < 4 * entropy.std_error
    )
    hypotheses = samples[0].hypotheses
    scores = cpsbs_jax.score(
        here,
        prompts * len(hypotheses),
        [h.tokens for h in hypotheses],
        temperature=0.3,
        end_token=False,
    )
    for h, score in zip(hypotheses, scores, strict=True):
        assert h.text == here.text(h.tokens)
        assert h.least_log_prob is None and abs(h.log_prob - score.log_prob) <= 0.05


@pytest.mark.slow
@needs_llama
def test_a_run_outlives_a_server_that_is_killed_and_started_again(converted, tmp_path):
    llama, folder, file = converted
    port, output, options = llama.free_port(), tmp_path / "out", {"k": 4, "max_new_tokens": 2}
    with llama.served(file, port, *ONE_THREAD) as (url, _):
        call = cpsbs_jax.load(folder, server=url, concurrency=1), ["a boat"] * 100
        run = threading.Thread(
            target=cpsbs_jax.sample, args=call, kwargs=options | {"output": output}
        )
        run.start()
        while run.is_alive() and not (output.exists() and output.stat().st_size):
            time.sleep(0.005)
    assert run.is_alive()
    with llama.served(file, port, *ONE_THREAD):
        run.join()
    assert [record["line"] for record in records(output)] == list(range(1, 101))
    assert json.loads(Path(f"{output}.run.json").read_text())["complete"]


@pytest.mark.slow
@needs_llama
def test_a_grammar_in_llama_cpp_is_refused(converted):
    llama, folder, file = converted
    with (
        llama.served(file, None, *ONE_THREAD, "--grammar", "root ::= [a-z]+") as (url, _),
        pytest.raises(ValueError, match="started with a grammar"),
    ):
        cpsbs_jax.load(folder, server=url)


@pytest.mark.slow
@needs_llama
def test_a_draft_model_and_a_bias_in_llama_cpp_leave_the_probabilities_right(converted):
    llama, folder, file = converted
    draft = "--model-draft", str(file), "--spec-type", "draft-simple", "--spec-draft-p-min", "0"
    options = {"temperature": 0.1, "max_new_tokens": 6}
    bias = "--logit-bias", "70+9"
    with llama.served(file, None, *ONE_THREAD, *draft, "--threads-draft", "1", *bias) as (url, _):
        model = cpsbs_jax.load(folder, server=url)
        (sample,) = cpsbs_jax.sample(model, ["a boat"], k=4, method="ancestral", **options)
    outputs = sample.hypotheses
    targets = [h.tokens for h in outputs]
    scores = cpsbs_jax.score(
        cpsbs_jax.load(folder), ["a boat"] * len(outputs), targets, temperature=0.1, end_token=False
    )
    assert [h.log_prob for h in outputs] == pytest.approx([s.log_prob for s in scores], abs=0.1)
