"""Plain words for metrics, figures and settings, for the page, the terminal and notebooks."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

HERE, ELSEWHERE = "on these inputs", "on others like them"

# A metric's name in a sentence, and what it means.
_METRICS = {
    "correct": ("chance of a right answer", "How often one sampled output has a right answer."),
    "majority_correct": (
        "share of inputs whose likeliest answer is right",
        "The usual accuracy, if the model always gave its most probable answer.",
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
    "biased": "The estimate is a little off on average, though more sampling brings it closer.",
    "unseen": "The probability of all the outputs that were not found.",
    "gold answer": "An answer that counts as right. A | stands between several.",
    "likeliest answer": "The most probable answer that was found. The mark of right or wrong under "
    "the row's number is for this answer.",
    "reference": "An output that is known to be good. A | stands between several.",
    " says": "That run's likeliest answer or chosen output.",
    "best output": "The likeliest one, or that with a search's highest score. Open the row to see "
    "the others.",
    "weight": "The share of the model's probability that an output stands for: its own, and that "
    "of similar outputs that were not drawn.",
    "log p": "The natural logarithm of an output's probability. Closer to 0 is more likely.",
    "expected utility": "How similar the chosen output is, on average, to the model's samples.",
}

_COMMANDS = {
    "sample": "drew distinct outputs for each input",
    "score": "worked out the probability of a given output for each input",
    "estimate": "estimated the average of a metric over all the outputs that the model could give",
    "answers": "estimated how likely each answer is, for each input",
    "mbr": "chose for each input the output that agrees best with the model's samples",
    "rescore": "ranked saved outputs by their probability under one or more models",
}
_SETTINGS = {
    "data": "data set",
    "references": "reference files",
    "samples": "saved samples",
    "model": "model",
    "served_model": "served as",
    "backend": "software that ran the model",
    "revision": "model's revision",
    "prefix": "text before each input",
    "references_field": "gold answers' field",
    "temperature": "temperature (below 1 favours likely outputs)",
    "max_new_tokens": "most tokens in an output (max_new_tokens)",
    "cut": "an output that is cut at that limit",
    "budget": "most outputs drawn for an input",
    "corpus_error": "error asked for in the main figure (±)",
    "k": "outputs in a set",
    "repeats": "independent sets for an input",
    "method": "name of the sampling algorithm",
    "metric": "graded by",
    "pass_at": "tries (k) for pass@k",
    "majority_at": "voters (k) for maj@k",
    "chat": "chat template",
    "regex": "constraint (regex)",
    "choices": "constraint (choices)",
    "json_schema": "constraint (JSON schema)",
    "stop": "stop strings",
    "top_k": "truncation (top-k)",
    "top_p": "truncation (top-p)",
    "min_p": "truncation (min-p)",
    "epsilon": "truncation (epsilon)",
    "seed": "random seed",
}
_VALUES = {
    ("cut", "text"): "is graded as it stands",
    ("cut", "wrong"): "counts as wrong",
    ("data", "-"): "standard input",
    ("metric", "exact_match"): "exact_match (by default, case and spacing do not count)",
}
# These decide no figure, or another setting that is shown says the same.
_NOT_SHOWN = ("command", "batch_size", "memory_gb", "model_shards", "server", "concurrency")
_NOT_SHOWN_IF = {
    "dtype": "float32",
    "precision": "highest",
    "inclusion_runs": 10,
    "max_repeats": 1000,
    "estimator": "ht",
    "top": 1,
    "tokenize": "13a",
    "encoding": "utf-8",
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
    own = f"expected {metric}", "The average of this run's own metric over the sampled outputs."
    return (_OF_CHOICES if of_choices else _METRICS).get(metric, own)


def better_sign(metric: str) -> int | None:
    """1 if a higher value is better, and −1 if a lower is. A user's own metric may be either."""
    if metric in _LOWER_IS_BETTER:
        return -1
    is_known = metric in _METRICS or metric.startswith(("pass@", "maj@"))
    return 1 if is_known and metric not in _NO_BETTER_SIDE else None


def number(value: Any) -> str:
    """Rounded once, to what a reader can use."""
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(number, value)) + "]"
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    size = abs(value)
    return format(
        value, ".2f" if size >= 1 else ".3f" if size >= 0.1 else ".4f" if size >= 1e-3 else ".1e"
    )


def span(interval: Sequence[Any] | None) -> str:
    return f"{number(interval[0])} to {number(interval[1])}" if interval else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def cut_outputs(count: int) -> str:
    were = "was" if count == 1 else "were"
    return f"{counted(count, 'sequence')} {were} cut at the limit of max_new_tokens"


def purpose(notes: Mapping[str, Any]) -> str:
    command = notes.get("settings", {}).get("command")
    return f"The command cpsbs {command} {_COMMANDS[command]}." if command in _COMMANDS else ""


def what_was_run(notes: Mapping[str, Any]) -> dict[str, str]:
    """Every setting that can change a result, by its name in words."""
    every = {**notes.get("sampled", {}), **notes.get("files", {}), **notes.get("table", {})}
    every |= {name: own for name, own in notes.get("settings", {}).items() if own is not None}
    if every.get("budget"):  # it chose these two
        every |= {"k": None, "repeats": None}
    shown = {}
    for name in [*_SETTINGS, *(name for name in every if name not in _SETTINGS)]:
        value = every.get(name)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        is_off = value is None or value is False or value in ("", [], {})
        is_hidden = (
            name in _NOT_SHOWN or name.endswith("_sha256") or _NOT_SHOWN_IF.get(name) == value
        )
        if not is_off and not is_hidden:
            shown[_SETTINGS.get(name, name.replace("_", " "))] = _as_text(name, value)
    return shown


def _as_text(name: str, value: object) -> str:
    if value is True:
        return "yes"
    if isinstance(value, list) and name not in ("stop", "choices", "shots"):
        return ", ".join(map(str, value))
    if isinstance(value, str) and name != "stop":
        is_hash = name == "revision" and value.isalnum()
        return value[:12] if is_hash else _VALUES.get((name, value), value)
    return json.dumps(value, ensure_ascii=False)
