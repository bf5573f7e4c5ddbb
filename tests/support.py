"""Float64 references and statistical checks, written apart from the code they test."""

import itertools
import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

ROOT = Path(__file__).parent.parent
LEVEL = 1e-4
COMMAND = sys.executable, "-m", "cpsbs_jax"


def fixture(name):
    return json.loads((ROOT / "tests" / "fixtures" / name).read_text(encoding="utf-8"))


def records(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return [
        json.loads(line, parse_constant=refuse) for line in Path(path).read_bytes().splitlines()
    ]


def first_is_fast(cases):
    """`make test` takes the first of these parameters, and `make test-all` the rest too."""
    first, *rest = cases
    return [first, *(pytest.param(case, marks=pytest.mark.slow) for case in rest)]


def shared(path):
    """A file that may not be redistributed; the test skips without it."""
    file = ROOT.parent / "shared" / path
    if not file.exists():
        pytest.skip(f"{path} is not at hand")
    return file


def set_distribution(log_weights, k):
    """{set: probability} of conditional Poisson sampling, by listing every set."""
    possible = np.flatnonzero(np.asarray(log_weights) > -np.inf).tolist()
    sets = list(itertools.combinations(possible, min(k, len(possible))))
    scores = np.asarray(log_weights, np.float64)[np.array(sets)].sum(axis=1)
    return dict(zip(sets, special.softmax(scores), strict=True))


def float64_inclusion(log_weights, k):
    """π from every item's leave-one-out polynomial, by products down a binary tree."""
    x = np.asarray(log_weights, np.float64)
    low, high = -x.max() - 50, -np.sort(x)[-k] + 50
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if special.expit(x + middle).sum() > k - 0.5 else (middle, high)
    x = np.pad(x + low, (0, 2 ** (len(x) - 1).bit_length() - len(x)), constant_values=-np.inf)
    levels = [np.stack([special.expit(-x), special.expit(x)])]
    while levels[-1].shape[1] > 1:
        a, b = levels[-1][:, 0::2], levels[-1][:, 1::2]
        product = np.zeros((min(2 * len(a) - 1, k + 1), a.shape[1]))
        for i in range(len(a)):
            product[i : i + len(b)] += a[i] * b[: len(product) - i]
        levels.append(product)
    # outside[j]: the chance that the items outside a node give k − j successes.
    outside = np.eye(k + 1)[:, k:]
    for level in levels[-2::-1]:
        sibling = level[:, np.arange(level.shape[1]) ^ 1]
        above, outside = np.repeat(outside, 2, axis=1), np.zeros(level.shape)
        for i in range(len(level)):
            terms = above[i : i + len(level)]
            outside[i] = (terms * sibling[: len(terms)]).sum(axis=0)
    return (levels[0][1] * outside[1] / levels[-1][k, 0])[: len(log_weights)]


def chi_square_p(outcomes, exact):
    """The p-value of a list of outcomes under {outcome: probability}; rare ones are pooled."""
    seen = Counter(outcomes)
    if any(exact.get(outcome, 0) == 0 for outcome in seen):
        return 0.0
    order = sorted(exact, key=exact.get)
    expected = np.array([exact[outcome] for outcome in order]) * len(outcomes)
    observed = np.array([seen[outcome] for outcome in order])
    edges, held = [0], 0.0
    for i, count in enumerate(expected[:-1]):
        held += count
        if held >= 10:
            edges.append(i + 1)
            held = 0.0
    expected, observed = np.add.reduceat(expected, edges), np.add.reduceat(observed, edges)
    return stats.chi2.sf(((observed - expected) ** 2 / expected).sum(), len(expected) - 1)


def assert_mean(values, exact, rounding=1e-5):
    """The mean of values [n, ...] is within 4.5 standard errors (and rounding) of `exact`."""
    values = np.asarray(values, np.float64)
    error = values.std(axis=0, ddof=1) / np.sqrt(len(values))
    allowed = 4.5 * error + rounding * np.maximum(1, np.abs(exact))
    assert np.all(np.abs(values.mean(axis=0) - exact) <= allowed), (values.mean(axis=0), exact)


def as_sets(index):
    return [tuple(row) for row in np.sort(np.asarray(index), axis=1).tolist()]


def nnx_or_skip():
    """Some releases of Flax cannot import their own NNX under the newest JAX."""
    try:
        from flax import nnx
    except (ImportError, AttributeError):
        pytest.skip("flax.nnx does not import with this jax")
    return nnx
