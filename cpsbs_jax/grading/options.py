"""The options that say how an output is judged."""

import dataclasses

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.grading.answers import Normalize


@dataclasses.dataclass(frozen=True, kw_only=True)
class MetricOptions(Checked):
    tokenize: str = option("13a", str, "sacrebleu's tokenizer for BLEU, such as zh or intl.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradingOptions(MetricOptions):
    extract: str | None = option(
        None, str, "A regex whose first group, at its last match, is an output's answer."
    )
    normalize: str | Normalize | None = option(
        None, str, "The form of answers: squad (the default), lower, none or module:function."
    )
