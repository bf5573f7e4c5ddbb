"""The options that ask a comparison for a verdict, and the exit status that it gives."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.estimators.intervals.margin import FAIL, PASS, UNDECIDED, Margin
from cpsbs_jax.records import gap_words, words
from cpsbs_jax.records.kinds import Comparison

_STATUSES = {FAIL: 3, UNDECIDED: 4}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerdictOptions(Checked):
    title = "The verdict"
    margin: float | None = option(
        None,
        float,
        "b passes if it is worse than a by less than this, in the first metric's units. "
        "The exit status is 3 for a fail, and 4 if it is undecided.",
        0,
    )
    on_these_inputs: bool = option(
        False, bool, "The verdict is for exactly these inputs, and not for others like them."
    )
    lower_is_better: bool = option(False, bool, "Of the first metric, if that is not known of it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.on_these_inputs and self.margin is None:
            raise ValueError("--on_these_inputs is for a verdict, so it needs --margin")

    def margin_for(self, metric: str, cut: object = None) -> Margin | None:
        """The margin, if there is one, on the metric that decides. Call it before any decoding.

        `cut` is the setting of that name, under which the outputs are graded.
        """
        sign = words.better_sign(metric)
        if self.lower_is_better and sign == 1:
            raise ValueError(f"more of {metric} is better, so --lower_is_better does not fit it")
        if self.lower_is_better and cut == "wrong" and not words.is_ours(metric):
            raise ValueError(
                "--cut=wrong gives a cut output the lowest value, "
                "which --lower_is_better would take for the best"
            )
        if self.margin is None:
            return None
        return Margin(self.margin, self.lower_is_better or sign == -1, self.on_these_inputs)


def exit_status(comparisons: Sequence[Comparison]) -> int:
    """For a command's `run` to return: 3 if any fails, else 4 if any is undecided, else 0."""
    return _STATUSES.get(gap_words.overall(comparisons) or PASS, 0)
