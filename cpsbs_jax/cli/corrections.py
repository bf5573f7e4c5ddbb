"""Where this version's results differ from those of 0.1, for a run that 0.1 began."""

from collections.abc import Sequence

from cpsbs_jax.backends.model import Model, Pair

# Notes without an `edition` are of the first.
EDITION = 2


def of_model(model: Model) -> list[str]:
    found = []
    if model.backend == "flax" and model.checkpoint and model.checkpoint.read_otherwise_by_0_1:
        found.append("the checkpoint is read as transformers reads it")
    template = model.tokenizer.template
    if model.chat and any(word in template.source for word in ("documents", "tojson")):
        found.append("the chat template is rendered as transformers renders it")
    if model.chat and template.prints_date:
        found.append("the chat template's date is fixed")
    return found


def of_decoding(model: Model, stops: Sequence[str]) -> list[str]:
    found, drops_space = [], model.tokenizer.drops_first_space
    if drops_space and model.continues_prompt:
        found.append("a text keeps its first space")
    if any(stop in model.tokenizer.pieces.controls for stop in stops):
        found.append("a control token stops a sequence")
    if not model.first_space_counts and any(stop.startswith(" ") for stop in stops):
        found.append("a stop string does not match the space before a text")
    if len(stops) > 1:
        found.append("every stop string counts")
    return found


def of_pairs(model: Model, targets: Sequence[str], pairs: Sequence[Pair], end: bool) -> list[str]:
    ends = list(model.eos_ids[:1]) * end
    for target, (source, ids) in zip(targets, pairs, strict=True):
        if source and ids != model.tokenizer.encode(target, framed=False) + ends:
            return ["a target is tokenised as the model would write it"]
    return []


def message(place: str, corrections: Sequence[str]) -> str:
    changes = "; ".join(corrections)
    return f"version 0.1 began this run, and results are corrected from {place} on: {changes}"
