"""The options of the text-level calls. The command makes its flags from these fields."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.estimators.controls import Features
from cpsbs_jax.estimators.spending import split
from cpsbs_jax.strategies.named import MethodOptions
from cpsbs_jax.text.answers import Normalize
from cpsbs_jax.text.metrics import SACREBLEU_METRICS, Metric

MAX_TOKENS = 32_768
MAX_REPEATS = 1_000_000
MAX_BUDGET = 65_536
ANSWERS_BUDGET = 64
CONSTRAINTS = ("regex", "choices", "json_schema", "potential")
# The options that still mean something when the samples are saved ones.
FOR_SAVED_SAMPLES = ("tokenize", "extract", "normalize", "metric_range", "pass_at")


@dataclasses.dataclass(frozen=True)
class ScoreOptions(Checked):
    """The distribution, and the size of a batch."""

    temperature: float = option(1.0, float, "Divides the logits at each step.", 1e-6, 1e6)
    top_k: int | None = option(None, int, "Keep each step's most probable tokens.", 1)
    top_p: float | None = option(None, float, "Keep each step's nucleus.", above=0, most=1)
    min_p: float | None = option(None, float, "Drop tokens below this share of the best.", 0, 1)
    epsilon: float | None = option(None, float, "Drop tokens less probable than this.", 0, 1)
    batch_size: int | None = option(
        None, int, "The most inputs at a time; by default, what fits.", 1
    )
    memory_gb: float | None = option(
        None, float, "The memory for each device; by default, 80% of what it has.", above=0
    )


@dataclasses.dataclass(frozen=True)
class Options(MethodOptions, ScoreOptions):
    """How to decode. An option that is None is off."""

    k: int = option(10, int, "Sequences that a run returns; greedy returns one.", 1, MAX_K)
    max_new_tokens: int = option(256, int, "A sequence is cut here, and flagged.", 1, MAX_TOKENS)
    seed: int = option(0, int, "With the line and the repeat, fixes a run.", 0, 2**32 - 1)
    stop: str | Sequence[str] | None = option(
        None, tuple, "A sequence also ends on writing this text. May be repeated."
    )
    # Two file names in a command, and then the LengthModel that was fitted on them.
    length_model: Any = option(None, list, "beam: fit P(length) on these files: SOURCES,TARGETS.")
    regex: str | None = option(None, str, "Condition on the whole text matching this.")
    choices: Sequence[str] | None = option(None, list, "Condition on the text being one of these.")
    # A file's name, or in Python also the schema itself.
    json_schema: Any = option(None, str, "Condition on the text being JSON of this file's schema.")
    potential: Any = option(
        None, str, "module:function, which gives log φ. The target is p(y)·φ(y)/Z."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        patterns = [name for name in CONSTRAINTS[:3] if getattr(self, name) is not None]
        if len(patterns) > 1:
            raise ValueError(f"give one of {' and '.join(patterns)}, not both")

    @property
    def constraint(self) -> str | None:
        """The kinds of constraint that are given, with commas between them."""
        return ",".join(name for name in CONSTRAINTS if getattr(self, name) is not None) or None

    @property
    def stops(self) -> tuple[str, ...]:
        several = isinstance(self.stop, list | tuple)
        stops: tuple = () if self.stop is None else tuple(self.stop) if several else (self.stop,)
        if not all(isinstance(stop, str) for stop in stops):
            raise ValueError(f"stop must be a string or a list of strings; got {self.stop!r}")
        return stops


@dataclasses.dataclass(frozen=True)
class SampleOptions(Options):
    repeats: int = option(1, int, "Independent runs for each input.", 1, MAX_REPEATS)


@dataclasses.dataclass(frozen=True)
class MetricOptions(Checked):
    """How an output is judged."""

    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")
    extract: str | None = option(
        None, str, "A regex whose first group, at its last match, is an output's answer."
    )
    normalize: str | Normalize | None = option(
        None, str, "The form of answers: squad (the default), lower, none or module:function."
    )


@dataclasses.dataclass(frozen=True)
class AnswersOptions(MetricOptions, Options):
    budget: int = option(
        ANSWERS_BUDGET, int, "Sequences' worth of steps to spend on each input.", 2, MAX_BUDGET
    )
    repeats: int = option(1, int, "Runs of --k, in place of a budget.", 1, MAX_BUDGET)
    pass_at: Sequence[int] = option(("1", "10"), list, "Each k of pass@k.")

    excludes: ClassVar = {"budget": ("k", "repeats")}

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.pass_at if isinstance(self.pass_at, Iterable) else [self.pass_at]
        ks = [given] if isinstance(given, str) else list(map(str, given))
        if not all(k.isascii() and k.isdecimal() and 0 < int(k[:20]) <= MAX_REPEATS for k in ks):
            raise ValueError(
                f"pass_at must be whole numbers from 1 to {MAX_REPEATS:,}; got {given!r}"
            )
        object.__setattr__(self, "pass_at", tuple(dict.fromkeys(map(int, ks))))

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        options = super().of(given)
        if not {"k", "repeats"} & given.keys():
            runs = split(options.budget, bool(options.constraint))
            return dataclasses.replace(options, k=runs.width, repeats=runs.runs)
        return options


@dataclasses.dataclass(frozen=True)
class EstimateOptions(MetricOptions, Options):
    budget: int | None = option(
        None,
        int,
        "Sequences' worth of steps for each input. Chooses --k, --repeats and the estimator.",
        2,
        MAX_BUDGET,
    )
    repeats: int = option(
        20, int, "Independent runs; the error bar comes from them.", 1, MAX_REPEATS
    )
    inclusion_runs: int = option(10, int, "M of the hindsight and frequency estimators.", 1, 10_000)
    target_error: float | None = option(
        None, float, "Aim at a 95% interval of ± this, sized by a pilot of --repeats.", above=0
    )
    max_repeats: int = option(
        1000, int, "The most runs that target_error gives an input.", 2, MAX_REPEATS
    )
    features: str | Features | None = option(
        None, str, "With --budget: module:function, your own features for control variates."
    )
    metric_range: Sequence[float] | None = option(
        None, list, "LOW,HIGH: what your own metric stays within, which gives bounds."
    )

    excludes: ClassVar = {"budget": ("k", "repeats")}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.features is not None and (self.budget is None or self.constraint):
            raise ValueError("features needs a budget, and no constraint")
        if self.metric_range is not None:
            try:
                low, high = map(float, self.metric_range)
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low < high < math.inf:
                raise ValueError(f"metric_range must be LOW,HIGH; got {self.metric_range!r}")
            object.__setattr__(self, "metric_range", (low, high))


@dataclasses.dataclass(frozen=True)
class TableOptions(Checked):
    """What makes an input from a table's row, and what is put before every input."""

    input_field: str | None = option(None, str, "The input is a table, and this field its text.")
    template: str | None = option(None, str, "Or text with {field} for each field to put in.")
    references_field: Sequence[str] | None = option(
        None, list, "The fields with gold answers: each a text, a number or a list."
    )
    id_field: str | None = option(None, str, "The field that records carry as id.")
    system: str | None = option(None, str, "A system message.")
    # A file's name, or in Python also the rows themselves.
    shots: Any = option(None, str, "A table of examples to put first, with the same fields.")

    @property
    def has_fields(self) -> bool:
        names = "input_field", "template", "references_field", "id_field"
        return any(getattr(self, name) is not None for name in names)


@dataclasses.dataclass(frozen=True)
class MbrOptions(Checked):
    utility: str | Metric = option(
        "chrf", str, "chrf, bleu, wer, f1, or your own as module:function."
    )
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")
    aggregate: bool = option(
        False, bool, "chrf, bleu: score against the mean n-gram counts. Linear time, and biased."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.aggregate and self.utility not in SACREBLEU_METRICS:
            raise ValueError("aggregate needs the utility chrf or bleu, whose n-grams it adds up")
