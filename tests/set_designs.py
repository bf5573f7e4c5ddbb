"""Each set that `pivotal` and `calibrated` can return, with its chance, by enumeration in float64.

A design takes one step's inclusion probabilities, as {prefix: π}, and each parent's family of
children, largest first. It lists (chance, the prefixes taken, in the order of their slots).
"""

import itertools
from collections import defaultdict

import numpy as np
from scipy import special

from tests.toys import prefix_masses

NEGLIGIBLE, SLIGHT = 1e-9, 0.0137
GOLDEN = (5**0.5 - 1) / 2
SHIFTS = (np.arange(2**14) + 0.5) / 2**14


def chances_of_sets(design, log_probs, k):
    """{final set: chance} when each step takes candidates with π = min(1, c·weight·p(token))."""
    mass, runs = prefix_masses(log_probs) | {(): 1.0}, [(1.0, {(): 1.0})]
    for _ in range(max(map(len, log_probs))):
        following = []
        for chance, beam in runs:
            sizes = {}
            for parent, weight in beam.items():
                children = [y for y in mass if y and y[:-1] == parent] or [parent]
                for y in sorted(children, key=mass.get, reverse=True):
                    sizes[y] = weight * mass[y] / mass[parent]
            pi = dict(zip(sizes, proportional(np.array(list(sizes.values())), k), strict=True))
            families = [[y for y in pi if parent in (y, y[:-1])] for parent in beam]
            for share, taken in design(pi, families):
                following.append((chance * share, {y: sizes[y] / pi[y] for y in taken}))
        runs = following
    chances = defaultdict(float)
    for chance, beam in runs:
        chances[frozenset(beam)] += chance
    return chances


def proportional(sizes, k):
    pi = np.zeros_like(sizes)
    while (free := pi < 1).any():
        pi[free] = sizes[free] * (k - (~free).sum()) / sizes[free].sum()
        if pi.max() <= 1:
            break
        pi = np.minimum(pi, 1)
    return pi


def duels(shares):
    """(chance, the units that get 1) under ordered pivotal sampling (Deville and Tillé 1998)."""
    states = [(1.0, np.array(shares, float))]
    for b in range(len(shares)):
        following = []
        for chance, x in states:
            undecided = np.flatnonzero(np.minimum(x, 1 - x)[: b + 1] > NEGLIGIBLE)
            if len(undecided) < 2:
                following.append((chance, x))
                continue
            more = min(x[undecided].sum(), 1)
            less = x[undecided].sum() - more
            for pair in (undecided, undecided[::-1]):
                after = x.copy()
                after[pair] = more, less
                following.append((chance * (x[pair[0]] - less) / (more - less), after))
        states = following
    return [(chance, x > 0.5) for chance, x in states]


def ordered_pivotal(pi, families):
    return [(c, list(itertools.compress(pi, taken))) for c, taken in duels(list(pi.values()))]


def stratified_pivotal(pi, families):
    """Duels round each family's total, and say which families leave their likeliest child.

    Within a family the draw is systematic. One uniform shift moves all the families' offsets, and
    it is integrated over a grid.
    """
    families = [family[::-1] for family in families]
    prefixes = [y for family in families for y in family]
    edges = [np.cumsum([0, *(pi[y] % 1 for y in family)]) for family in families]
    spare = [own[-1] % 1 for own in edges]
    leaves = np.array([own[-2] / (own[-1] if own[-1] > SLIGHT else 1) for own in edges])
    depth = max(map(len, prefixes))
    likeliest = [family[-1][-1] if len(family[-1]) == depth else 0 for family in families]
    order, found = np.lexsort((leaves.clip(SLIGHT, 1 - SLIGHT), likeliest)), defaultdict(float)
    for (first, up), (second, left) in itertools.product(
        duels(spare), duels([*leaves[order], -leaves.sum() % 1])
    ):
        hits = {}
        for place, i in enumerate(order):
            w = (SHIFTS + GOLDEN * (left[: place + 1] == left[place]).sum()) % 1
            v = w * leaves[i] if left[place] else leaves[i] + w * (1 - leaves[i])
            u = v * spare[i] if up[i] else spare[i] + v * (1 - spare[i])
            points = np.diff(np.ceil(edges[i][:, None] - u), axis=0) > 0
            hits |= {y: hit | (pi[y] == 1) for y, hit in zip(families[i], points, strict=True)}
        counts = np.bincount(sum(hits[y] << n for n, y in enumerate(prefixes)))
        for bits in np.flatnonzero(counts):
            taken = tuple(y for n, y in enumerate(prefixes) if bits >> n & 1)
            found[taken] += first * second * counts[bits] / SHIFTS.size
    return [(chance, taken) for taken, chance in found.items()]


def maximum_entropy(pi, families):
    """The conditional Poisson design that meets π exactly, by iterative proportional fitting."""
    certain = [y for y in pi if pi[y] > 1 - NEGLIGIBLE]
    free = [y for y in pi if y not in certain]
    sets = list(itertools.combinations(free, round(sum(pi[y] for y in free))))
    holds = {y: np.array([y in members for members in sets]) for y in free}
    scores = np.zeros(len(sets))
    for _, y in itertools.product(range(30), free):
        miss = special.logit(pi[y]) - special.logit(special.softmax(scores) @ holds[y])
        scores += miss * holds[y]
    return [(c, [*certain, *s]) for c, s in zip(special.softmax(scores), sets, strict=True)]


DESIGNS = {
    "calibrated": maximum_entropy,
    "pivotal": stratified_pivotal,
    "pivotal_plain": ordered_pivotal,
}
