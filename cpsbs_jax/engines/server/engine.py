"""Runs many inputs' rounds side by side, so that the server stays full."""

import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np
from jax import Array

from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.outputs import table_of
from cpsbs_jax.engines.protocol import Capacity, Pair, Request, Workload
from cpsbs_jax.engines.server import refusals, trunks
from cpsbs_jax.engines.server.connection import Connection
from cpsbs_jax.engines.server.listings import Sampling
from cpsbs_jax.engines.server.source import Ending, ServerSource
from cpsbs_jax.engines.server.trunks import Result
from cpsbs_jax.search.steps import Rules
from cpsbs_jax.strategies import Trunks
from cpsbs_jax.types import Beams

Item = TypeVar("Item")
Value = TypeVar("Value")
# A window has this many times the requests that are in flight. Its records are written together.
_ROUNDS_IN_WINDOW, _MOST_IN_WINDOW = 8, 256


class ServerEngine:
    """A strategy's k is the continuations that one run asks for."""

    def __init__(self, server: Connection, workload: Workload):
        refusals.check(server, workload)
        self._server, self._workload, self._strategy = server, workload, workload.strategy
        options, resources = workload.distribution, workload.resources
        self._concurrency = resources.concurrency or server.concurrency
        temperature = options.temperature if self._strategy.weighted else 0.0
        self._sampling = Sampling(temperature, options.top_k, options.top_p, options.min_p)
        examples = _ROUNDS_IN_WINDOW * self._concurrency // (self._strategy.k * workload.runs)
        examples = min(max(examples, 2), resources.batch_size or _MOST_IN_WINDOW)
        # Runs differ in how many sequences they find, so those of an example stay together.
        self.capacity = Capacity(examples, sys.maxsize, sys.maxsize)

    def decode(
        self, rules: Rules, requests: Sequence[Request], seeds: Seeds
    ) -> Iterator[tuple[Request, Beams]]:
        stops = self._workload.distribution.stops
        ending = Ending(self._server.eos_ids, stops, rules.target.stop, rules.max_steps)
        work = [(request, run) for request in requests for run in range(request.runs)]
        count, given_up = self._concurrency, threading.Event()

        def one(each: tuple[Request, int]) -> tuple[list[Result], int]:
            request, run = each
            prompt = cast(list[int], request.example.ids)
            how = self._sampling, ending, in_flight.map, given_up
            source = ServerSource(self._server, prompt, *how)
            return self._run(source, request, run, seeds), sum(source.decoded)

        # A run waits for its requests, so the two cannot share a pool.
        with _threads(count, given_up) as in_flight, _threads(count, given_up) as running:
            finished = iter(_all(one, work, running))
        self._server.check_unchanged()
        for request in requests:
            runs, decoded = zip(*(next(finished) for _ in range(request.runs)), strict=True)
            yield request, self._beams(runs, ending, decoded)

    def _run(self, source: ServerSource, request: Request, run: int, seeds: Seeds) -> list[Result]:
        seed = seeds.seed, int(seeds.stream), request.example.line, request.first + run
        rng, floor = np.random.default_rng(seed), request.given.floor[run] if request.given else 0
        if isinstance(self._strategy, Trunks):
            return trunks.branch(source, self._strategy.k, rng, float(floor))
        return trunks.independent(source, self._strategy.k, rng)

    def _beams(self, runs: Sequence[list[Result]], ending: Ending, decoded: Sequence[int]) -> Beams:
        runs = [sorted(run, key=lambda result: -result.high) for run in runs]
        counts = np.array(list(map(len, runs)))
        valid, results = np.arange(counts.max()) < counts[:, None], [r for run in runs for r in run]

        def table(values: Sequence, empty: float = -np.inf) -> Array:
            return cast(Array, table_of(valid, values, empty))  # nothing here needs a device

        sequences, weights, by_chance, low, high = zip(*results, strict=True)
        longest = max(map(len, sequences))
        log_prob, is_plain = table(high), self._sampling == Sampling()
        return Beams(
            tokens=table([[*y, *[0] * (longest - len(y))] for y in sequences], 0),
            length=table(list(map(len, sequences)), 0),
            log_prob=log_prob,
            model_log_prob=table(np.where(np.equal(low, high) & is_plain, high, np.nan).tolist()),
            log_weight=table(np.log(weights).tolist()) if self._strategy.weighted else None,
            score=log_prob,
            finished=table([ending.finish(y) is not None for y in sequences], False),
            valid=cast(Array, valid),
            failed=cast(Array, np.zeros(len(runs), bool)),
            stepwise=None,
            report={
                "least_log_prob": table(low),
                "by_chance": table(by_chance, 0.0),
                "model_rows": cast(Array, np.array(decoded)),
            },
        )


class LetterScorer:
    """A `PairScorer` for options' letters. Each token takes a request, or a few."""

    def __init__(self, server: Connection, workload: Workload):
        refusals.check_for_letters(server, workload)
        self._server, self._sampling = server, Sampling(workload.distribution.temperature)
        self._concurrency = workload.resources.concurrency or server.concurrency

    def expect(self, pairs: Sequence[Pair]) -> None:
        """A server has no batches of ours."""

    def score(self, pairs: Sequence[Pair]) -> np.ndarray:
        given_up, ending = threading.Event(), Ending(self._server.eos_ids, (), None, 1)

        def one(pair: Pair) -> list[float]:
            prompt, ids = cast(list[int], pair[0]), pair[1]
            source = ServerSource(self._server, prompt, self._sampling, ending, map, given_up)
            chances = [source.figures(tuple(ids[:n]), token)[0] for n, token in enumerate(ids)]
            with np.errstate(divide="ignore"):
                log_prob = float(np.log(chances).sum())
            # The figure at temperature 1 is not known otherwise.
            return [log_prob, log_prob if self._sampling.temperature == 1 else -np.inf]

        with _threads(self._concurrency, given_up) as pool:
            scores = _all(one, pairs, pool)
        self._server.check_unchanged()
        return np.reshape(scores, (-1, 2))


@contextlib.contextmanager
def _threads(count: int, given_up: threading.Event) -> Iterator[Executor]:
    """A pool. At its end, `given_up` tells any work that is left that nobody waits for it."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        given_up.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _all(function: Callable[[Item], Value], items: Sequence[Item], pool: Executor) -> list[Value]:
    """Every value in order. The first failure is raised at once."""
    futures = [pool.submit(function, item) for item in items]
    for future in concurrent.futures.as_completed(futures):
        future.result()
    return [future.result() for future in futures]
