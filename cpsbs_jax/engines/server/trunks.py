"""Distinct weighted sequences from whole sampled continuations. It knows nothing of HTTP.

A *node* is a prefix with a weight, and the root has 1. A node that is heavier than one request's
share gets a *trunk*: a sampled continuation, with the likeliest tokens at each position. Its weight
is split among those tokens, and the trunk follows the sampled one for as long as that stays heavy.
When no node is heavy, the requests that are left complete a stratified draw of the waiting nodes.

The weights sum to 1. They are unbiased because no decision about a node looks at what was drawn
below it, or at which of its light children a trunk took.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from cpsbs_jax.engines.server.listings import Split, Step

Tokens = tuple[int, ...]
# In shares: a node of this weight is split, and one that has ended is kept from that weight on.
_HEAVY, _WORTH_KEEPING = 1.5, 1 / 8
# The raw rule may add at most this multiple of the variance that plain samples have at a position.
_RAW_RISK, _NO_RISK = 1.0, 1e-3


class Ask(NamedTuple):
    """One continuation of a prefix, to its end."""

    prefix: Tokens
    seed: int
    banned: Tokens = ()  # as its first token
    unbanned: float = 1.0  # the probability that the ban leaves


class Source(Protocol):
    """A model that can only be asked for samples."""

    def has_ended(self, tokens: Tokens) -> bool: ...

    def continuations(self, asks: Sequence[Ask]) -> list[list[Step]]:
        """One round, all of which may be in flight at once."""


class Result(NamedTuple):
    tokens: Tokens
    weight: float
    by_chance: float  # the part of the weight that another run might not give it
    low: float  # its log-probability lies between these two
    high: float


@dataclasses.dataclass(eq=False)
class _Node:
    prefix: Tokens
    weight: float
    low: float = 0.0
    high: float = 0.0
    # Siblings that have never been heavy share a family. At most one of them has a trunk.
    family: object = dataclasses.field(default_factory=object)
    trunk: Sequence[Step] | None = None
    can_split: bool = True
    banned: Tokens = ()
    unbanned: float = 1.0

    def ask(self, rng: np.random.Generator) -> Ask:
        return Ask(self.prefix, int(rng.integers(2**31 - 1)), self.banned, self.unbanned)

    def completed(self, steps: Sequence[Step], weight: float, is_alone: bool = True) -> Result:
        """Unless it `is_alone`, other draws may complete the same node."""
        low = self.low + sum(_log(step.low) for step in steps)
        high = self.high + sum(_log(step.high) for step in steps)
        by_chance = weight - math.exp(low) if is_alone else weight
        tokens = (*self.prefix, *(step.token for step in steps))
        return Result(tokens, weight, max(by_chance, 0.0), low, high)


def independent(source: Source, requests: int, rng: np.random.Generator) -> list[Result]:
    """Plain samples, each with the weight 1/requests."""
    root = _Node((), 1.0)
    drawn = source.continuations([root.ask(rng) for _ in range(requests)])
    return [root.completed(steps, 1 / requests, is_alone=False) for steps in drawn]


def branch(
    source: Source, requests: int, rng: np.random.Generator, floor: float = 0.0
) -> list[Result]:
    """One run, of at most so many `requests`. No request is spent on a weight below `floor`."""
    run = _Run(source, requests, rng, floor)
    while heavy := run.heavy_nodes():
        run.give_trunks(heavy)
    run.use_trunks()
    run.draw_the_rest()
    return _merged(run.results)


class _Run:
    def __init__(self, source: Source, requests: int, rng: np.random.Generator, floor: float):
        self._source, self._left, self._rng, self._floor = source, requests, rng, floor
        self._waiting = [_Node((), 1.0)]
        self.results: list[Result] = []

    @property
    def _share(self) -> float:
        """The weight for each sequence to come: one from each request left, and from each trunk."""
        sequences = self._left + sum(node.trunk is not None for node in self._waiting)
        return max(sum(node.weight for node in self._waiting) / sequences, self._floor)

    def heavy_nodes(self) -> list[_Node]:
        """Splits all that the trunks at hand can split, and returns the nodes that need one."""
        while True:
            share, before, self._waiting = self._share, self._waiting, []
            changed = [self._walk(node, share) for node in before]
            if not any(changed):
                break
        heavy = [n for n in self._waiting if n.can_split and n.weight >= _HEAVY * share]
        # One request stays for the last draw.
        return sorted(heavy, key=lambda node: -node.weight)[: self._left - 1]

    def give_trunks(self, nodes: list[_Node]) -> None:
        trunks = self._source.continuations([node.ask(self._rng) for node in nodes])
        self._left -= len(nodes)
        for node, trunk in zip(nodes, trunks, strict=True):
            node.trunk = trunk

    def _walk(self, start: _Node, share: float) -> bool:
        """Follows a node's trunk while it is heavy. Returns whether the node is gone."""
        pending = [start]
        while pending:
            node = pending.pop()
            if node.weight >= _WORTH_KEEPING * share and self._source.has_ended(node.prefix):
                self.results.append(node.completed((), node.weight))
                continue
            if node.can_split and node.weight >= _HEAVY * share:
                node.family = object()
                if node.trunk and (children := self._children(node, node.trunk, share)) is not None:
                    pending += children
                    continue
            self._waiting.append(node)
            if node is start:
                return False
        return True

    def _children(self, node: _Node, trunk: Sequence[Step], share: float) -> list[_Node] | None:
        """None if the node cannot be split."""
        step, split = trunk[0], trunk[0].split
        if split is None or not _is_safe(split, node.weight / share):
            node.can_split = False
            return None
        if step.token not in split.shares and not split.rest:  # the raw rule
            self.results.append(node.completed(trunk, node.weight, is_alone=False))
            return []
        family, least, children = object(), node.low + _log(1 - split.doubt), []
        for token, part in split.shares.items():
            logs = least + _log(part), node.high + _log(part)
            below = trunk[1:] if token == step.token else None
            children.append(_Node((*node.prefix, token), node.weight * part, *logs, family, below))
        if split.rest:
            rest = dataclasses.replace(node, weight=node.weight * split.rest, family=family)
            rest.trunk = None if step.token in split.shares else trunk
            rest.can_split, rest.banned, rest.unbanned = False, tuple(split.shares), split.rest
            children.append(rest)
        return children

    def use_trunks(self) -> None:
        """A trunk that took a light child is a fair sample of any set of siblings that holds it."""
        share = self._share if self._waiting else 0.0
        families: dict[object, list[_Node]] = {}
        for node in self._waiting:
            families.setdefault(node.family, []).append(node)
        for group in (part for family in families.values() for part in _groups(family, share)):
            for node in (node for node in group if node.trunk is not None):
                total = sum(each.weight for each in group)
                taken = total if total <= _HEAVY * share else share
                self.results.append(node.completed(node.trunk or (), taken, taken == total))
                for each in group:
                    each.weight *= 1 - taken / total
        self._waiting = [node for node in self._waiting if node.weight > 0]

    def draw_the_rest(self) -> None:
        """In the order of their tokens, so that similar nodes compete for the same request."""
        nodes = sorted(self._waiting, key=lambda node: (node.prefix, node.banned))
        total = sum(node.weight for node in nodes)
        if not nodes:
            return
        count = min(self._left, math.ceil(total / self._floor) + 1 if self._floor else self._left)
        expected = [node.weight / total * count for node in nodes]
        drawn = [i for i, times in enumerate(_rounded(expected, self._rng)) for _ in range(times)]
        completions = self._source.continuations([nodes[i].ask(self._rng) for i in drawn])
        for i, steps in zip(drawn, completions, strict=True):
            self.results.append(nodes[i].completed(steps, total / count, expected[i] <= 1))


def _is_safe(split: Split, shares: float) -> bool:
    """Under the raw rule an unlisted token takes a node's whole weight, of so many `shares`."""
    return shares * split.doubt <= _RAW_RISK * (1 - max(split.shares.values())) + _NO_RISK


def _groups(family: list[_Node], share: float) -> Iterator[list[_Node]]:
    """Siblings in runs of about one share. They do not depend on which of them has the trunk."""
    group: list[_Node] = []
    total = 0.0
    for node in sorted(family, key=lambda node: (-node.weight, node.prefix)):
        if group and total + node.weight / 2 > share:
            yield group
            group, total = [], 0.0
        group.append(node)
        total += node.weight
    yield group


def _rounded(expected: Sequence[float], rng: np.random.Generator) -> list[int]:
    """Pivotal sampling: counts with these means and the same sum, where neighbours compete."""
    counts = [int(each) for each in expected]
    holder, held = 0, 0.0
    for i, (each, chance) in enumerate(zip(expected, rng.random(len(counts)), strict=True)):
        fraction = each % 1
        held += fraction
        if held < 1:
            holder = i if chance * held < fraction else holder
            continue
        held -= 1
        winner, holder = (holder, i) if chance * (1 - held) < 1 - fraction else (i, holder)
        counts[winner] += 1
    counts[holder] += held > 0.5  # rounding leaves it near 0 or 1
    return counts


def _merged(results: Iterable[Result]) -> list[Result]:
    """Each sequence once."""
    by_tokens = operator.attrgetter("tokens")
    merged = []
    for _, group in itertools.groupby(sorted(results, key=by_tokens), by_tokens):
        first, *others = group
        weight = first.weight + sum(each.weight for each in others)
        merged.append(first._replace(weight=weight, by_chance=weight) if others else first)
    return merged


def _log(value: float) -> float:
    return math.log(max(value, 1e-300))
