"""The servers' sampler against enumeration, with no HTTP between."""

import functools

import numpy as np
import pytest
from scipy import special

from cpsbs_jax.engines.server import trunks
from cpsbs_jax.engines.server.listings import Reader, Reporting, Sampling
from cpsbs_jax.estimators.intervals.mean import Values, estimate_mean
from cpsbs_jax.estimators.intervals.runs import WeightedRuns
from cpsbs_jax.strategies import Trunks
from tests.enumerable import coverage
from tests.servers import truncated
from tests.support import assert_mean, first_is_fast

TOKENS, DEPTH, LISTED, REQUESTS, TRIALS = 7, 4, 4, 16, 1000
LOGITS = 1.5 * np.random.default_rng(0).normal(size=(TOKENS**DEPTH, TOKENS))
RAW, TEMPERED, PROCESSED = Reporting(False, False), Reporting(True, False), Reporting(True, True)


class Tables:
    """A `Source`."""

    def __init__(self, sampling, reporting):
        self.reader, self.asked = Reader(sampling, reporting, TOKENS, LISTED), 0
        self.figures, self.step = functools.cache(self.figures), functools.cache(self.step)

    def figures(self, prefix):
        """The probabilities that it samples by, and those that it lists."""
        (temperature, top_k, top_p, _), reporting = self.reader[:2]
        logits = LOGITS[functools.reduce(lambda row, token: row * TOKENS + token + 1, prefix, 0)]
        tempered = special.log_softmax(logits / temperature)
        sampled = truncated(tempered, top_k or -1, top_p or 1)
        shown = {RAW: special.log_softmax(logits), TEMPERED: tempered, PROCESSED: sampled}
        return np.exp(sampled), np.exp(shown[reporting])

    def step(self, prefix, token):
        shown = self.figures(prefix)[1]
        return self.reader.step(token, shown[token], dict(enumerate(shown)))

    def has_ended(self, tokens):
        return len(tokens) == DEPTH or tokens[-1:] == (0,)

    def continuations(self, asks):
        self.asked += len(asks)
        return [list(self.continuation(ask)) for ask in asks]

    def continuation(self, ask):
        tokens, banned, rng = ask.prefix, list(ask.banned), np.random.default_rng(ask.seed)
        while not self.has_ended(tokens):
            chances = self.figures(tokens)[0].copy()
            chances[banned], banned = 0, []
            token = int(np.searchsorted(np.cumsum(chances), rng.random() * chances.sum()))
            yield self.step(tokens, token)
            tokens = (*tokens, token)

    def outputs(self, prefix=(), chance=1.0):
        if self.has_ended(prefix):
            return {prefix: chance}
        children = enumerate(chance * self.figures(prefix)[0])
        return {
            y: p
            for t, mass in children
            if mass
            for y, p in self.outputs((*prefix, t), mass).items()
        }


def features(tokens):
    """The last owes nothing to its prefix, so stratification cannot help it."""
    noise = hash(tokens) % 101 / 100
    return [
        len(tokens) / DEPTH,
        tokens[0] == 5,
        tokens.count(2) > 0,
        tokens.count(6) / DEPTH,
        noise,
    ]


def finding(results):
    tokens, weight, by_chance, low, _ = zip(*results, strict=True)
    order = np.arange(len(results))[None]
    runs = WeightedRuns(
        np.array([low]), np.log([weight]), order, None, order, np.array([by_chance])
    )
    values = Values.known(np.array([list(map(features, tokens))], float), (0, 1))
    return estimate_mean(runs._replace(error_bars=Trunks.error_bars), values)


CASES = {
    "exact and tempered": (Sampling(0.7), TEMPERED),
    "exact": (Sampling(1.0), RAW),
    "raw and cold": (Sampling(0.3), RAW),
    "raw": (Sampling(0.5), RAW),
    "raw and hot": (Sampling(1.5), RAW),
    "top_k from raw figures": (Sampling(0.7, top_k=3), RAW),
    "top_p": (Sampling(1.0, top_p=0.8), TEMPERED),
    "top_p already applied": (Sampling(1.0, top_p=0.9), PROCESSED),
}


@pytest.mark.parametrize("case", first_is_fast(list(CASES)))
def test_unbiased_covered_and_no_worse_than_plain_samples(case):
    source = Tables(*CASES[case])
    exact = source.outputs()
    values, chances = np.array(list(map(features, exact)), float), np.array(list(exact.values()))
    truth, rng = chances @ values, np.random.default_rng(0)
    runs = [trunks.branch(source, REQUESTS, rng) for _ in range(TRIALS)]
    assert source.asked <= REQUESTS * TRIALS
    for run in runs[:100]:
        assert sum(each.weight for each in run) == pytest.approx(1)
        assert len({each.tokens for each in run}) == len(run)
        assert all(
            each.low - 1e-9 <= np.log(exact[each.tokens]) <= each.high + 1e-9 for each in run
        )
    bars = [finding(run).bar for run in runs]
    estimates = np.array([bar.estimate for bar in bars])
    assert_mean(estimates, truth)
    for column, value in enumerate(truth):
        assert coverage([np.array(bar.interval)[:, column] for bar in bars], value) >= 0.93
    # A variance from 1,000 trials is good to about 5%, and this allows three times that.
    assert (estimates.var(axis=0) <= 1.15 * chances @ (values - truth) ** 2 / REQUESTS).all()


def test_a_floor_saves_requests_on_a_peaked_model():
    source, rng = Tables(Sampling(0.1), TEMPERED), np.random.default_rng(0)
    runs = [trunks.branch(source, 64, rng, floor=1 / 64) for _ in range(300)]
    assert source.asked < 16 * len(runs)
    truth = sum(p * np.array(features(y), float) for y, p in source.outputs().items())
    assert_mean([finding(run).bar.estimate[[0, 4]] for run in runs], truth[[0, 4]])
