"""The options of the text-level calls. The command makes its flags from these fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.strategies.named import MethodOptions
from cpsbs_jax.text.metrics import Metric

MAX_TOKENS = 4096
MAX_REPEATS = 1_000_000


@dataclasses.dataclass(frozen=True)
class ScoreOptions(Checked):
    """The distribution, and the size of a batch."""

    temperature: float = option(1.0, float, "Divides the logits at each step.", 1e-6, 1e6)
    top_k: int | None = option(None, int, "Keep each step's most probable tokens.", 1)
    top_p: float | None = option(None, float, "Keep each step's nucleus.", above=0, most=1)
    min_p: float | None = option(None, float, "Drop tokens below this share of the best.", 0, 1)
    epsilon: float | None = option(None, float, "Drop tokens less probable than this.", 0, 1)
    batch_size: int | None = option(None, int, "Inputs at a time; by default, from the memory.", 1)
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
class EstimateOptions(Options):
    repeats: int = option(
        20, int, "Independent runs; the error bar comes from them.", 1, MAX_REPEATS
    )
    inclusion_runs: int = option(10, int, "M of the hindsight and frequency estimators.", 1, 10_000)
    target_error: float | None = option(
        None, float, "Aim at a 95% interval of ± this, sized by a pilot of --repeats.", above=0
    )
    max_repeats: int = option(
        1000, int, "The budget of target_error for each input.", 2, MAX_REPEATS
    )
    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")


@dataclasses.dataclass(frozen=True)
class MbrOptions(Checked):
    utility: str | Metric = option("chrf", str, "chrf, bleu, wer, or your own as module:function.")
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")
