"""Servers and gateways that are set up otherwise than we ask, or that change under a run."""

import itertools
import socket
import threading

import numpy as np
import pytest
from scipy import special

import cpsbs_jax
from cpsbs_jax.engines.server import client
from tests.saved import refusal, succeed
from tests.servers import CONTEXT, NAME, Mock, Toy, flags, serving
from tests.support import assert_mean, records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOY, NEXT_CHECKPOINT = Toy(), Toy()
NEXT_CHECKPOINT.params += 0.3 * np.random.default_rng(1).normal(size=TOY.params.shape)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return TOY.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_WAIT", 0)


def load(tokenizer, url, **options):
    return cpsbs_jax.load(tokenizer, server=url, served_model=NAME, **options)


def sampled(tokenizer, mock, **options):
    """The samples of one prompt."""
    with serving(mock) as url:
        options = {"k": 8, "max_new_tokens": 3} | options
        return cpsbs_jax.sample(load(tokenizer, url), [[1]], **options)


def weights(samples, is_counted):
    """For each run, the weight of the outputs whose first token is counted."""
    return [
        sum(np.exp(h.log_weight) for h in sample.hypotheses if is_counted(h.tokens[0]))
        for sample in samples
    ]


def with_first_logits(logits):
    toy = Toy()
    toy.params[1, 0] = logits
    return toy


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_watermark_is_switched_off(tokenizer, kind):
    plain, marked = Mock(TOY, kind), Mock(TOY, kind, has_watermark=True)
    assert sampled(tokenizer, marked) == sampled(tokenizer, plain)


@pytest.mark.parametrize(
    "mock",
    [
        Mock(TOY, "sglang", "tempered", is_greedy_after_first=True),
        Mock(TOY, has_watermark=True, dropped=["watermarking"]),
        Mock(TOY, "sglang", "tempered", dropped=["top_k"]),
    ],
    ids=["greedy", "watermark", "truncating"],
)
def test_draws_that_do_not_follow_the_lists_are_refused(tokenizer, mock):
    with pytest.raises(ValueError, match="does not draw tokens by the probabilities"):
        sampled(tokenizer, mock)


def test_honest_servers_pass_the_checks_in_a_few_requests(tokenizer):
    for seed, sharpness in enumerate([0.3, 1, 2, 4, 8]):
        with serving(mock := Mock(Toy(sharpness, seed), "sglang", "tempered")) as url:
            load(tokenizer, url)
        assert mock.calls == 20


def letter_shares(tokenizer, mock):
    """What we find for three letters that are not listed, and what is true."""
    mock.toy.params[..., -3:] -= 12
    rows = [{"q": " a", "options": ["x", "y", "z"]}]
    with serving(mock) as url:
        model = load(tokenizer, url)
        (record,) = cpsbs_jax.answers(
            model, rows, template="{q}{choices}", choices_field="options", letters=True
        )
    by_letter = {each["answer"]: each["probability"] for each in record.answers}
    truth = special.softmax(mock.toy.logits(model.encode_source(record.source))[-3:])
    return [by_letter[letter] for letter in "ABC"], pytest.approx(truth, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "mode", "dropped"),
    [
        ("sglang", "original", []),
        ("sglang", "original", ["token_ids_logprob"]),
        ("sglang", "tempered", ["logit_bias"]),
    ],
)
def test_letters_are_right_whatever_a_bias_does_to_the_figures(tokenizer, kind, mode, dropped):
    shares, truth = letter_shares(tokenizer, Mock(Toy(), kind, mode, dropped=dropped))
    assert shares == truth


def test_letters_that_nothing_brings_into_the_list_are_refused(tokenizer):
    with pytest.raises(ValueError, match="ignores logit_bias"):
        letter_shares(tokenizer, Mock(Toy(), dropped=["logit_bias"]))


@pytest.mark.parametrize(
    ("kind", "mode", "dropped"),
    [
        ("sglang", "tempered", ["logit_bias"]),
        ("sglang", "original", []),
        ("router", "tempered", ["logit_bias"]),
    ],
)
def test_unlisted_tokens_keep_their_weight_and_probability(tokenizer, kind, mode, dropped):
    logits = np.linspace(0, -1, 30)
    mock = Mock(with_first_logits(logits), kind, mode, dropped=dropped)
    samples = sampled(tokenizer, mock, max_new_tokens=1, repeats=6)
    chances = special.softmax(logits)
    assert weights(samples, lambda token: token >= 20) == pytest.approx([chances[20:].sum()] * 6)
    for h in (h for sample in samples for h in sample.hypotheses):
        assert np.exp(h.log_prob) == pytest.approx(chances[h.tokens[0]], rel=1e-4)


def test_a_tie_for_the_last_place_gives_no_bias(tokenizer):
    # The server lists 10 to 29. A drawn lower id must not take the place of 29.
    mock = Mock(with_first_logits(np.zeros(30)))
    samples = sampled(tokenizer, mock, max_new_tokens=1, repeats=6)
    assert weights(samples, lambda token: token == 29) == pytest.approx([1 / 30] * 6)


def test_a_tie_at_the_cut_of_a_truncation_gives_no_bias(tokenizer):
    logits = np.log([0.6, 0.2, 0.2, *[1e-9] * 27])
    mock = Mock(with_first_logits(logits))  # it keeps 0 and 2
    samples = sampled(tokenizer, mock, max_new_tokens=1, top_p=0.7, repeats=10)
    assert not any(weights(samples, lambda token: token == 1))
    assert_mean(weights(samples, lambda token: token == 2), 0.25)


@pytest.mark.parametrize(("kind", "mode"), [("vllm", "raw"), ("sglang", "tempered")])
@pytest.mark.parametrize("aborts", [1, 2], ids=["with no token", "with a token"])
def test_an_aborted_request_is_sent_again(tokenizer, kind, mode, aborts):
    with serving(mock := Mock(TOY, kind, mode)) as url:
        call = load(tokenizer, url, concurrency=1), [[1]]
        whole = cpsbs_jax.sample(*call, k=4, max_new_tokens=3)
        mock.aborting = aborts
        assert cpsbs_jax.sample(*call, k=4, max_new_tokens=3) == whole
    assert not mock.aborting


def test_a_reply_that_the_server_cuts_short_is_continued(tokenizer):
    (sample,) = sampled(tokenizer, Mock(TOY, most_tokens=1))
    exact = TOY.outputs()
    for h in sample.hypotheses:
        assert np.exp(h.log_prob) == pytest.approx(exact[tuple(h.tokens)], rel=1e-3)


def test_more_stop_strings_than_vllm_takes_are_obeyed(tokenizer):
    stops = [f" {letter}" for letter in "abcdefghijklmnop"]
    (sample,) = sampled(tokenizer, Mock(TOY), stop=stops, k=32)
    stopped_by = {h.tokens[-1] for h in sample.hypotheses if h.finished}
    assert max(stopped_by) > 4
    assert all(token > len(stops) for h in sample.hypotheses for token in h.tokens[:-1])


def test_a_stop_string_counts_only_after_a_thought(tmp_path):
    toy = Toy(more=[b"<think>", b"</think>"])
    opens, closes, stop, letter = 30, 31, 1, 2
    script = [letter, opens, stop, stop, closes, letter, stop, letter, 0]

    def logits(ids):
        """After a letter it follows the script, and after an open thought the rest of that."""
        if ids[0] not in (letter, opens):
            return Toy.logits(toy, ids)
        return 40.0 * np.eye(len(toy.pieces))[script[min(script.index(ids[0]) + len(ids), 8)]]

    toy.logits = logits
    with serving(Mock(toy)) as url:
        model = load(toy.write(tmp_path), url)
        samples = cpsbs_jax.sample(model, [[letter], [opens]], k=1, stop=" a", max_new_tokens=9)
    ends = [(h.tokens, h.text, h.finished) for sample in samples for h in sample.hypotheses]
    assert ends == [
        (script[1:7], "<think> a a</think> b", True),
        (script[2:7], " a a</think> b", True),
    ]


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("vllm", {"temperature": 2.5}, "vLLM takes no temperature above 2"),
        ("vllm", {"temperature": 0.005}, "vLLM takes no temperature below 0.01"),
        ("sglang", {"max_new_tokens": CONTEXT - 2}, f"context size of {CONTEXT - 6}"),
        ("router", {"max_new_tokens": CONTEXT - 2}, "no room for the longest prompt"),
    ],
)
def test_what_is_past_a_limit_is_refused_at_the_start(tokenizer, kind, options, cause):
    with pytest.raises(ValueError, match=cause):
        sampled(tokenizer, Mock(TOY, kind), **options)


class Clock:
    """Each look at it takes half a minute."""

    def __init__(self):
        self.now = 0

    def monotonic(self):
        self.now += 30
        return self.now


@pytest.mark.parametrize(("tokens", "seconds"), [(3, 300), (1000, 1000)])
def test_a_silent_server_is_waited_for_aloud_and_then_given_up(
    tokenizer, monkeypatch, capsys, tokens, seconds
):
    monkeypatch.setattr("tests.servers.CONTEXT", 2000)
    with serving(mock := Mock(TOY)) as url:
        model, over, clock = load(tokenizer, url), threading.Event(), Clock()
        clock.now = start = client.time.monotonic()
        monkeypatch.setattr(client, "time", clock)
        monkeypatch.setattr(client, "_GLANCE", 0)
        mock.answer = lambda path, body: (400, over.wait(5))
        with pytest.raises(ConnectionError, match=f"has not answered for {seconds} seconds"):
            cpsbs_jax.sample(model, [[1]], k=1, max_new_tokens=tokens)
        over.set()
    assert seconds < clock.now - start < seconds + 150
    assert capsys.readouterr().err.count(f"Waiting for the server at {url}") == 1


def test_a_request_in_a_queue_that_moves_is_not_given_up(monkeypatch):
    def answer(path, body):
        if path == "/slow":
            while clock.now < 20 * client.PATIENCE:
                server.call("/quick")
        return 200, {}

    monkeypatch.setattr(client, "time", clock := Clock())
    with serving(Mock(TOY, answer=answer)) as url:
        server = client.Client(url)
        assert server.call("/slow") == {}


@pytest.mark.parametrize("scheme", ["socks5", "socks4", "http"])
def test_a_proxy_that_does_not_work_is_named(cpsbs, tokenizer, monkeypatch, scheme):
    for name, case in itertools.product(["all", "http", "https", "no"], [str.lower, str.upper]):
        monkeypatch.delenv(case(f"{name}_proxy"), raising=False)
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:password@127.0.0.1:{port}")
    monkeypatch.setattr(client, "_THIS_MACHINE", ())
    monkeypatch.setattr(client, "PATIENCE_AT_START", 0)
    with serving(Mock(TOY)) as url:
        message = refusal(cpsbs, "sample", *flags(tokenizer, url))
    assert "ALL_PROXY" in message and "password" not in message


def test_a_redirect_names_its_target(cpsbs, tokenizer):
    with serving(Mock(TOY, answer=lambda path, body: (308, f"/new{path}?key=secret"))) as url:
        message = refusal(cpsbs, "sample", *flags(tokenizer, url))
    assert f"moved to {url}/new/v1/models" in message and "secret" not in message


@pytest.mark.parametrize("has_models", [True, False])
def test_a_server_of_another_kind_is_called_that(cpsbs, tokenizer, has_models):
    replies = {"/v1/completions": {"choices": [{"text": "hello", "logprobs": None}]}}
    replies |= {"/v1/models": {"data": [{"id": NAME, "owned_by": "library"}]}} if has_models else {}

    def answer(path, body):
        return (200, replies[path]) if path in replies else (404, {})

    with serving(Mock(TOY, answer=answer)) as url:
        message = refusal(cpsbs, "sample", *flags(tokenizer, url))
    assert "does not answer as vLLM, SGLang or llama.cpp does" in message


class Changing(Mock):
    """It takes on `change` when the last prompt comes, with an outage or without."""

    change, has_outage = None, True

    def answer(self, path, body):
        if body.get("prompt") == [3] and self.change:
            vars(self).update(self.change, change=None)
            if self.has_outage:
                return 503, {"message": "restarting"}
        return super().answer(path, body)


@pytest.mark.parametrize(
    ("change", "has_outage", "cause"),
    [
        ({"toy": NEXT_CHECKPOINT}, True, "has another model"),
        ({"toy": NEXT_CHECKPOINT}, False, "has another model"),
        ({"mode": "processed"}, True, "lists its probabilities in another way"),
        ({"is_greedy_after_first": True}, True, "does not draw tokens by"),
    ],
)
def test_a_server_that_changes_ends_the_run(cpsbs, tokenizer, change, has_outage, cause):
    with serving(Changing(TOY, change=change, has_outage=has_outage)) as url:
        command = "sample", *flags(tokenizer, url), "--batch_size=1", "--k=4", "--output=out"
        assert cause in refusal(cpsbs, *command)
    assert len(records("out")) == 3


def test_a_probe_passes_rounding_and_not_a_new_checkpoint(tokenizer):
    with serving(Mock(TOY)) as url:
        stored = load(tokenizer, url).probe
    assert stored
    for mock, is_same in [
        (Mock(TOY, rounding=0.125), True),
        (Mock(TOY, "sglang", "tempered"), True),
        (Mock(NEXT_CHECKPOINT), False),
    ]:
        with serving(mock) as url:
            model = load(tokenizer, url)
            assert model.agrees_with(stored) == is_same and model.agrees_with(None)


def test_a_new_checkpoint_under_the_same_name_gets_no_old_records(cpsbs, tokenizer):
    with serving(mock := Mock(TOY)) as url:
        command = "sample", *flags(tokenizer, url), "--k=4"
        old = succeed(cpsbs, *command)
        mock.toy = NEXT_CHECKPOINT
        assert "its model has changed" in refusal(cpsbs, *command, "--output=out")
    assert records("out") == old


def test_overwrite_after_a_killed_run_keeps_no_row_of_the_old_checkpoint(
    cpsbs, tokenizer, monkeypatch
):
    monkeypatch.setattr(client, "PATIENCE", 0)
    down = {"answer": lambda path, body: (503, {})}
    with serving(mock := Changing(TOY)) as url:
        command = "sample", *flags(tokenizer, url), "--k=4", "--batch_size=1", "--overwrite"
        succeed(cpsbs, *command)
        mock.change = down
        refusal(cpsbs, *command, "--seed=1", "--output=out")
        del mock.answer
        mock.toy = NEXT_CHECKPOINT
        again = succeed(cpsbs, *command, "--seed=1")
        assert again == succeed(cpsbs, *command, "--seed=1", output="fresh")
