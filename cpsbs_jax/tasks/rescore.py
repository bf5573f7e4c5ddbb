"""From samples to the text that several models like best."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from cpsbs_jax.backends.loading import check_model
from cpsbs_jax.backends.model import Model, Pair
from cpsbs_jax.options import ScoreOptions
from cpsbs_jax.records.kinds import Hypothesis, Rescored, Sample
from cpsbs_jax.tasks.inputs import InputWarnings
from cpsbs_jax.tasks.score import Scoring

DIRECTIONS = ("forward", "reverse", "language")


@dataclasses.dataclass(frozen=True)
class Scorer:
    """One term of a reranking score.

    Args:
        model: Gives the log-probability.
        weight: Multiplies it.
        direction: "forward" for log p(text | source), "reverse" for log p(source | text), or
            "language" for log p(text).
    """

    model: Model
    weight: float = 1.0
    direction: str = "forward"

    def __post_init__(self) -> None:
        check_model(self.model)
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}")
        if self.direction == "language" and not self.model.continues_prompt:
            raise ValueError("a language-model score needs a decoder-only model")

    def pair(self, source: str, text: str, line: int = 1) -> Pair:
        """The ids of the context, and of what is scored after it."""
        model = self.model
        if self.direction == "reverse":
            source, text = text, source
        if self.direction != "language" and source.strip():
            return model.encode_pair(line, source, text, end_token=True)
        if model.tokenizer.drops_first_space and not model.prefix and not model.chat:
            text = " " + text.removeprefix(" ") if text else text  # as a document begins
        # With nothing before it, a text follows an end token, as a document does in training.
        return model.encode_source("") or list(model.eos_ids[:1]), model.encode_target(text)


class Rescoring:
    """Ranks each line's distinct texts by the weighted sum of the scorers' log-probabilities."""

    records_per_input = 1

    def __init__(
        self,
        lines: Sequence[list[Sample]],
        scorers: Sequence[Scorer],
        top: int,
        options: ScoreOptions,
    ):
        self._lines, self._scorers, self._top = lines, scorers, top
        self._candidates = list(map(_distinct, lines))
        self.warnings: list[str] = []
        self._jobs = [Scoring(scorer.model, self._pairs(scorer), options) for scorer in scorers]

    def __call__(self, skip: int = 0) -> Iterator[list[Rescored]]:
        # Starting from the first line keeps the batches, and so the rounding, of an unbroken run.
        return itertools.islice(self._records(), skip, None)

    def _records(self) -> Iterator[list[Rescored]]:
        streams = [job() for job in self._jobs]
        for line, candidates in zip(self._lines, self._candidates, strict=True):
            ranked: list[dict] = []
            for text in candidates:
                parts: list = [next(stream)[0].model_log_prob for stream in streams]
                total = sum(s.weight * part for s, part in zip(self._scorers, parts, strict=True))
                ranked.append({"text": text, "score": total, "parts": parts})
            ranked.sort(key=lambda entry: -entry["score"])
            best: dict = ranked[0] if ranked else {"text": "", "score": None}
            yield [Rescored(line[0].line, best["text"], best["score"], ranked[: self._top])]

    def _pairs(self, scorer: Scorer) -> list[Pair]:
        model, pairs, warnings = scorer.model, [], InputWarnings(scorer.model)
        for samples, candidates in zip(self._lines, self._candidates, strict=True):
            line, source = samples[0].line, samples[0].source
            own = scorer.direction == "forward" and source.strip() != ""
            context = samples[0].messages if own and samples[0].messages else source
            own = own and all(_spells(model, h, whole=False) for h in candidates.values())
            for text, hypothesis in candidates.items():
                if own and _spells(model, hypothesis, whole=True):
                    # Text can hide a token, or be tokenised in another way than it was written.
                    ids = hypothesis.tokens
                    ids = (
                        ids
                        if set(ids[-1:]) & set(model.eos_ids)
                        else ids + model.encode_target("")[-1:]
                    )
                    pair = model.encode_line(line, context), ids
                else:
                    pair = scorer.pair(source, text, line)
                    if context is not source:
                        pair = model.encode_pair(line, context, text, end_token=True)
                    scored = source if scorer.direction == "reverse" else text
                    warnings.of_target(line, "", scored, pair[1])
                model.check_ids(line, pair[1])
                model.check_room(line, *map(len, pair))
                pairs.append(pair)
        self.warnings += warnings.messages()
        return pairs


def _distinct(samples: list[Sample]) -> dict[str, Hypothesis]:
    """Each text, with its most probable spelling."""
    found: dict[str, Hypothesis] = {}
    for hypothesis in (h for sample in samples for h in sample.hypotheses):
        rival = found.get(hypothesis.text, hypothesis)
        found[hypothesis.text] = max(rival, hypothesis, key=lambda h: h.model_log_prob or 0)
    return found


def _spells(model: Model, hypothesis: Hypothesis, whole: bool) -> bool:
    """Whether the saved tokens give the saved text here; unless `whole`, more may follow."""
    if not all(0 <= token < model.vocabulary for token in hypothesis.tokens):
        return False
    # Version 0.1 saved some texts without their first space.
    text, saved = model.text(hypothesis.tokens).removeprefix(" "), hypothesis.text.removeprefix(" ")
    return text == saved if whole else text.startswith(saved)
