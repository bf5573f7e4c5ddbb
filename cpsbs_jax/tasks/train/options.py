"""The options of training."""

import dataclasses

from cpsbs_jax.common.checked import Checked, Option, option
from cpsbs_jax.common.composed import Composed, group
from cpsbs_jax.data.options import TableOptions
from cpsbs_jax.engines.options import (
    ABOVE_ZERO,
    CONSTRAINTS,
    PROCESSORS,
    TRUNCATIONS,
    Distribution,
    Resources,
)
from cpsbs_jax.grading.options import GradingOptions
from cpsbs_jax.strategies.options import MethodOptions
from cpsbs_jax.tasks.spending.budget import Spending
from cpsbs_jax.training.minimum_risk import BASELINES

LOSSES = ("minimum_risk", "likelihood", "beam_margin", "soft_beam", "actor_critic")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Learning(Checked):
    title = "Learning"
    loss: str = option("minimum_risk", str, f"One of {', '.join(LOSSES)}.")
    learning_rate: float = option(1e-4, float, "Adam's.", above=0)
    clip_norm: float = option(1.0, float, "A longer gradient is scaled to this length.", above=0)
    batch_size: int = option(4, int, "Pairs in a step, or all of them if there are fewer.", 1)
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
    learning: Learning = group()
    grading: GradingOptions = group(
        metric=Option("bleu", str, "The reward: a metric of a text. wer is negated.")
    )
    distribution: Distribution = group(
        without=CONSTRAINTS, temperature=ABOVE_ZERO, max_new_tokens=128, cut="text"
    )
    method: MethodOptions = group(only=["method", "k", "seed"], k=4)
    spending: Spending = group(only=["repeats"], repeats=2)
    resources: Resources = group(only=["memory_gb"])

    def __post_init__(self) -> None:
        loss, baseline = self.learning.loss, self.learning.baseline
        for name in (*PROCESSORS, *TRUNCATIONS):
            if self.given.get(name) is not None and loss not in ("minimum_risk", "actor_critic"):
                raise ValueError(f"{name} is for sampling, and the loss {loss} does not sample")
        if (loss, baseline, self.spending.repeats) == ("minimum_risk", "other_repeats", 1):
            raise ValueError("the other_repeats baseline needs at least 2 repeats")
