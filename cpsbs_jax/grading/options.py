"""The options that say how an output is judged."""

import dataclasses
from collections.abc import Callable

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.grading.normal_forms import Normalize


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetricOptions(Checked):
    tokenize: str | None = option(
        None, str, "sacrebleu's tokenizer for BLEU. By default, one that fits the script."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradingOptions(MetricOptions):
    extract: str | None = option(
        None, str, "A regex whose first group, at its last match, is an output's answer."
    )
    normalize: str | Normalize | None = option(
        None, str, "The form of answers: plain (the default), math, squad, lower, none, or yours."
    )
    same_answer: str | Callable[[str, str], bool] | None = option(
        None, str, "module:function, which says whether two answers mean the same."
    )
    workers: int | None = option(
        None, int, "Processes that run your own metric. By default it runs in this one.", 1, 256
    )
    metric_timeout: float | None = option(
        None, float, "The seconds after which such a call is ended.", above=0, most=1e6
    )
