"""From samples to one chosen output for each input."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from cpsbs_jax.pipeline.model import Model
from cpsbs_jax.pipeline.options import Checked, ScoreOptions, option
from cpsbs_jax.pipeline.records import Decision, Rescored, Sample
from cpsbs_jax.pipeline.scoring import Scoring
from cpsbs_jax.rerank.mbr import expected_utilities
from cpsbs_jax.text.metrics import Metric

DIRECTIONS = ("forward", "reverse", "language")


@dataclasses.dataclass(frozen=True)
class MbrOptions(Checked):
    utility: str | Metric = option("chrf", str, "chrf, bleu, or your own as module:function.")
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")


def by_line(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Each line's samples, in the order of the lines."""
    lines: dict[int, list[Sample]] = {}
    for sample in samples:
        lines.setdefault(sample.line, []).append(sample)
        if sample.source != lines[sample.line][0].source:
            raise ValueError(f"the samples of line {sample.line} are for different sources")
    return [lines[line] for line in sorted(lines)]


def match_references(
    lines: Iterable[tuple[int, str]], pseudo_references: Iterable[Sample]
) -> dict[int, list[Sample]]:
    """The pseudo-references of each (line, source), once they are known to be for that source."""
    found = {samples[0].line: samples for samples in by_line(pseudo_references)}
    for line, source in lines:
        if line not in found or found[line][0].source != source:
            raise ValueError(f"the pseudo-references have no line {line} with the same source")
    return found


def decide(samples: list[Sample], references: list[Sample], options: MbrOptions) -> Decision:
    """The minimum Bayes risk choice for one line. Ties go to the more probable candidate."""
    line, source = samples[0].line, samples[0].source
    hypotheses = sorted((h for s in samples for h in s.hypotheses), key=lambda h: -h.log_prob)
    pool = [h for sample in references for h in sample.hypotheses]
    if not hypotheses or not pool:
        return Decision(line, "", None, [])
    if len({h.log_weight is None for h in pool}) > 1:
        raise ValueError(f"line {line} mixes the results of a search with weighted samples")
    if pool[0].log_weight is None:
        # A search has no weights: each distinct result counts once, by its probability.
        pool = list({tuple(h.tokens): h for h in pool}.values())
    log_weights = [h.log_prob if h.log_weight is None else h.log_weight for h in pool]
    candidates = list(dict.fromkeys(h.text for h in hypotheses))
    utilities = expected_utilities(
        candidates, [h.text for h in pool], log_weights, options.utility, options.tokenize, source
    )
    ranked = sorted(zip(candidates, utilities.tolist(), strict=True), key=lambda pair: -pair[1])
    top = [{"text": text, "expected_utility": value} for text, value in ranked[: options.top]]
    return Decision(line, *ranked[0], top, sum(not h.finished for h in hypotheses))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """One term of a reranking score: weight × log p(text | source), p(source | text) or p(text)."""

    model: Model
    weight: float = 1.0
    direction: str = "forward"

    def __post_init__(self) -> None:
        if self.direction not in DIRECTIONS:
            raise ValueError(f"direction must be one of {', '.join(DIRECTIONS)}")
        if self.direction == "language" and self.model.decoder.encoder_layers:
            raise ValueError("a language-model score needs a decoder-only model")

    def pair(self, source: str, text: str) -> tuple[list[int], list[int]]:
        model = self.model
        if self.direction == "reverse":
            source, text = text, source
        context = model.encode_source("" if self.direction == "language" else source)
        # With nothing before it, a text follows an end token, as a document does in training.
        return context or list(model.decoder.eos_ids[:1]), model.encode_target(text)


def rescored(
    lines: Sequence[list[Sample]], scorers: Sequence[Scorer], top: int, options: ScoreOptions
) -> Iterator[Rescored]:
    """Each line's distinct texts, ranked by the weighted sum of the scorers' log-probabilities."""
    texts = [list(dict.fromkeys(h.text for s in line for h in s.hypotheses)) for line in lines]
    jobs = []
    for scorer in scorers:
        pairs = []
        for line, candidates in zip(lines, texts, strict=True):
            for text in candidates:
                pairs.append(scorer.pair(line[0].source, text))
                scorer.model.check_room(line[0].line, *map(len, pairs[-1]))
        jobs.append(Scoring(scorer.model, pairs, options)())
    for line, candidates in zip(lines, texts, strict=True):
        ranked: list[dict] = []
        for text in candidates:
            parts: list = [next(job)[0].model_log_prob for job in jobs]
            total = sum(scorer.weight * part for scorer, part in zip(scorers, parts, strict=True))
            ranked.append({"text": text, "score": total, "parts": parts})
        ranked.sort(key=lambda entry: -entry["score"])
        best: dict = ranked[0] if ranked else {"text": "", "score": None}
        yield Rescored(line[0].line, best["text"], best["score"], ranked[:top])
