"""From samples to the output with the least Bayes risk."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.example import Example, have_references
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.options import TRUNCATIONS
from cpsbs_jax.estimators.weighted import weights_are_unusable
from cpsbs_jax.grading.metrics import SACREBLEU_METRICS, Metric, text_metric, tokenizer_for
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.grading.utilities import expected_utilities
from cpsbs_jax.records.jsonl import Stored
from cpsbs_jax.records.kinds import Decision, Sample, together
from cpsbs_jax.records.notes import Notes
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.records.store import OutputOptions
from cpsbs_jax.tasks.job import Job, with_defaults_as_begun
from cpsbs_jax.tasks.sample import SampleOptions, Sampling
from cpsbs_jax.text.scripts import bleu_tokenizer

# The search for more candidates holds its memory beside the sampler's, so its batch is small.
_SEARCH_BATCH = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChoiceOptions(Checked):
    title = "The choice"
    utility: str | Metric = option(
        "chrf", str, "chrf, bleu, wer, f1, or your own as module:function."
    )
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    aggregate: bool = option(
        False, bool, "chrf, bleu: score against the mean n-gram counts. Linear time, and biased."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MbrOptions(Composed):
    table: TableOptions = group()
    choice: ChoiceOptions = group()
    grading: GradingOptions = group(only=["tokenize"])
    output: OutputOptions = group()

    def __post_init__(self) -> None:
        # A mistake is refused before the model loads.
        text_metric(self.choice.utility, self.grading.tokenize or "13a")
        if self.choice.aggregate and self.choice.utility not in SACREBLEU_METRICS:
            raise ValueError("aggregate needs the utility chrf or bleu, whose n-grams it adds up")


class Deciding(Job[Decision]):
    """A beam search of `search_width` gives more candidates, which are never pseudo-references."""

    command, kind = "mbr", Decision
    options: MbrOptions

    def __init__(
        self,
        candidates: Saved | Sampling,
        pseudo_references: Stored[Sample] | None,
        options: MbrOptions,
        search_width: int | None = None,
        cut: str | None = None,
    ):
        """`cut` overrides what the samples say of outputs that were cut."""
        self.options, self.output = with_defaults_as_begun(options, options.output), options.output
        self._candidates, self._cut, self._pools, self._search = candidates, cut, None, None
        self.examples, self.warnings = candidates.examples, list(candidates.warnings)
        self._tokenize = self.options.grading.tokenize or tokenizer_for(self.examples)
        if isinstance(candidates, Saved):
            self.saved = candidates
        else:
            self.system = candidates.system
        if search_width and isinstance(candidates, Sampling):
            searching = _search_options(candidates.options, search_width)
            self._search = Sampling(candidates.system.model, self.examples, searching)
        if pseudo_references is not None:
            self._pools = Saved(pseudo_references, options.table.encoding)
            self.warnings += self._pools.warnings
            sources = {example.line: example.text for example in self._pools.examples}
            for each in self.examples:
                source = (
                    self.system.model.source_text(each.prompt or "") if self.system else each.text
                )
                if sources.get(each.line) != source:
                    where = f"no line {each.line} with the same source"
                    raise ValueError(f"the pseudo-references have {where}")

    @property
    def model_rows(self) -> int:
        return super().model_rows + (self._search.model_rows if self._search else 0)

    def describe(self, notes: Notes) -> None:
        if isinstance(self._candidates, Sampling):
            self._candidates.describe(notes)
        else:
            notes.has_saved(self._candidates, by_line=True)
            notes.settings["cut"] = self._cut
        notes.has_options(self.options)
        notes.settings["beam_candidates"] = self._search and self._search.options.method.k
        if self.examples and have_references(self.examples):
            notes.has_references(self.examples)
        notes.has_saved(self._pools, "pseudo_references")
        notes.has_signatures([self.options.choice.utility], self._tokenize, [])

    def records(self, skip: int = 0) -> Iterator[list[Decision]]:
        examples, candidates = self.examples[skip:], self._candidates
        if isinstance(candidates, Saved):
            lines: Iterable[list[Sample]] = map(candidates.of, examples)
        else:
            lines = _each_line(candidates.records(skip))
        searches = _each_line(self._search.records(skip)) if self._search else itertools.repeat([])
        for example, samples, searched in zip(examples, lines, searches, strict=False):
            references = self._pools.of(example) if self._pools else samples
            decision = decide(example, [*samples, *searched], references, self.options, self._cut)
            decision = dataclasses.replace(
                decision,
                source=example.text or None,
                in_thought=example.in_thought or None,
                thought_end=example.thought_end,
            )
            if example.golds:  # with all that a corpus score needs
                decision = dataclasses.replace(
                    decision,
                    references=example.golds,
                    tokenize=self._tokenize,
                    group=example.group,
                    cluster=example.cluster,
                    prompt_sha256=example.prompt_sha256,
                )
            yield [decision]


def _each_line(parts: Iterable[Iterable[Sample]]) -> Iterator[list[Sample]]:
    every = itertools.chain.from_iterable(parts)
    return (list(group) for _, group in itertools.groupby(every, lambda sample: sample.line))


def _search_options(sampling: SampleOptions, width: int) -> SampleOptions:
    """Length-normalised beam search with no truncation, under the same limits and processors."""
    left_out = ("temperature", *TRUNCATIONS)
    distribution = sampling.distribution.values().items()
    kept = {name: value for name, value in distribution if name not in left_out}
    batch_size = min(sampling.resources.batch_size or _SEARCH_BATCH, _SEARCH_BATCH)
    sizes = {"batch_size": batch_size, "memory_gb": sampling.resources.memory_gb}
    search = SampleOptions.of({"method": "beam", "k": width, "length_penalty": 1} | sizes)
    return search.settled(**kept)


def decide(
    example: Example,
    samples: list[Sample],
    references: list[Sample],
    options: MbrOptions,
    cut: str | None,
) -> Decision:
    """The minimum Bayes risk choice for one line. Ties go to the more probable candidate."""
    line, choice = example.line, options.choice
    hypotheses = sorted((h for s in samples for h in s.hypotheses), key=lambda h: -h.log_prob)
    pool = [h for sample in references for h in sample.hypotheses]
    if not hypotheses or not pool:
        codes = ["no_survivor"] if samples[0].constraint else []
        return Decision(line, "", None, [], warnings=codes, id=example.id)
    if len({h.log_weight is None for h in pool}) > 1:
        raise ValueError(f"line {line} mixes the results of a search with weighted samples")
    is_weighted = pool[0].log_weight is not None
    if not is_weighted:
        # A search has no weights: each distinct result counts once, by its probability.
        pool = list({tuple(h.tokens): h for h in pool}.values())
    log_weights = [h.log_prob if h.log_weight is None else h.log_weight for h in pool]
    candidates = list(dict.fromkeys(h.text for h in together(samples, cut).eligible))
    # One that counts as wrong is no text to agree with.
    is_wrong = together(references, cut).cut_rule == "wrong"
    texts = [h.text if h.finished or not is_wrong else "" for h in pool]
    tokenize = options.grading.tokenize or bleu_tokenizer(texts)
    utilities = expected_utilities(
        candidates, texts, log_weights, choice.utility, tokenize, example, choice.aggregate
    )
    ranked = sorted(zip(candidates, utilities.tolist(), strict=True), key=lambda pair: -pair[1])
    top = [{"text": text, "expected_utility": value} for text, value in ranked[: choice.top]]
    # The mean total over the runs, as one row of weights.
    mean_weights = np.array([log_weights]) - np.log(len(references))
    sums_to_one = is_weighted and not references[0].constraint
    warnings = {
        "unusable_weights": sums_to_one and weights_are_unusable(mean_weights),
        "hidden_tokens": any("hidden_tokens" in sample.warnings for sample in samples),
    }
    codes = [code for code, applies in warnings.items() if applies]
    unfinished = sum(not h.finished for h in hypotheses)
    return Decision(line, *ranked[0], top, unfinished, codes, example.id)
