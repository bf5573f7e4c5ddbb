"""The options that say how an output is judged."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.grading.normal_forms import Normalize

# (text, references) -> a number or a vector. It also gets `source` and `row`, if it has such
# parameters. If its first is `texts`, it gets all of an input's, and gives a value for each.
Metric = Callable[..., object]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradingOptions(Checked):
    title = "Grading"
    metric: str | Metric | Sequence[str | Metric] | None = option(
        None,
        list,
        "A list of bleu, chrf, wer, exact_match, contains, f1, entropy, length, kl, probability, "
        "acc_norm, module:function. By default entropy, and bleu if there are references; "
        "under a constraint, probability.",
    )
    metric_range: Sequence[float] | None = option(
        None, list, "LOW,HIGH: what your own metric stays within, which gives bounds."
    )
    tokenize: str | None = option(
        None, str, "sacrebleu's tokenizer for BLEU. By default, one that fits the script."
    )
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric_range is None:
            return
        try:
            low, high = map(float, self.metric_range)
        except (TypeError, ValueError):
            low = high = math.nan
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"metric_range must be LOW,HIGH; got {self.metric_range!r}")
        object.__setattr__(self, "metric_range", (low, high))
