"""The options of the text-level calls. The command makes its flags from these fields."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable
from typing import Any, Self

from cpsbs_jax.cps.weights import MAX_K

MAX_TOKENS = 4096
MAX_REPEATS = 1_000_000


def option(
    default: Any,
    kind: type,
    description: str,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
) -> Any:
    """A field of this `kind`, within the bounds. None is allowed where it is the default."""
    bounds = {"at least": least, "above": above, "at most": most}
    bounds = {word: bound for word, bound in bounds.items() if bound is not None}
    metadata = {"kind": kind, "description": description, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Checked:
    """Fields made by `option`, each checked on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), field.metadata["kind"]
            if kind not in (int, float) or (value is None and field.default is None):
                continue
            bounds = field.metadata["bounds"]
            if not (
                isinstance(value, numbers.Integral if kind is int else numbers.Real)
                and math.isfinite(value)
                and bounds.get("at least", value) <= value <= bounds.get("at most", value)
                and value > bounds.get("above", -math.inf)
            ):
                limits = " and ".join(f"{word} {bound:,}" for word, bound in bounds.items())
                noun = "a whole number" if kind is int else "a finite number"
                raise ValueError(
                    f"{field.name} must be {noun} {limits}".strip() + f"; got {value!r}"
                )
            object.__setattr__(self, field.name, kind(value))

    @classmethod
    def of(cls, given: dict[str, Any], allowed: Iterable[str] | None = None) -> Self:
        """The options from keyword arguments, refusing any name that is not `allowed`."""
        names = list(allowed or cls.names())
        for name in given.keys() - set(names):
            close = "".join(
                f"; did you mean {n}?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise TypeError(f"there is no option {name} here{close}")
        return cls(**given)

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))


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
class Options(ScoreOptions):
    """How to decode. An option that is None is off."""

    k: int = option(10, int, "Sequences that a run returns; greedy returns one.", 1, MAX_K)
    max_new_tokens: int = option(256, int, "A sequence is cut here, and flagged.", 1, MAX_TOKENS)
    seed: int = option(0, int, "With the line and the repeat, fixes a run.", 0, 2**32 - 1)
    stop: str | None = option(None, str, "A sequence also ends on writing this text.")
    weight_temperature: float | None = option(
        None, float, "cpsbs: anneal the weights; towards 0 it is beam search.", 1e-12, 1e6
    )
    keep_mass: float | None = option(
        None, float, "cpsbs: the paper's truncation of the candidates. Biased.", above=0, most=1
    )
    stratify: bool | None = option(
        None, bool, "pivotal: --nostratify gives plain ordered pivotal sampling."
    )
    groups: int | None = option(None, int, "diverse_beam: how many groups; k by default.", 1)
    diversity_penalty: float | None = option(
        None, float, "diverse_beam: the Hamming penalty; 0.5 by default.", 0
    )
    length_penalty: float | None = option(
        None, float, "beam: divide by length to this power.", -8, 8
    )
    wu_length_penalty: float | None = option(
        None, float, "beam: divide by (5 + length)/6 to this power.", -8, 8
    )
    coverage_penalty: float | None = option(None, float, "beam: the weight of coverage.", 0, 1e6)
    length_model: Any = option(None, list, "beam: fit P(length) on these files: SOURCES,TARGETS.")
    future_cost: Any = option(None, str, "beam: a look-ahead heuristic, as module:function.")
    sibling_penalty: float | None = option(
        None, float, "beam: the cost of each sibling rank.", 0, 1e6
    )
    prune_threshold: float | None = option(None, float, "beam: drop what trails by more.", 0)
    prune_mass: float | None = option(
        None, float, "beam: keep the candidates that hold this share.", above=0, most=1
    )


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
