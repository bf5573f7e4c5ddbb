"""For each input, the sample with the best weighted sum of several models' scores."""

import dataclasses
import itertools
from collections.abc import Iterator

from cpsbs_jax.cli import output, writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import OutputFlags
from cpsbs_jax.cli.mbr import digest
from cpsbs_jax.pipeline import choosing
from cpsbs_jax.pipeline.choosing import Scorer
from cpsbs_jax.pipeline.model import DEFAULT_MODEL, load
from cpsbs_jax.pipeline.options import Checked, ScoreOptions, option
from cpsbs_jax.pipeline.records import Rescored, Sample, read_samples


@dataclasses.dataclass(frozen=True)
class ScorerFlags(Checked):
    samples: str | None = option(None, str, "The candidates: a file from `cpsbs sample`.")
    encoding: str = option("utf-8", str, "Its encoding.")
    top: int = option(1, int, "How many of the best candidates a record lists.", 1)
    model: str = option(DEFAULT_MODEL, str, "Gives log p(text | source).")
    prefix: str | None = option(None, str, "Its prefix.")
    weight: float = option(1.0, float, "Its weight.")
    reverse_model: str | None = option(None, str, "Gives log p(source | text).")
    reverse_prefix: str = option("", str, "Its prefix.")
    reverse_weight: float = option(1.0, float, "Its weight.")
    language_model: str | None = option(None, str, "A decoder-only model. Gives log p(text).")
    language_weight: float = option(1.0, float, "Its weight.")


FLAGS = ScorerFlags, OutputFlags, TextFlags


@dataclasses.dataclass(frozen=True)
class _Rescoring:
    lines: list[list[Sample]]
    scorers: list[Scorer]
    top: int
    records_per_input = 1

    def __call__(self, skip: int) -> Iterator[list[Rescored]]:
        # Starting from the first line keeps the batches, and so the rounding, of an unbroken run.
        records = choosing.rescored(self.lines, self.scorers, self.top, ScoreOptions())
        return ([record] for record in itertools.islice(records, skip, None))


def run(own: ScorerFlags, out: OutputFlags, text: TextFlags) -> None:
    if not own.samples:
        raise ValueError("--samples is required")
    output.check_outputs([out.output, text.text_output], [own.samples])
    samples, best = read_samples(own.samples, own.encoding), BestText(text, out.output)
    terms = [
        (own.model, own.prefix, own.weight, "forward"),
        (own.reverse_model, own.reverse_prefix, own.reverse_weight, "reverse"),
        (own.language_model, "", own.language_weight, "language"),
    ]
    scorers = [
        Scorer(load(name, prefix=prefix), weight, direction)
        for name, prefix, weight, direction in terms
        if name
    ]
    settings = {"command": "rescore"} | vars(own) | {"samples_sha256": digest(samples)}
    settings["revisions"] = [scorer.model.checkpoint.fingerprint for scorer in scorers]
    del settings["samples"], settings["encoding"]
    job = _Rescoring(choosing.by_line(samples), scorers, own.top)
    lines = [line[0].line for line in job.lines]
    writing.write(job, Rescored, lines, out, settings, best.add, table=best.leaves_room_for_table)
    best.write()
