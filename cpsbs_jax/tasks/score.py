"""From examples and targets to their log-probabilities."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.example import Example, Source
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.input_warnings import InputWarnings
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import ABOVE_ZERO, CONSTRAINTS, ENDINGS, Distribution, Resources
from cpsbs_jax.engines.protocol import Pair, PairScorer
from cpsbs_jax.records.kinds import Score
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.job import Job, model_as_begun

_WINDOW = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class EndOptions(Checked):
    title = Distribution.title
    end_token: bool = option(True, bool, "Count the end token after a target; or --noend_token.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreOptions(Composed):
    table: TableOptions = group(
        without=["regex_field", "json_schema_field", "group_field", "cluster_field", "thought_end"]
    )
    distribution: Distribution = group(without=[*ENDINGS, *CONSTRAINTS], temperature=ABOVE_ZERO)
    end: EndOptions = group()
    resources: Resources = group()
    output: OutputOptions = group()


class Scoring(Job[Score]):
    command, kind = "score", Score

    def __init__(
        self,
        model: Model,
        examples: Sequence[Example] | None,
        targets: Sequence[Source] | None,
        options: ScoreOptions,
    ):
        if (targets is None) == (not options.table.references_field):
            raise ValueError("give either targets or references_field")
        self.options, self.output, self.examples = options, options.output, examples or []
        self._model = model_as_begun(model, examples, self.output)
        for each in (each for each in self.examples if targets is None and len(each.golds) > 1):
            count = len(each.golds)
            raise ValueError(f"row {each.line} has {count} references, and score takes one a row")
        if targets is None:
            targets = [each.target for each in self.examples]
        self._targets = targets[: options.table.limit]
        encoded = encode_pairs(self._model, self.examples, self._targets, options.end.end_token)
        self._pairs, self.warnings = encoded
        self._scorer = self._model.scorer(options.distribution, options.resources)
        self._scorer.expect(self._pairs)

    def describe(self, notes: Notes) -> None:
        notes.has_examples(self.examples)
        notes.has_model(self._model, [source for source, _ in self._pairs])
        notes.has_options(self.options)
        notes.has_targets(self._targets, self._pairs)

    def records(self, skip: int = 0) -> Iterator[list[Score]]:
        scores = log_probs(self._scorer, self._pairs, skip)
        for example, both in zip(self.examples[skip:], scores, strict=True):
            log_prob, model_log_prob = both or (None, None)
            source = self._model.source_text(example.question or "")
            text = self._model.source_text(self._targets[example.line - 1])
            tokens = self._pairs[example.line - 1][1] if both else []
            texts = source or None, text or None
            yield [Score(example.line, tokens, log_prob, model_log_prob, example.id, *texts)]


def log_probs(
    scorer: PairScorer, pairs: Sequence[Pair], skip: int = 0
) -> Iterator[list[float] | None]:
    """Of each pair after the first `skip`, under the target and the model; None if it is blank."""
    for start in range(skip - skip % _WINDOW, len(pairs), _WINDOW):
        window = range(start, min(start + _WINDOW, len(pairs)))
        filled = [place for place in window if pairs[place][0]]
        scores = dict(zip(filled, scorer.score([pairs[n] for n in filled]).tolist(), strict=True))
        for place in range(max(start, skip), window.stop):
            if place in scores and math.isnan(scores[place][1]):
                raise FloatingPointError(f"line {place + 1}: the model gave NaN or infinite logits")
            yield scores.get(place)


def encode_pairs(
    model: Model, examples: Sequence[Example], targets: Sequence[Source], end_token: bool = True
) -> tuple[list[Pair], list[str]]:
    """Each example's prompt with its target, and warnings about them."""
    if isinstance(targets, str) or len(examples) != len(targets):
        raise ValueError(f"expected a list of {len(examples)} targets, one for each source")
    pairs, warnings = [], InputWarnings(model)
    for example, target in zip(examples, targets, strict=True):
        source = example.prompt or ""
        source_ids, target_ids = model.encode_pair(example.line, source, target, end_token)
        pairs.append((source_ids, target_ids))
        if source_ids:
            warnings.of_source(example.name, source, source_ids)
            warnings.of_target(example.name, source, target, target_ids)
    return pairs, warnings.messages()
