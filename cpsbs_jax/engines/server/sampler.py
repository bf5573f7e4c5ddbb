"""Runs many inputs' rounds side by side, so that the server stays full."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.model import Model, Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request, windows_of
from cpsbs_jax.engines.server import refusals, trunks
from cpsbs_jax.engines.server.listings import Sampling
from cpsbs_jax.engines.server.model import ServerModel
from cpsbs_jax.engines.server.source import Ending, ServerSource
from cpsbs_jax.engines.server.trunks import Result
from cpsbs_jax.strategies import Trunks
from cpsbs_jax.types import Beams, Strategy

Item = TypeVar("Item")
Value = TypeVar("Value")
# A window has this many times the requests that are in flight. Its records are written together.
_ROUNDS_IN_WINDOW, _MOST_IN_WINDOW = 8, 256


class ServerSampler:
    """A `Sampler`. A strategy's k is the continuations that one run asks for."""

    def __init__(self, inputs: Inputs, strategy: Strategy, runs: int):
        self._inputs, self._strategy, self._runs = inputs, strategy, runs
        self._model, options = cast(ServerModel, inputs.model), inputs.options
        self._concurrency = options.concurrency or self._model.concurrency
        temperature = options.temperature if strategy.weighted else 0.0
        self._sampling = Sampling(temperature, options.top_k, options.top_p, options.min_p)

    def _ending(self, example: Example) -> Ending:
        """Each example has its own, as its prompt may open a thought in which no stop counts."""
        options, table = self._inputs.options, self._inputs.target(example).stop
        return Ending(self._model.eos_ids, options.stops, table, options.max_new_tokens)

    def windows(self, skip: int) -> Iterator[Sequence[Example]]:
        size = _ROUNDS_IN_WINDOW * self._concurrency // (self._strategy.k * self._runs)
        size = min(max(size, 2), self._inputs.options.batch_size or _MOST_IN_WINDOW)
        return windows_of(self._inputs.examples, size, skip)

    def pieces(self, runs: int) -> list[range]:
        return [range(runs)]

    def draw(self, requests: Sequence[Request], stream: int = 0) -> dict[int, Outputs]:
        requests = [request for request in requests if self._inputs.encoded[request.line - 1]]
        work = [(request, run) for request in requests for run in range(request.runs)]
        examples = {request.line: self._inputs.examples[request.line - 1] for request in requests}
        endings = {line: self._ending(example) for line, example in examples.items()}
        with _threads(self._concurrency) as (in_flight, given_up):

            def one(each: tuple[Request, int]) -> tuple[list[Result], int]:
                request, run = each
                prompt = cast(list[int], self._inputs.encoded[request.line - 1])
                how = self._sampling, endings[request.line], in_flight.map, given_up
                source = ServerSource(self._model, prompt, *how)
                return self._run(source, request, run, stream), sum(source.decoded)

            finished = iter(_all(one, work, self._concurrency, given_up))
        self._model.check_unchanged()
        outputs = {}
        for request in requests:
            runs, decoded = zip(*(next(finished) for _ in range(request.runs)), strict=True)
            self._inputs.model_rows[request.line] += sum(decoded)
            beams = self._beams(runs, endings[request.line])
            thought = self._inputs.thought(examples[request.line])
            outputs[request.line] = Outputs(
                self._model, self._inputs.options, beams, self._strategy, thought
            )
        return outputs

    def _run(self, source: ServerSource, request: Request, run: int, stream: int) -> list[Result]:
        seed = self._inputs.options.seed, stream, request.line, request.first + run
        rng, floor = np.random.default_rng(seed), request.given.floor[run] if request.given else 0
        if isinstance(self._strategy, Trunks):
            return trunks.branch(source, self._strategy.k, rng, float(floor))
        return trunks.independent(source, self._strategy.k, rng)

    def _beams(self, runs: Sequence[list[Result]], ending: Ending) -> Beams:
        runs = [sorted(run, key=lambda result: -result.high) for run in runs]
        counts = np.array(list(map(len, runs)))
        valid, results = np.arange(counts.max()) < counts[:, None], [r for run in runs for r in run]

        def table(values: ArrayLike, empty: float = -np.inf) -> Array:
            filled = np.full(valid.shape + np.shape(values)[1:], empty)
            filled[valid] = values
            return cast(Array, filled)  # nothing here needs a device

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
            report={"least_log_prob": table(low), "by_chance": table(by_chance, 0.0)},
        )


class ServerScorer:
    """A `PairScorer` for options' letters. Each token takes a request, or a few."""

    def __init__(self, model: Model, pairs: Sequence[Pair], options: TargetOptions):
        self._model, self._pairs, self._options = cast(ServerModel, model), pairs, options
        refusals.check_for_letters(self._model, options)

    def score(self, members: Sequence[int]) -> dict[int, tuple[float, float]]:
        given_up, sampling = threading.Event(), Sampling(self._options.temperature)
        ending = Ending(self._model.eos_ids, (), None, 1)

        def one(member: int) -> float:
            prompt, ids = self._pairs[member]
            source = ServerSource(
                self._model, cast(list[int], prompt), sampling, ending, map, given_up
            )
            chances = [source.figures(tuple(ids[:n]), token)[0] for n, token in enumerate(ids)]
            with np.errstate(divide="ignore"):
                return float(np.log(chances).sum())

        concurrency = self._options.concurrency or self._model.concurrency
        scores = zip(members, _all(one, members, concurrency, given_up), strict=True)
        self._model.check_unchanged()
        # The figure at temperature 1 is not known otherwise.
        return {i: (score, score if sampling.temperature == 1 else -np.inf) for i, score in scores}


@contextlib.contextmanager
def _threads(count: int) -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """A pool, and the sign to its work that nobody waits for it any more."""
    pool, given_up = ThreadPoolExecutor(count), threading.Event()
    try:
        yield pool, given_up
    finally:
        given_up.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _all(
    function: Callable[[Item], Value],
    items: Sequence[Item],
    threads: int,
    given_up: threading.Event,
) -> list[Value]:
    """Every value in order. The first failure is raised at once, and ends the rest."""
    with _threads(threads) as (pool, _):
        futures = [pool.submit(function, item) for item in items]
        try:
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            given_up.set()
            raise
    return [future.result() for future in futures]
