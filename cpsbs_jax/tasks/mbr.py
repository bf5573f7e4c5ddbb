"""From samples to the output with the least Bayes risk."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.options import CONSTRAINTS, MbrOptions, SampleOptions
from cpsbs_jax.records.kinds import Decision, Id, Sample
from cpsbs_jax.rerank.mbr import expected_utilities
from cpsbs_jax.text.metrics import splits_at_spaces
from cpsbs_jax.text.scripts import is_unspaced

# Gives samples line by line, after the number of lines that it is told to skip.
Samples = Callable[[int], Iterable[Iterable[Sample]]]
# The search for more candidates holds its memory beside the sampler's, so its batch is small.
_SEARCH_BATCH = 4


@dataclasses.dataclass(frozen=True)
class Deciding:
    """The results of `search` are candidates too, but never pseudo-references."""

    candidates: Samples
    pools: dict[int, list[Sample]]
    options: MbrOptions
    warnings: list[str] = dataclasses.field(default_factory=list)
    search: Samples | None = None
    records_per_input = 1

    @classmethod
    def of_saved(
        cls, lines: Sequence[list[Sample]], others: Iterable[Sample] | None, options: MbrOptions
    ) -> "Deciding":
        wanted = [(samples[0].line, samples[0].source) for samples in lines]
        return cls(lambda skip: lines[skip:], match_references(wanted, others), options)

    def __call__(self, skip: int = 0) -> Iterator[list[Decision]]:
        found = _each_line(self.search(skip)) if self.search else itertools.repeat([])
        for samples, searched in zip(_each_line(self.candidates(skip)), found, strict=False):
            references = self.pools.get(samples[0].line, samples)
            yield [decide([*samples, *searched], references, self.options)]


def _each_line(parts: Iterable[Iterable[Sample]]) -> Iterator[list[Sample]]:
    every = itertools.chain.from_iterable(parts)
    return (list(group) for _, group in itertools.groupby(every, lambda sample: sample.line))


def search_options(sampling: SampleOptions, width: int) -> SampleOptions:
    """Length-normalised beam search on the model's own distribution, within the same limits."""
    kept = ("max_new_tokens", "stop", "memory_gb", *CONSTRAINTS)
    limits = {name: getattr(sampling, name) for name in kept}
    batch_size = min(sampling.batch_size or _SEARCH_BATCH, _SEARCH_BATCH)
    return SampleOptions.of(limits | {"k": width, "length_penalty": 1, "batch_size": batch_size})


def by_line(samples: Iterable[Sample]) -> list[list[Sample]]:
    """Each line's samples, in the order of the lines."""
    lines: dict[int, list[Sample]] = {}
    for sample in samples:
        if not isinstance(sample, Sample):
            raise ValueError(f"expected the records of `sample`, not a {type(sample).__name__}")
        lines.setdefault(sample.line, []).append(sample)
        if sample.source != lines[sample.line][0].source:
            raise ValueError(f"the samples of line {sample.line} are for different sources")
    return [lines[line] for line in sorted(lines)]


def ids_of(lines: Iterable[list[Sample]]) -> dict[int, Id | None]:
    return {samples[0].line: samples[0].id for samples in lines}


def match_references(
    lines: Iterable[tuple[int, str]], pseudo_references: Iterable[Sample] | None
) -> dict[int, list[Sample]]:
    """The pseudo-references of each (line, source), once they are known to be for that source."""
    if pseudo_references is None:
        return {}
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
        return Decision(line, "", None, [], warnings=["no_survivor"] * bool(samples[0].constraint))
    if len({h.log_weight is None for h in pool}) > 1:
        raise ValueError(f"line {line} mixes the results of a search with weighted samples")
    if pool[0].log_weight is None:
        # A search has no weights: each distinct result counts once, by its probability.
        pool = list({tuple(h.tokens): h for h in pool}.values())
    log_weights = [h.log_prob if h.log_weight is None else h.log_weight for h in pool]
    candidates = list(dict.fromkeys(h.text for h in hypotheses))
    texts, utility = [h.text for h in pool], options.utility
    utilities = expected_utilities(
        candidates, texts, log_weights, utility, options.tokenize, source, options.aggregate
    )
    ranked = sorted(zip(candidates, utilities.tolist(), strict=True), key=lambda pair: -pair[1])
    top = [{"text": text, "expected_utility": value} for text, value in ranked[: options.top]]
    weighted, on_words = (
        pool[0].log_weight is not None and not references[0].constraint,
        splits_at_spaces(options.utility, options.tokenize),
    )
    # The mean total over the runs, as one row of weights.
    mean_weights = np.array([log_weights]) - np.log(len(references))
    warnings = {
        "unusable_weights": weighted and weights_are_unusable(mean_weights),
        "unspaced_script": on_words and is_unspaced([ranked[0][0]]),
        "hidden_tokens": any("hidden_tokens" in sample.warnings for sample in samples),
    }
    codes = [code for code, applies in warnings.items() if applies]
    return Decision(line, *ranked[0], top, sum(not h.finished for h in hypotheses), codes)
