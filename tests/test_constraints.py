"""Constraints against enumeration, with Python's own regexes as the judge."""

import functools
import itertools
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import cpsbs_jax
from cpsbs_jax.search.scoring import forced_logits
from cpsbs_jax.targets.constraints import patterns, schema
from cpsbs_jax.targets.constraints import tokens as by_token
from cpsbs_jax.targets.constraints.broken_text import with_broken_text
from cpsbs_jax.targets.constraints.constraint import ACCEPTED, START
from cpsbs_jax.targets.stop import StopReader
from cpsbs_jax.text.thoughts import NO_THOUGHT
from experiments.exact import padded
from tests.enumerable import Enumerable, coverage
from tests.support import assert_mean, first_is_fast, records
from tests.vocabularies import write_causal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# "ab" has two spellings, é spans two tokens, and the stop string "b;" may do so.
TOY = Enumerable([b"a", b"b", b"ab", b"\xc3", b"\xa9", b";"], depth=5)
TOY.params[:, 1 + 4, 5] = -np.inf  # A dead end: no é can be completed at the very start.
PATTERN, STOP = "(ab|é)+a?", "b;"
FORM = {"regex": PATTERN, "stop": STOP, "max_new_tokens": 5}
METHODS = ["pivotal", "calibrated", "cpsbs", "sbs", "sum_and_sample", "ancestral", "arithmetic"]


def accepted(pattern=PATTERN, stop=STOP, temperature=1.0):
    """{tokens: (text, probability)} for each sequence whose text matches, cut or not."""
    mass = {}
    for tokens, p in TOY.outputs(temperature=temperature).items():
        for n in range(1, len(tokens) + 1):
            text, stopped, _ = TOY.written(tokens[:n]).partition(stop.encode())
            if stopped or tokens[n - 1] == 0 or n == len(tokens):
                text = text.decode(errors="replace")
                if re.fullmatch(pattern, text):
                    mass[tokens[:n]] = text, mass.get(tokens[:n], ("", 0))[1] + p
                break
    return mass


def weights(samples, support):
    """[runs, sequences]"""
    table, place = np.zeros((len(samples), len(support))), {y: i for i, y in enumerate(support)}
    for row, sample in zip(table, samples, strict=True):
        for h in sample.hypotheses:
            row[place[tuple(h.tokens)]] += np.exp(h.log_weight)
    return table


def by_text(table, exact):
    """The total, and the sums for the four likeliest texts."""
    texts, chances = map(np.array, zip(*exact.values(), strict=True))
    likeliest = sorted(set(texts), key=lambda text: -chances[texts == text].sum())[:4]
    groups = np.array([np.ones(len(texts)), *(texts == text for text in likeliest)]).T
    return table @ groups / chances.sum(), chances @ groups / chances.sum()


@pytest.mark.parametrize("method", first_is_fast(METHODS))
def test_weighted_sums_are_exact_in_expectation(method):
    exact = accepted()
    samples = cpsbs_jax.sample(TOY.model, [[1]], method=method, k=3, repeats=6000, **FORM)
    assert_mean(*by_text(weights(samples, exact), exact))
    for h in (h for sample in samples[:50] for h in sample.hypotheses):
        text, chance = exact[tuple(h.tokens)]
        assert h.text == text and h.log_prob == pytest.approx(np.log(chance), abs=1e-4)


def test_the_same_check_fails_for_plain_masking():
    exact = accepted()
    samples = cpsbs_jax.sample(TOY.model, [[1]], method="ancestral", k=3, repeats=6000, **FORM)
    counts = np.zeros((len(samples), len(exact)))
    for row, sample in zip(counts, samples, strict=True):
        for h in sample.hypotheses:
            row[list(exact).index(tuple(h.tokens))] += 1
    # Even if it were told the constraint's probability.
    counts *= sum(p for _, p in exact.values()) / counts.sum(axis=1).mean()
    with pytest.raises(AssertionError):
        assert_mean(*by_text(counts, exact))


def test_a_wide_beam_finds_every_accepted_sequence():
    exact = accepted("ab|é|aé", temperature=0.7)
    options = {"choices": ["ab", "é", "aé"], "stop": STOP, "max_new_tokens": 5, "temperature": 0.7}
    for method in ("beam", "pivotal"):
        (found,) = cpsbs_jax.sample(TOY.model, [[1]], method=method, k=32, **options)
        assert {tuple(h.tokens) for h in found.hypotheses} == set(exact)
    assert weights([found], exact)[0] == pytest.approx([p for _, p in exact.values()], rel=1e-4)


@pytest.mark.parametrize("spent", first_is_fast([{"budget": 16}, {"k": 3, "repeats": 10}]))
def test_probability_and_conditional_metrics(spent):
    def size(text, references=()):
        return len(text)

    exact = accepted().values()
    chance = sum(p for _, p in exact)
    mean = sum(p * size(text) for text, p in exact) / chance
    options = {"metric": ["probability", size], "metric_range": (0, 10)} | FORM | spent
    found = cpsbs_jax.estimate(TOY.model, [[1]] * 500, **options)
    assert_mean([each.estimate / chance for each in found[::2]], 1)
    assert found[0].log_estimate == pytest.approx(np.log(found[0].estimate))
    assert found[0].unbiased and not found[1].unbiased and not found[0].warnings
    for own, truth in ((found[::2], chance), (found[1::2], mean)):
        assert coverage([each.bounds for each in own], truth) == 1
        assert coverage([each.interval for each in own], truth) >= 0.9


@pytest.mark.parametrize("temperature", [0.05, 0.005])
def test_bounds_hold_where_probabilities_underflow(temperature):
    toy = Enumerable([b"a", b"b", b"c", b"d", b"e", b"f"], depth=2)
    toy.params[:] = 0
    toy.params[:, 0, 1] = 5  # The constraint forbids this token.
    options = {"regex": "[b-f]", "budget": 8, "max_new_tokens": 2}
    (chance,) = cpsbs_jax.estimate(toy.model, [[1]], temperature=temperature, **options)
    exact = np.log(5 / 7) - 5 / temperature
    assert chance.log_estimate == pytest.approx(exact, abs=1e-3)
    assert chance.bounds[0] <= np.exp(exact) < chance.bounds[1]
    (found,) = cpsbs_jax.answers(toy.model, [[1]], ["b"], temperature=temperature, **options)
    assert found.correct["bounds"][0] <= 0.2 <= found.correct["bounds"][1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_intervals_cover_on_very_sharp_models(seed):
    """The runs mostly agree there, and a few unlikely draws hold what they lack."""
    toy = Enumerable(seed=seed, sharpness=(3, 6, 10)[seed % 3])
    a, b = np.random.default_rng(seed).choice(list("abcde"), 2, replace=False)
    regex = (f".*{a} {b}.*", f".*{a}", f".*{a}.*{b}.*", f"[^{a}]*{b}")[seed % 4]
    exact = toy.expected(lambda text: bool(re.fullmatch(regex, text)))
    found = cpsbs_jax.estimate(toy.model, [[1]] * 100, regex=regex, budget=16, max_new_tokens=5)
    assert coverage([each.interval for each in found], exact) >= 0.9


@pytest.mark.slow
def test_intervals_cover_when_most_draws_end_badly():
    """One likely output, and many first tokens of which few go on to end."""
    toy = Enumerable([b"%03d" % n for n in range(301)], depth=2)
    toy.params[:] = 0
    toy.params[:, 0] = np.log([1e-30, 0.1, *[0.003] * 300])
    ends = np.random.default_rng(0).uniform(0.5e-4, 1.5e-4, 301)
    ends[[0, 70, 140, 210]] = 0.999
    toy.params[:, 2:303, 0] = np.log(301 * ends / (1 - ends))
    mass = np.array([0.1, *[0.003] * 300]) * ends
    share = mass / mass.sum()

    def first(text, references=()):
        return text == "000"

    options = {"regex": "[0-9]{3}", "budget": 64, "max_new_tokens": 2}
    metrics = {"probability": mass.sum(), first: share[0], "entropy": -share @ np.log(share)}
    found = cpsbs_jax.estimate(toy.model, [[1]] * 200, metric=list(metrics), **options)
    for n, truth in enumerate(metrics.values()):
        assert coverage([each.interval for each in found[n::3]], truth) >= 0.9


@pytest.mark.parametrize(
    ("form", "inside", "outside"),
    [
        ({"type": "boolean"}, " true", "  true"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 2.0}, "[null,null]", "[]"),
        ({"type": "string", "pattern": "^a$|^b$"}, '"b"', '"ab"'),
    ],
)
@pytest.mark.core
def test_the_texts_of_a_schema(form, inside, outside):
    table, accepts = schema.automaton(form)
    for text in (inside, outside):
        state = functools.reduce(lambda state, byte: table[state, byte], text.encode(), 1)
        assert accepts[state] == (text == inside)


def test_answers_and_mbr_are_conditional():
    exact = accepted().values()
    share = sum(p for text, p in exact if text == "ab") / sum(p for _, p in exact)
    (found,) = cpsbs_jax.answers(TOY.model, [[1]], ["ab"], budget=512, normalize="none", **FORM)
    assert found.correct["estimate"] == pytest.approx(share, rel=1e-3) and "answers" in found.biased
    samples = cpsbs_jax.sample(TOY.model, [[1]], method="pivotal", k=3, **FORM)
    assert re.fullmatch(PATTERN, cpsbs_jax.mbr(samples)[0].text)


def few_of_a(tokens, length, finished):
    count = ((tokens == 1) & (jnp.arange(tokens.size) < length)).sum()
    return jnp.where(count > 2, -jnp.inf, jnp.where(finished, 0.5 * count, -1.0 * length))


@pytest.mark.parametrize(("method", "cut"), [("pivotal", "text"), ("sbs", "wrong")])
def test_a_potential_counts_at_the_end_alone(method, cut):
    outputs = [(y, p) for y, p in TOY.outputs().items() if y[-1] == 0 or cut == "text"]
    outputs = [(y, p) for y, p in outputs if y.count(1) <= 2]
    exact = sum(p * np.exp(0.5 * y.count(1)) for y, p in outputs)
    options = {"method": method, "k": 3, "repeats": 6000, "max_new_tokens": 5, "cut": cut}
    (found,) = cpsbs_jax.estimate(TOY.model, [[1]], potential=few_of_a, **options)
    assert_mean(found.values, exact)


def test_an_input_with_no_survivor_gets_a_record():
    with pytest.warns(UserWarning, match="no sequence met"):
        chance, length = cpsbs_jax.estimate(
            TOY.model,
            [[1]],
            regex="é",
            metric=["probability", "length"],
            budget=8,
            max_new_tokens=5,
        )
    assert chance.estimate == 0 and length.estimate is None and "no_survivor" in length.warnings


SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "born": {"type": "string", "format": "date"},
        "size": {"enum": ["s", 2, None]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 2},
        "code": {"type": ["string", "boolean"], "pattern": "^a|b$"},
    },
    "required": ["name", "born", "tags"],
    "$defs": {"tag": {"anyOf": [{"type": "integer"}, {"type": "number"}]}},
}


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    return write_causal(tmp_path_factory.mktemp("causal"), "byte_level")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flax", pytest.param("transformers", marks=pytest.mark.torch)])
def test_every_output_fits_the_schema(cpsbs, causal, backend):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    flags = "--json_schema=schema.json", "--max_new_tokens=100", f"--backend={backend}"
    command = "sample", f"--model={causal}", "--input=src", "--method=pivotal", *flags
    assert cpsbs(*command, "--output=out")[0] == 0
    texts = [h["text"] for record in records("out") for h in record["hypotheses"]]
    assert len(texts) == 30
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA, format_checker=jsonschema.FormatChecker())


@pytest.mark.torch
def test_both_back_ends_give_the_same_weights(causal):
    options = {"regex": "[ab ]{2,5}", "method": "cpsbs", "max_new_tokens": 8}
    one, other = (
        cpsbs_jax.sample(cpsbs_jax.load(causal, backend=name), ["a b"], **options)[0].hypotheses
        for name in ("flax", "transformers")
    )
    assert [h.tokens for h in one] == [h.tokens for h in other]
    assert [h.log_weight for h in one] == pytest.approx([h.log_weight for h in other], abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--regex=(a"], "regex is not valid"),
        (["--regex=a)|(b"], "regex is not valid"),
        (["--regex=(?=a)b"], "look-around"),
        (["--regex=[ab]*a[ab]{40}"], "too large"),
        (["--regex=é{30}", "--max_new_tokens=9"], "within max_new_tokens = 9"),
        (["--regex=a", "--choices=a,b"], "not both"),
        (["--json_schema=bounded"], "minimum at #, which would be ignored"),
        (["--json_schema=src"], "is not JSON"),
        (["--potential=math:sin"], "must run in JAX"),
        (["--metric=probability"], "probability needs"),
    ],
)
def test_refusals(cpsbs, causal, flags, cause):
    Path("bounded").write_text('{"type": "integer", "minimum": 3}')
    status, _, err = cpsbs("estimate", f"--model={causal}", "--input=src", *flags)
    assert status and cause in err and err.count("\n") == 1


def total_probability(model, prompt, sequences):
    """Sequences that differ only in their last token share one teacher-forced pass."""
    starts, steps = sorted({tuple(y[:-1]) for y in sequences}), max(map(len, sequences))
    tokens = padded(starts, steps)
    inputs = jax.tree.map(lambda leaf: leaf[0], model.prompts([prompt]))
    logits = jax.jit(forced_logits, static_argnums=0)(model.decoder, model.params, inputs, tokens)
    after = dict(zip(starts, np.asarray(jax.nn.log_softmax(logits)), strict=True))
    return sum(np.exp(after[tuple(y[:-1])][range(len(y)), y].sum(dtype=float)) for y in sequences)


@pytest.mark.slow
def test_a_real_checkpoint_against_the_sum_over_all_spellings():
    model, texts = cpsbs_jax.load("distilbert/distilgpt2"), [" Monday", " Friday", " café"]
    ids = {piece: token for token, piece in enumerate(model.token_bytes) if piece}

    def spellings(rest):
        """They end with the token in which the stop string ends."""
        yield from ([token] for piece, token in ids.items() if piece.startswith(rest))
        for n in (n for n in range(1, len(rest)) if rest[:n] in ids):
            yield from ([ids[rest[:n]], *more] for more in spellings_of(rest[n:]))

    spellings_of = functools.cache(lambda rest: list(spellings(rest)))
    every = [tokens for text in texts for tokens in spellings_of(f"{text}!".encode())]
    every += [[*y[:-1], *model.eos_ids] for y in every if y[-1] == ids[b"!"]]
    prompt = "See you on"
    exact = total_probability(model, prompt, every)
    options = {"choices": texts, "stop": "!", "max_new_tokens": 10}
    (found,) = cpsbs_jax.estimate(model, [prompt], budget=64, **options)
    assert found.estimate == pytest.approx(exact, rel=0.01)
    assert found.bounds[0] <= exact <= found.bounds[1]


@pytest.mark.parametrize(
    "form",
    [
        {"regex": ".*c.*"},
        {"regex": "(.|\n)*"},
        {"regex": "..?", "stop": "c;"},
        {"regex": "c[^c]", "cut": "wrong"},
        {"choices": ["c", "é"]},
        {"json_schema": {"const": 1}},
    ],
)
def test_a_constraint_judges_the_text_that_is_shown(form):
    """<unk> writes nothing, and half of an é shows as U+FFFD."""
    toy = Enumerable([b"<unk>", b"c", b"\xc3", b"\xa9", b";1", b"1"], 3)
    toy.tokenizer.add_special_tokens(["<unk>"])
    toy.pieces[1] = b""
    pattern = form.get("regex", "c|é" if "choices" in form else "1")
    exact = 0
    for tokens, chance in toy.outputs().items():
        text = toy.written(tokens).decode(errors="replace").partition(form.get("stop", "!"))[0]
        counts = tokens[-1] == 0 or "cut" not in form
        exact += chance * bool(counts and re.fullmatch(pattern, text))
    options = {"method": "pivotal", "k": 300, "repeats": 1, "max_new_tokens": 3}
    (chance,) = cpsbs_jax.estimate(toy.model, [[1]], **options, **form)
    assert chance.estimate == pytest.approx(exact, rel=1e-4)
    assert chance.bounds[0] <= exact * (1 + 1e-6) and exact * (1 - 1e-6) <= chance.bounds[1]


def test_a_token_that_writes_nothing_does_not_use_up_the_first_space():
    pieces = [b"", b"", b" a"]
    vocabulary = by_token.Vocabulary(pieces, [b"", b"", b"a"], end_ids=[0], stop_ids=[])
    stops = StopReader([], NO_THOUGHT)
    constraint = by_token.constraint(patterns.of_regex("a"), stops, vocabulary, 4, cut_counts=False)
    assert functools.reduce(constraint.follow, [1, 2, 1, 0], START) == ACCEPTED


@pytest.mark.parametrize("pattern", [".{3}", "[^a]a?", "\ufffd+€?"])
def test_broken_bytes_are_judged_as_python_decodes_them(pattern):
    table, accepts = with_broken_text(patterns.of_regex(pattern))
    for text in map(
        bytes, itertools.product(b"a\x80\x82\xac\xc3\xe0\xe2\xed\xf0\xf4\xff", repeat=4)
    ):
        state = functools.reduce(lambda state, byte: table[state, byte], text, 1)
        assert accepts[state] == bool(re.fullmatch(pattern, text.decode(errors="replace")))
