"""Draws one method's runs on some examples, and grades them a piece at a time."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Seeds, Stream
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Request
from cpsbs_jax.engines.samplers import sampler_for
from cpsbs_jax.engines.system import System
from cpsbs_jax.estimators import stepwise
from cpsbs_jax.estimators.intervals.mean import Values
from cpsbs_jax.strategies import Pivotal
from cpsbs_jax.strategies.floor_pivotal import FloorAndWanted, FloorPivotal
from cpsbs_jax.tasks.pipeline.controls import Controls, controlled
from cpsbs_jax.tasks.pipeline.graded import Graded
from cpsbs_jax.tasks.pipeline.options import EvaluationOptions
from cpsbs_jax.tasks.pipeline.recorder import Recorder
from cpsbs_jax.tasks.pipeline.reweighting import REWEIGHTINGS
from cpsbs_jax.tasks.spending import kept_answers, right_paths
from cpsbs_jax.tasks.spending.budget import Portion
from cpsbs_jax.text.thoughts import has_thought
from cpsbs_jax.types import PyTree, Strategy

STEPWISE_METRICS = ("entropy", "length")


def _stepwise_terms(log_probs: Array, cache: PyTree) -> Array:
    terms = stepwise.entropy(log_probs, cache), stepwise.length(log_probs, cache)
    return jnp.stack(terms, axis=1)


def _with_unfound(values: dict[str, Values], outputs: Outputs) -> dict[str, Values]:
    """Tells `exact_match` how much of what each run did not find could be right."""
    dropped = outputs.reported("could_be_right")
    if dropped is None or "exact_match" not in values:
        return values
    # Whatever stands before the end of a thought does not count, so no prefix is sure to be wrong.
    unfound = np.where(any(map(has_thought, outputs.texts)), np.inf, dropped)
    return values | {"exact_match": values["exact_match"]._replace(unfound=unfound)}


class Drawing:
    def __init__(
        self,
        system: System,
        examples: Sequence[Example],
        options: EvaluationOptions,
        recorder: Recorder,
        strategy: Strategy,
        estimators: set[str],
        runs: int,
    ):
        """It is sized for about `runs` runs of each example, and refuses what cannot fit."""
        self._system, self._examples, self._recorder = system, examples, recorder
        self._seed, self.k = options.method.seed, strategy.k
        self._reweightings = {
            name: REWEIGHTINGS[name](system, examples, strategy, runs, recorder.inclusion_runs)
            for name in estimators & REWEIGHTINGS.keys()
        }
        self._controls: Controls | None = None
        self._paths: right_paths.RightPaths | None = None
        self._keeps_golds = self._has_floor = False
        is_free = not system.distribution.constrains(examples)
        if options.spending.budget is not None and is_free:
            strategy = self._under_a_budget(strategy, options)
        per_token = _stepwise_terms if "stepwise" in estimators else None
        self.sampler = sampler_for(system, strategy, examples, runs, per_token)

    def _under_a_budget(self, strategy: Strategy, options: EvaluationOptions) -> Strategy:
        """The same method, with whatever lowers the error of these metrics."""
        self._has_floor = options.spending.corpus_error is not None
        if not isinstance(strategy, Pivotal):
            return strategy
        metrics = self._recorder.metrics.named
        self._keeps_golds = (
            "exact_match" in metrics.values()
            and options.grading.extract is None
            and options.method.k >= kept_answers.LEAST_WIDTH
            and any(example.golds for example in self._examples)
        )
        # They narrow each input's own interval, which a corpus error does not ask for.
        follows_paths = self._keeps_golds and options.spending.corpus_error is None
        if follows_paths and right_paths.can_follow(self._system, options.grading):
            self._paths = right_paths.RightPaths(self._system, options.grading)
        if names := controlled(metrics):
            self._controls = Controls(self._system, self._examples, names)
        self._has_floor |= bool(self._keeps_golds or self._controls)
        if self._controls:
            return self._controls.around(strategy)
        return FloorPivotal(strategy.k, strategy.stratify) if self._has_floor else strategy

    def __call__(self, portions: Mapping[int, Portion], stream: Stream) -> dict[int, Graded]:
        """So many runs of each line that is not blank."""
        pieces: dict[int, list[Graded]] = {}
        seeds, graders = Seeds(self._seed, stream), self._recorder.metrics.graders
        for piece in self.sampler.pieces(max(portion.runs for portion in portions.values())):
            requests = {
                line: self._request(self._examples[line - 1], portion, piece)
                for line, portion in portions.items()
                if portion.runs > piece.start
            }
            drawn = self.sampler.draw(list(requests.values()), seeds).items()
            work = ((requests[line].example, outputs.texts, outputs) for line, outputs in drawn)
            for example, outputs in graders.ahead(work):
                graded = self._graded(requests[example.line], outputs, seeds)
                pieces.setdefault(example.line, []).append(graded)
        return {line: Graded.joined(self._examples[line - 1], pieces[line]) for line in pieces}

    def _request(self, example: Example, portion: Portion, piece: range) -> Request:
        runs = min(portion.runs, piece.stop) - piece.start
        given: PyTree = None
        if self._has_floor:
            wanted = kept_answers.NONE
            if self._keeps_golds:
                wanted = kept_answers.kept_answers(self._system, example)
            paths = self._paths.of(example) if self._paths else None
            one = FloorAndWanted(np.array(portion.floor, np.float32), wanted, paths)
            given = jax.tree.map(lambda leaf: np.broadcast_to(leaf, (runs, *leaf.shape)), one)
        if self._controls:
            given = given, self._controls.reference(example).for_runs(runs)
        return Request(example, runs, given, piece.start)

    def _graded(self, request: Request, outputs: Outputs, seeds: Seeds) -> Graded:
        recorder, example = self._recorder, request.example
        graded = Graded.of(example, outputs, recorder.metrics, recorder.keeps_texts)
        if self._controls:
            graded = graded._replace(values=self._controls.added(example, outputs, graded.values))
        if self._paths:
            graded = graded._replace(values=_with_unfound(graded.values, outputs))
        weights = {
            name: weigh(request, outputs, seeds) for name, weigh in self._reweightings.items()
        }
        return graded._replace(other_weights=weights)
