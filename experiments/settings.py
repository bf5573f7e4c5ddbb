"""The launcher's flags."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.engines.loading import DEFAULT_MODEL
from cpsbs_jax.engines.options import MAX_TOKENS


@dataclasses.dataclass(frozen=True, kw_only=True)
class Places(Checked):
    """Where things are. They can change between the parts of a run."""

    output: str | None = option(None, str, "The run's folder. A run goes on where it stopped.")
    input: str | None = option(None, str, "Your own sources, in place of --test_set.")
    references: Sequence[str] = option((), list, "Their reference files.")
    encoding: str = option("utf-8", str, "The encoding of those files.")
    redraw: bool = option(False, bool, "Only draw the figure again, from the folder's summary.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Checked):
    """What is measured. `experiments/usage.py` says which flags each experiment takes."""

    experiment: str | None = option(None, str, "Which experiment to run.")
    model: str = option(
        DEFAULT_MODEL,
        str,
        "A hub name, a folder, `tiny` for random weights, or your own as module:function.",
    )
    prefix: str | None = option(None, str, "Text put before each source.")
    test_set: str = option("wmt14", str, "sacrebleu's name for a test set.")
    language_pair: str = option("en-fr", str, "Its language pair.")
    lines: Sequence[str] = option((), list, "Line numbers or ranges such as 1-200; all by default.")
    max_words: int | None = option(None, int, "Leave out lines whose source is longer.", 1)
    methods: Sequence[str] = option((), list, "Methods, or the variants in experiments/lab.py.")
    temperatures: Sequence[float] = option(("1",), list, "The temperatures.")
    ks: Sequence[int] = option(("10",), list, "The sample sizes or beam widths.")
    repeats: int = option(20, int, "Independent runs of each setting.", 1)
    seed: int = option(0, int, "Fixes every run.", 0, 2**31)
    max_new_tokens: int = option(128, int, "A sequence is cut here.", 1, MAX_TOKENS)
    reference_k: int = option(100, int, "rmse: the width of the reference run.", 1)
    reference_repeats: int = option(4, int, "rmse: its repeats.", 2)
    hindsight_max_k: int = option(0, int, "rmse: the largest k of the hindsight estimator.", 0)
    inclusion_runs: Sequence[int] = option(("2",), list, "inclusion, rmse: M.")
    penalties: Sequence[float] = option(("0.5",), list, "diversity: those of diverse_beam.")
    trials: int = option(1000, int, "Experiments on enumerable models: trials of a setting.", 2)
    losses: Sequence[str] = option((), list, "learning, finetune: the losses.")
    warm_steps: int = option(0, int, "learning: steps of likelihood before each loss.", 0)
    steps: int = option(100, int, "learning, finetune, grpo: the steps of a run.", 1)
    seconds: float | None = option(None, float, "finetune: train for so long instead.", above=0)
    learning_rates: Sequence[float] = option((), list, "finetune, soft_beam, grpo: rates to try.")
    soft_temperatures: Sequence[float] = option((), list, "soft_beam: its temperatures to try.")
    epsilons: Sequence[float] = option((), list, "mbr_settings: truncations; 0 is none.")
    held_out: int = option(100, int, "Experiments that train: pairs kept for evaluation.", 1)
    largest_term: int = option(49, int, "grpo: the largest number that is added.", 1, 999)

    def __post_init__(self) -> None:
        super().__post_init__()
        kinds = {"temperatures": float, "penalties": float, "ks": int, "inclusion_runs": int}
        optional = dict.fromkeys(("learning_rates", "soft_temperatures", "epsilons"), float)
        for name, kind in (kinds | optional).items():
            complaint = f"--{name} takes positive numbers, with commas between them"
            try:
                values = tuple(dict.fromkeys(map(kind, getattr(self, name))))
            except ValueError:
                raise ValueError(complaint) from None
            allowed = (value > 0 or (name, value) == ("epsilons", 0) for value in values)
            if not all(allowed) or not (values or name in optional):
                raise ValueError(complaint)
            object.__setattr__(self, name, values)
