"""For each input, the sample with the best weighted sum of several models' scores."""

import dataclasses
from typing import Any

from cpsbs_jax.backends.loading import DEFAULT_MODEL, load
from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import output, writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import OutputFlags
from cpsbs_jax.cli.run import Run, model_notes
from cpsbs_jax.options import ScoreOptions
from cpsbs_jax.records.kinds import Rescored
from cpsbs_jax.tasks.mbr import by_line, ids_of
from cpsbs_jax.tasks.rescore import Rescoring, Scorer


@dataclasses.dataclass(frozen=True)
class ScorerFlags(Checked):
    samples: str | None = option(None, str, "The candidates: a file from `cpsbs sample`.")
    encoding: str = option("utf-8", str, "Its encoding.")
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    model: str = option(DEFAULT_MODEL, str, "Gives log p(text | source).")
    prefix: str | None = option(None, str, "Its prefix.")
    weight: float = option(1.0, float, "Its weight.")
    chat: bool = option(False, bool, "Wrap each source in its chat template.")
    revision: str | None = option(None, str, "Its branch, tag or commit on the hub.")
    language: str | None = option(None, str, "Its language, or its target tag.")
    source_language: str | None = option(None, str, "Its source tag.")
    control_tokens: str | None = option(None, str, "As for `cpsbs sample`: prefix or input.")
    reverse_model: str | None = option(None, str, "Gives log p(source | text).")
    reverse_prefix: str = option("", str, "Its prefix.")
    reverse_weight: float = option(1.0, float, "Its weight.")
    language_model: str | None = option(None, str, "A decoder-only model. Gives log p(text).")
    language_weight: float = option(1.0, float, "Its weight.")
    backend: str = option("auto", str, "For every model: flax, transformers or auto.")
    model_shards: int = option(1, int, "Split each Flax model over this many devices.", 1)
    batch_size: int | None = option(None, int, "Texts at a time.", 1)
    memory_gb: float | None = option(None, float, "For each model; by default, 80%.", above=0)


FLAGS = ScorerFlags, OutputFlags, TextFlags


def run(own: ScorerFlags, out: OutputFlags, text: TextFlags) -> None:
    if not own.samples:
        raise ValueError("--samples is required")
    this, best = Run("rescore", out, text.text_output), BestText(text, out.output)
    samples = this.saved_samples(own.samples, own.encoding)
    # The sources are read as the run that sampled them read them.
    sampled = output.notes_of(own.samples) | (output.stored_notes(out.output) if out.resume else {})
    forward: dict[str, Any] = {name: sampled.get(name) for name in ("date", "audio_folder")}
    names = "prefix", "chat", "revision", "language", "source_language", "control_tokens"
    forward |= {name: getattr(own, name) for name in names}
    forward["chat"] = own.chat or any(sample.messages for sample in samples)
    terms: list[tuple[str | None, dict[str, Any], float, str]] = [
        (own.model, forward, own.weight, "forward"),
        (own.reverse_model, {"prefix": own.reverse_prefix}, own.reverse_weight, "reverse"),
        (own.language_model, {"prefix": ""}, own.language_weight, "language"),
    ]
    backend: dict[str, Any] = {"backend": own.backend, "model_shards": own.model_shards}
    scorers = [
        Scorer(load(name, **how, **backend), weight, direction)
        for name, how, weight, direction in terms
        if name
    ]
    for scorer in scorers:
        this.uses(scorer.model)
        this.notes |= model_notes(scorer.model)
    this.has(own)
    del this.settings["samples"], this.settings["encoding"], this.settings["revision"]
    this.settings["backend"] = ",".join(dict.fromkeys(s.model.backend for s in scorers))
    this.settings["revisions"] = [scorer.model.fingerprint for scorer in scorers]
    this.depends_on_samples("samples", samples)
    this.corrections.append("the saved tokens are scored, where the tokenizer is the same")
    lines, sizes = (
        by_line(samples),
        ScoreOptions(batch_size=own.batch_size, memory_gb=own.memory_gb),
    )
    this.ids = ids_of(lines)
    job, numbers = Rescoring(lines, scorers, own.top, sizes), [line[0].line for line in lines]
    writing.write(this, job, Rescored, numbers, best.add, table=best.leaves_room_for_table)
    best.write()
