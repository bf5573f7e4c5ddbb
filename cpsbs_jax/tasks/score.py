"""From examples and targets to their log-probabilities."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from cpsbs_jax.common.checked import option
from cpsbs_jax.data.example import Example, Source
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.dispatch import scorer_for
from cpsbs_jax.engines.input_warnings import InputWarnings
from cpsbs_jax.engines.model import Model, Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.protocol import PairScorer
from cpsbs_jax.records.kinds import Score
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.job import Job, as_begun

_WINDOW = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(TargetOptions, TableOptions, OutputOptions):
    end_token: bool = option(True, bool, "Count the end token after a target; or --noend_token.")

    lacks = ("regex_field", "json_schema_field", "group_field")


class Scoring(Job[Score]):
    command, kind = "score", Score
    options: ScoreOptions

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example] | None,
        targets: Sequence[Source] | None,
        options: ScoreOptions,
    ):
        if (targets is None) == (not options.references_field):
            raise ValueError("give either targets or references_field")
        model, self.examples = as_begun(model, examples, options)
        sources = [example.prompt or "" for example in self.examples]
        self._model, self.options = model.for_sources(sources), options
        for each in (each for each in self.examples if targets is None and len(each.golds) > 1):
            count = len(each.golds)
            raise ValueError(f"row {each.line} has {count} references, and score takes one a row")
        self._targets = [each.target for each in self.examples] if targets is None else targets
        encoded = encode_pairs(self._model, sources, self._targets, options.end_token)
        self._pairs, self.warnings = encoded
        self._scorer = scorer_for(self._model, self._pairs, options)

    def describe(self, notes: Notes) -> None:
        notes.has_examples(self.examples)
        notes.has_model(self._model, [source for source, _ in self._pairs])
        notes.has_options(self.options)
        notes.has_targets(self._targets, self._pairs)

    def records(self, skip: int = 0) -> Iterator[list[Score]]:
        found = log_probs(self._scorer, self._pairs, skip)
        for example, pair, own in zip(self.examples[skip:], self._pairs[skip:], found, strict=True):
            log_prob, model_log_prob = own or (None, None)
            source = self._model.source_text(example.question or "")
            text = self._model.source_text(self._targets[example.line - 1])
            tokens, texts = pair[1] if own else [], (source or None, text or None)
            yield [Score(example.line, tokens, log_prob, model_log_prob, example.id, *texts)]


def log_probs(
    scorer: PairScorer, pairs: Sequence[Pair], skip: int = 0
) -> Iterator[tuple[float, float] | None]:
    """Of each pair after the first `skip`, under the target and the model; None if it is blank."""
    for start in range(skip - skip % _WINDOW, len(pairs), _WINDOW):
        window = range(start, min(start + _WINDOW, len(pairs)))
        scores = scorer.score([i for i in window if pairs[i][0]])
        for i in range(max(start, skip), window.stop):
            if i in scores and math.isnan(scores[i][1]):
                raise FloatingPointError(f"line {i + 1}: the model gave NaN or infinite logits")
            yield scores.get(i)


def encode_pairs(
    model: Model, sources: Sequence[Source], targets: Sequence[Source], end_token: bool = True
) -> tuple[list[Pair], list[str]]:
    """Each source with its target, and warnings about them."""
    if isinstance(targets, str) or len(sources) != len(targets):
        raise ValueError(f"expected a list of {len(sources)} targets, one for each source")
    pairs, warnings = [], InputWarnings(model)
    for line, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        pairs.append(model.encode_pair(line, source, target, end_token))
        if pairs[-1][0]:
            warnings.of_source(line, source, pairs[-1][0])
            warnings.of_target(line, source, target, pairs[-1][1])
    return pairs, warnings.messages()
