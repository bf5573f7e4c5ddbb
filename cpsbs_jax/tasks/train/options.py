"""The options of training."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Self

from cpsbs_jax.common.checked import Checked, Option, option
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.examples import References, Sources
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.options import (
    ABOVE_ZERO,
    CONSTRAINTS,
    Distribution,
    Resources,
)
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.tasks.spending.budget import Spending
from cpsbs_jax.training.minimum_risk import BASELINES

_OF_DISTRIBUTION = Distribution.options().keys() - CONSTRAINTS
_GRADING = {*GradingOptions.options(), "thought_end"}
_HELD_OUT = {*_OF_DISTRIBUTION, *_GRADING, "k"}
_SAMPLING = {*_HELD_OUT, "method", "patience"}
# The options that each loss uses, of those that some other does not.
_USES = {
    "grpo": {*_SAMPLING, "kl_weight"},
    "minimum_risk": {*_SAMPLING, "repeats", "baseline", "kl_weight"},
    "likelihood": set(),
    "beam_margin": {"k", "margin"},
    "soft_beam": {"k", "soft_temperature"},
    "actor_critic": {
        *_SAMPLING,
        "repeats",
        "critic_warmup",
        "critic_learning_rate",
        "spread_penalty",
    },
}
LOSSES = tuple(_USES)
_OF_ANSWERS = "extract", "normalize", "same_answer"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule(Checked):
    """None of these decides an update."""

    title = "Checkpoints"
    output: str | os.PathLike[str] | None = option(
        None, str, "A new folder for the model and its checkpoints."
    )
    steps: int = option(100, int, "Updates in all.", 1)
    checkpoint_every: int = option(50, int, "Steps between checkpoints.", 1)
    patience: int = option(20, int, "Stop after so many steps in a row with no signal.", 1)
    eval_input: Sources | None = option(None, str, "Held-out sources, scored at each checkpoint.")
    eval_references: References | None = option(None, list, "Their reference files.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learning(Checked):
    title = "Learning"
    loss: str = option("minimum_risk", str, f"One of {', '.join(LOSSES)}.")
    learning_rate: float = option(1e-4, float, "Adam's.", above=0)
    clip_norm: float = option(1.0, float, "A longer gradient is scaled to this length.", above=0)
    batch_size: int = option(4, int, "Inputs in a step, or all of them if there are fewer.", 1)
    kl_weight: float | None = option(
        None, float, "grpo, minimum_risk: a penalty on KL(model‖starting model), per nat.", 0
    )
    baseline: str = option("other_repeats", str, f"minimum_risk: {', '.join(BASELINES)}.")
    margin: float = option(1.0, float, "beam_margin: the lead that is asked for, in nats.", 0)
    soft_temperature: float = option(1.0, float, "soft_beam: towards 0 it is beam search.", 1e-6)
    critic_warmup: int = option(20, int, "actor_critic: first steps, for the critic alone.", 0)
    critic_learning_rate: float = option(1e-3, float, "actor_critic: the critic's.", above=0)
    spread_penalty: float = option(0.01, float, "actor_critic: on the variance of Q.", 0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in LOSSES:
            raise ValueError(f"there is no loss {self.loss!r}; choose from {', '.join(LOSSES)}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(Composed):
    table: TableOptions = group(
        without=[
            "choices_field",
            "letters",
            "gold_as",
            "regex_field",
            "json_schema_field",
            "group_field",
            "cluster_field",
        ]
    )
    schedule: Schedule = group()
    learning: Learning = group()
    grading: GradingOptions = group(
        metric=Option(
            "bleu",
            str,
            "The reward: a metric of a text. With --extract or --normalize, it is exact_match.",
        )
    )
    distribution: Distribution = group(
        without=CONSTRAINTS, temperature=ABOVE_ZERO, max_new_tokens=128, cut="text"
    )
    method: MethodOptions = group(only=["method", "k", "seed"], k=4)
    spending: Spending = group(only=["repeats"], repeats=2)
    resources: Resources = group(only=["memory_gb"])

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        """With the defaults that depend on other options."""
        options = super().of(given)
        if "metric" not in given and any(given.get(name) is not None for name in _OF_ANSWERS):
            options = options.settled(metric="exact_match")
        return options.settled(repeats=1) if options.learning.loss == "grpo" else options

    def __post_init__(self) -> None:
        loss, baseline = self.learning.loss, self.learning.baseline
        # A limit on samples holds where there are none.
        for name in sorted(self.unused - {"max_new_tokens"}):
            if self.given.get(name) is not None:
                users = ", ".join(each for each in LOSSES if name in _USES[each])
                also = ", and with eval_input" * (name in _HELD_OUT)
                raise ValueError(f"the loss {loss} does not use {name}; it goes with {users}{also}")
        if (loss, baseline, self.spending.repeats) == ("minimum_risk", "other_repeats", 1):
            raise ValueError("the other_repeats baseline needs at least 2 repeats")
        if self.schedule.eval_references is not None and self.schedule.eval_input is None:
            raise ValueError("eval_references needs eval_input")

    @property
    def unused_by_loss(self) -> set[str]:
        return set().union(*_USES.values()) - _USES[self.learning.loss]

    @property
    def unused(self) -> set[str]:
        """The options that neither the loss nor the held-out score would obey."""
        return self.unused_by_loss - (set() if self.schedule.eval_input is None else _HELD_OUT)
