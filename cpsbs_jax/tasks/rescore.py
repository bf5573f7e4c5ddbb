"""From samples to the text that several models like best."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from cpsbs_jax.common.checked import Checked
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.options import FileOptions
from cpsbs_jax.engines.input_warnings import InputWarnings
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Pair
from cpsbs_jax.records.kinds import Hypothesis, Rescored, Sample, together
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.job import Job
from cpsbs_jax.tasks.mbr import ChoiceOptions
from cpsbs_jax.tasks.score import log_probs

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class RescoreOptions(Composed):
    files: FileOptions = group()
    choice: ChoiceOptions = group(only=["top"])
    resources: Resources = group()
    output: OutputOptions = group()


class Rescoring(Job[Rescored]):
    """Ranks each line's distinct texts by the weighted sum of the scorers' log-probabilities."""

    command, kind = "rescore", Rescored
    options: RescoreOptions
    warnings: list[str]

    def __init__(
        self,
        saved: Saved,
        scorers: Sequence[Scorer],
        options: RescoreOptions,
        flags: Checked | None = None,
    ):
        """`flags` are those with which the command loaded the scorers."""
        self._flags = flags
        self._saved, self._scorers, self.options = saved, scorers, options
        self.saved, self.output = saved, options.output
        self.examples, self.warnings = saved.examples, list(saved.warnings)
        self._candidates = [_distinct(saved.of(example)) for example in self.examples]
        self._work = [
            (scorer.model.scorer(Distribution(), options.resources), self._pairs(scorer))
            for scorer in scorers
        ]
        for pair_scorer, pairs in self._work:
            pair_scorer.expect(pairs)

    def describe(self, notes: Notes) -> None:
        models = [scorer.model for scorer in self._scorers]
        notes.has_options(self.options)
        if self._flags:
            notes.has_options(self._flags, unused=["revision"])
        notes.has_saved(self._saved)
        for model in models:
            notes.reads_model(model)
        notes.settings["backend"] = ",".join(dict.fromkeys(model.backend for model in models))
        notes.settings["revisions"] = [model.fingerprint for model in models]
        notes.depends_on(scorers=[(s.weight, s.direction, s.model.prefix) for s in self._scorers])

    def records(self, skip: int = 0) -> Iterator[list[Rescored]]:
        # Starting from the first line keeps the batches, and so the rounding, of an unbroken run.
        return itertools.islice(self._records(), skip, None)

    def _records(self) -> Iterator[list[Rescored]]:
        streams = [log_probs(*work) for work in self._work]
        for example, candidates in zip(self.examples, self._candidates, strict=True):
            ranked: list[dict] = []
            for text in candidates:
                parts = [(next(stream) or (0, 0))[1] for stream in streams]
                total = sum(s.weight * part for s, part in zip(self._scorers, parts, strict=True))
                ranked.append({"text": text, "score": total, "parts": parts})
            ranked.sort(key=lambda entry: -entry["score"])
            best: dict = ranked[0] if ranked else {"text": "", "score": None}
            top = ranked[: self.options.choice.top]
            source = example.text or None
            yield [Rescored(example.line, best["text"], best["score"], top, example.id, source)]

    def _pairs(self, scorer: Scorer) -> list[Pair]:
        model, pairs, warnings = scorer.model, [], InputWarnings(scorer.model)
        for example, candidates in zip(self.examples, self._candidates, strict=True):
            samples = self._saved.of(example)
            line, source = samples[0].line, samples[0].source
            is_as_drawn = scorer.direction == "forward" and source.strip() != ""
            context = samples[0].messages if is_as_drawn and samples[0].messages else source
            is_as_drawn = is_as_drawn and all(
                _spells(model, h, whole=False) for h in candidates.values()
            )
            for text, hypothesis in candidates.items():
                if is_as_drawn and _spells(model, hypothesis, whole=True):
                    # Text can hide a token, or be tokenised in another way than it was written.
                    ids = hypothesis.tokens
                    if ids[-1] not in model.eos_ids:
                        ids = ids + model.encode_target("")[-1:]
                    pair = model.encode_line(line, context), ids
                else:
                    pair = scorer.pair(source, text, line)
                    if context is not source:
                        pair = model.encode_pair(line, context, text, end_token=True)
                    scored = source if scorer.direction == "reverse" else text
                    warnings.of_target(example.name, "", scored, pair[1])
                model.check_ids(line, pair[1])
                model.check_room(line, *map(len, pair))
                pairs.append(pair)
        self.warnings += warnings.messages()
        return pairs


def _distinct(samples: list[Sample]) -> dict[str, Hypothesis]:
    """Each text, with its most probable spelling."""
    best: dict[str, Hypothesis] = {}
    for hypothesis in together(samples).eligible:
        rival = best.get(hypothesis.text, hypothesis)
        best[hypothesis.text] = max(rival, hypothesis, key=lambda h: h.model_log_prob or 0)
    return best


def _spells(model: Model, hypothesis: Hypothesis, whole: bool) -> bool:
    """Whether the saved tokens give the saved text here; unless `whole`, more may follow."""
    are_known = all(0 <= token < model.vocabulary for token in hypothesis.tokens)
    if not (hypothesis.tokens and are_known):
        return False
    text, saved = model.text(hypothesis.tokens).removeprefix(" "), hypothesis.text.removeprefix(" ")
    return text == saved if whole else text.startswith(saved)
