"""From sources and targets to their log-probabilities."""

import math
from collections.abc import Iterator, Sequence

from cpsbs_jax.backends.model import Model, Pair, Source
from cpsbs_jax.options import ScoreOptions
from cpsbs_jax.records.kinds import Score
from cpsbs_jax.tasks.inputs import InputWarnings

_WINDOW = 128


class Scoring:
    """A checked job over encoded pairs. A pair with an empty source is blank."""

    records_per_input = 1

    def __init__(self, model: Model, pairs: Sequence[Pair], options: ScoreOptions):
        self.pairs, self._scorer = pairs, model.scorer(pairs, options)
        self.warnings: list[str] = []

    @classmethod
    def of_text(
        cls,
        model: Model,
        sources: Sequence[Source],
        targets: Sequence[Source],
        options: ScoreOptions,
        end_token: bool = True,
    ) -> "Scoring":
        pairs, warnings = encode_pairs(model, sources, targets, end_token)
        job = cls(model, pairs, options)
        job.warnings = warnings
        return job

    def __call__(self, skip: int = 0) -> Iterator[list[Score]]:
        for start in range(skip - skip % _WINDOW, len(self.pairs), _WINDOW):
            window = range(start, min(start + _WINDOW, len(self.pairs)))
            scores = self._scorer.score([i for i in window if self.pairs[i][0]])
            for i in range(max(start, skip), window.stop):
                if i not in scores:
                    yield [Score(i + 1, [], None, None)]
                elif math.isnan(scores[i][1]):
                    raise FloatingPointError(f"line {i + 1}: the model gave NaN or infinite logits")
                else:
                    yield [Score(i + 1, self.pairs[i][1], *scores[i])]


def encode_pairs(
    model: Model, sources: Sequence[Source], targets: Sequence[Source], end_token: bool = True
) -> tuple[list[Pair], list[str]]:
    """Each source with its target, and warnings about them."""
    if isinstance(sources, str):
        raise ValueError("expected a list of strings, not one string")
    if isinstance(targets, str) or len(sources) != len(targets):
        raise ValueError(f"expected a list of {len(sources)} targets, one for each source")
    pairs, warnings = [], InputWarnings(model)
    for line, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        pairs.append(model.encode_pair(line, source, target, end_token))
        if pairs[-1][0]:
            warnings.of_source(line, source, pairs[-1][0])
            warnings.of_target(line, source, target, pairs[-1][1])
    return pairs, warnings.messages()
