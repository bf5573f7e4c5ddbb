"""From sources to samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from cpsbs_jax.backends.model import Model, Source
from cpsbs_jax.backends.runner import Request
from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.options import SampleOptions
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.strategies import ScoredBeam
from cpsbs_jax.strategies.named import Method, build_strategies
from cpsbs_jax.tasks.inputs import choice_warnings, source_warnings
from cpsbs_jax.tasks.outputs import Outputs
from cpsbs_jax.text.chat import as_messages
from cpsbs_jax.types import Beams


class Sampling:
    """A job whose arguments have all been checked, and which has decoded nothing yet."""

    def __init__(
        self, model: Model, sources: Sequence[Source], method: Method, options: SampleOptions
    ):
        ((self._method, self._strategy),) = build_strategies([method], vars(options)).items()
        if getattr(self._strategy, "coverage_penalty", None) is not None:
            model.check_coverage()
        self.inputs = model.encode_sources(sources, options.max_new_tokens)
        self._runner = model.runner(self.inputs, options)
        self._batch = self._runner.batch(self._strategy.k, options.repeats)
        self._model, self.options, self._given = model, options, sources
        self._sources = list(map(model.source_text, sources))
        self._messages = [as_messages(source) or [] for source in sources]
        self.warnings = source_warnings(model, sources, self.inputs)
        self.warnings += choice_warnings(model, sources, options)
        self.records_per_input = options.repeats

    def beside(self, method: Method, options: SampleOptions) -> "Sampling":
        """Another job on the same model and sources."""
        return Sampling(self._model, self._given, method, options)

    def __call__(self, skip: int = 0) -> Iterator[list[Sample]]:
        runner, k, repeats = self._runner, self._strategy.k, self.options.repeats
        pieces = runner.pieces(k, repeats, self._batch)
        for window in runner.windows(k, repeats, skip):
            # Records come line by line, so a line in several pieces is run alone.
            for lines in [window] if len(pieces) == 1 else ([n] for n in window if n > skip):
                for runs in pieces:
                    requests = [self._request(line, runs) for line in lines]
                    results = runner.run(self._strategy, requests, self._batch)
                    for line in (line for line in lines if line > skip):
                        yield self._records(line, runs, results.get(line))

    def _request(self, line: int, runs: range) -> Request:
        options, source, table = self.options, self.inputs[line - 1], None
        if options.length_model is not None and source:
            table = options.length_model.log_probs(len(source), options.max_new_tokens)
            table = np.tile(table, (len(runs), 1))
        return Request(line, len(runs), table, runs.start)

    def _records(self, line: int, runs: range, beams: Beams | None) -> list[Sample]:
        source = self._sources[line - 1]
        if beams is None:
            return [Sample(line, repeat, source, self._method, []) for repeat in runs]
        outputs = Outputs(self._model, self.options.stops, beams)
        dropped, weights = beams.report.get("dropped_mass"), beams.log_weight
        constraint, scored = self.options.constraint, isinstance(self._strategy, ScoredBeam)
        records = []
        for i, hypotheses in enumerate(outputs.hypotheses(scored, bool(self.options.potential))):
            sums_to_one = weights is not None and not constraint
            warnings = {
                "unusable_weights": sums_to_one and weights_are_unusable(np.asarray(weights)[[i]]),
                "hidden_tokens": outputs.hides_tokens[i],
                "no_survivor": constraint and not hypotheses,
            }
            codes = [code for code, applies in warnings.items() if applies]
            mass = None if dropped is None else float(dropped[i])
            fields = line, runs[i], source, self._method, hypotheses, mass, codes
            records.append(
                Sample(*fields, messages=self._messages[line - 1], constraint=constraint)
            )
        return records
