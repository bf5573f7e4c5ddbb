"""From sources to samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.pipeline.engine import Engine, Request
from cpsbs_jax.pipeline.methods import build_strategies
from cpsbs_jax.pipeline.model import Model
from cpsbs_jax.pipeline.options import SampleOptions
from cpsbs_jax.pipeline.records import Sample
from cpsbs_jax.strategies import ScoredBeam


class Sampling:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    def __init__(self, model: Model, sources: Sequence[str], method: str, options: SampleOptions):
        self._strategy = build_strategies([method], options)[method]
        if options.coverage_penalty is not None and not model.decoder.encoder_layers:
            raise ValueError("a coverage penalty needs a model with cross-attention")
        self._engine = Engine(model, sources, options)
        self._batch = self._engine.batch(self._strategy.k, options.repeats)
        self._sources, self._method, self._options = list(sources), method, options
        self.records_per_input = options.repeats

    def __call__(self, skip: int = 0) -> Iterator[list[Sample]]:
        """Each input's records, in order, after the first `skip` inputs."""
        repeats, scored = self._options.repeats, isinstance(self._strategy, ScoredBeam)
        for window in self._engine.windows(self._strategy.k, repeats, skip):
            requests = [Request(line, repeats, self._length_table(line)) for line in window]
            results = self._engine.run(self._strategy, requests, self._batch)
            for line in range(max(window.start, skip + 1), window.stop):
                beams = results.get(line)
                runs = self._engine.hypotheses(beams, scored) if beams else [[]] * repeats
                dropped = beams.report.get("dropped_mass") if beams else None
                yield [
                    Sample(
                        line=line,
                        repeat=repeat,
                        source=self._sources[line - 1],
                        method=self._method,
                        hypotheses=list(hypotheses),
                        dropped_mass=None if dropped is None else float(dropped[repeat]),
                    )
                    for repeat, hypotheses in enumerate(runs)
                ]

    def _length_table(self, line: int) -> np.ndarray | None:
        options, source = self._options, self._engine.sources[line - 1]
        if options.length_model is None or not source:
            return None
        table = options.length_model.log_probs(len(source), options.max_new_tokens)
        return np.tile(table, (options.repeats, 1))
