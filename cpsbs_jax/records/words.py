"""Plain words for metrics and figures, for the page, the terminal and notebooks."""

import math
from collections.abc import Callable, Sequence

from cpsbs_jax.records.kinds import Figure
from cpsbs_jax.records.run_in_words import what_was_run as what_was_run

HERE, ELSEWHERE = "on these inputs", "on others like them"
UNBOUNDED = "unbounded"
SAME_AS_CORRECT = "pass@1"  # records have it, and no table shows it

# A metric's name in a sentence, and what it means.
_METRICS = {
    "correct": ("chance of a right answer", "How often one sampled output has a right answer."),
    "majority_correct": (
        "share of inputs whose likeliest answer is right",
        "The usual accuracy, if the model always gave its most probable answer.",
    ),
    "acc_norm": (
        "accuracy with lengths allowed for",
        "The share of inputs where the option with the highest log p for each character is right.",
    ),
    "exact_match": ("chance of an exact match", "How often a sampled answer is a gold answer."),
    "contains": ("chance of containing a gold answer", "As whole words, anywhere in the answer."),
    "f1": ("expected F1", "The overlap in words with the best gold answer, from 0 to 1."),
    "bleu": ("expected BLEU", "A sampled output's overlap in words with the reference, 0 to 100."),
    "chrf": (
        "expected chrF",
        "A sampled output's overlap in letters with the reference, 0 to 100.",
    ),
    "wer": (
        "expected word error rate",
        "Wrong words for each word of the reference. Lower is better.",
    ),
    "pooled_wer": ("pooled word error rate", "All wrong words over all words. Lower is better."),
    "entropy": ("entropy", "How varied the outputs are, in nats. It is 0 if there is only one."),
    "length": ("expected length", "The tokens in a sampled output."),
    "kl": ("KL divergence", "How far the outputs are from those of the second model, in nats."),
    "probability": ("chance of meeting the constraint", "For an output that is sampled freely."),
}
_OF_CHOICES = {
    "bleu": ("corpus BLEU", "The chosen outputs' overlap in words with the references, 0 to 100."),
    "chrf": (
        "corpus chrF",
        "The chosen outputs' overlap in letters with the references, 0 to 100.",
    ),
}
_LOWER_IS_BETTER = ("wer", "pooled_wer")
_NO_BETTER_SIDE = ("entropy", "length", "kl", "probability")

TERMS = {
    "95% interval": "A range that holds the true value about 19 times in 20. Outputs are drawn at "
    "random, so each figure is an estimate. An interval can begin at its estimate, as the outputs "
    "that were found count exactly, and the others can only add to them.",
    HERE: "The interval for exactly these inputs. It allows only for the luck of the sampling, "
    "and more sampling narrows it.",
    ELSEWHERE: "The interval for other inputs of the same kind. It also allows for the luck of "
    "which inputs were chosen, and only more inputs narrow it.",
    "gap": "The first run's figure minus the other's. It is clear if its interval excludes 0.",
    "margin": "How much worse than the first run another may be, and still pass.",
    "cluster": "Inputs that have the same prompt, or something else in common, such as a passage.",
    "total variation": "The share of the probability that moved to other outputs. No metric that "
    "runs from 0 to 1 can have a larger gap.",
    "biased": "The estimate is a little off on average, though more sampling brings it closer.",
    "at least, at most": "An interval with one end. Some outputs have no known value, as they "
    "were cut or not graded, and the metric has no known limit on the other side.",
    "unseen": "The probability of all the outputs that were not found.",
    "gold answer": "An answer that counts as right. A | stands between several.",
    "likeliest answer": "The most probable answer that was found. The mark of right or wrong under "
    "the row's name is for this answer.",
    "reference": "An output that is known to be good. A | stands between several.",
    " says": "That run's likeliest answer or chosen output.",
    "best output": "The likeliest one, or that with a search's highest score. Open the row to see "
    "the others.",
    "weight": "The share of the model's probability that an output stands for: its own, and that "
    "of similar outputs that were not drawn.",
    "log p": "The natural logarithm of an output's probability. Closer to 0 is more likely.",
    "expected utility": "How similar the chosen output is, on average, to the model's samples.",
}


def metric_name(metric: str, of_choices: bool = False) -> str:
    return explained(metric, of_choices)[0]


def explained(metric: str, of_choices: bool = False) -> tuple[str, str]:
    """A metric's name and meaning. Those `of_choices` score one chosen output for each input."""
    kind, _, k = metric.partition("@")
    if kind == "pass" and k:
        return metric, f"The chance of at least one right answer in {k} tries."
    if kind == "maj" and k:
        return metric, f"The chance that the commonest of {k} sampled answers is right."
    users = f"expected {metric}", "The average of this run's own metric over the sampled outputs."
    return (_OF_CHOICES if of_choices else _METRICS).get(metric, users)


def subject(name: str) -> str:
    """A metric's name at the start of a sentence."""
    return name if "@" in name else f"The {name}"


def is_ours(metric: str | None) -> bool:
    """Whether a metric is built in, and not a user's function."""
    return metric is None or metric in _METRICS or metric.startswith(("pass@", "maj@"))


def better_sign(metric: str) -> int | None:
    """1 if a higher value is better, and −1 if a lower is. A user's own metric may be either."""
    if metric in _LOWER_IS_BETTER:
        return -1
    return 1 if is_ours(metric) and metric not in _NO_BETTER_SIDE else None


def number(value: Figure) -> str:
    """Rounded once, to what a reader can use."""
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(number, value)) + "]"
    if not is_known(value):
        return "-"
    if value == 0:
        return "0"
    size = abs(value)
    return format(
        value, ".2f" if size >= 1 else ".3f" if size >= 0.1 else ".4f" if size >= 1e-3 else ".1e"
    )


def is_known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def span(interval: Sequence[Figure] | None, written: Callable[[float], str] = number) -> str:
    """An interval, either of whose ends may be unknown. A vector has one for each component."""
    if not interval:
        return ""
    low, high = interval
    if isinstance(low, list) or isinstance(high, list):
        size = len(low if isinstance(low, list) else high)
        ends = (end if isinstance(end, list) else [end] * size for end in interval)
        return "[" + ", ".join(span(pair, written) for pair in zip(*ends, strict=True)) + "]"
    if is_known(low) and is_known(high):
        return f"{written(low)} to {written(high)}"
    if is_known(low):
        return f"at least {written(low)}"
    return f"at most {written(high)}" if is_known(high) else UNBOUNDED


def percent(share: float) -> str:
    """Rounded down, so that only all of it is 100%. Weights can sum to more than 1 by chance."""
    if share < 0.001:
        return "less than 0.1%"
    return f"{math.floor(1000 * min(share, 1) + 1e-3) / 10:g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def cut_outputs(count: int) -> str:
    were = "was" if count == 1 else "were"
    return f"{counted(count, 'sequence')} {were} cut at the limit of max_new_tokens"
