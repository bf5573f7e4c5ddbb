"""The log-probability of each target, given its input."""

import dataclasses

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import corrections, writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.cli.run import Run
from cpsbs_jax.options import ScoreOptions
from cpsbs_jax.records.kinds import Score
from cpsbs_jax.tasks.score import Scoring


@dataclasses.dataclass(frozen=True)
class TargetFlags(Checked):
    targets: str | None = option(None, str, "The texts to score, one for each input.")
    end_token: bool = option(True, bool, "Count the end token after a target; or --noend_token.")


FLAGS = InputFlags, TargetFlags, OutputFlags, ModelFlags, ScoreOptions, HostFlags


def run(
    files: InputFlags,
    own: TargetFlags,
    out: OutputFlags,
    loading: ModelFlags,
    options: ScoreOptions,
    hosts: HostFlags,
) -> None:
    if bool(own.targets) == bool(files.references_field):
        raise ValueError("--targets is required, or else a table's --references_field")
    this = Run("score", out)
    data = this.read(files, [own.targets] if own.targets else [], loading.chat)
    sources = data.sources
    targets = [each[0] for each in data.references or ()] if own.targets else data.targets()
    model = this.load(loading, files, hosts, data.chat)
    job = Scoring.of_text(model, sources, targets, options, own.end_token)
    this.settings["end_token"] = own.end_token
    this.has(options)
    this.depends_on(targets=targets)
    this.hears(model, (source for source, _ in job.pairs))
    if out.resume:
        this.corrections += corrections.of_pairs(model, targets, job.pairs, own.end_token)
    writing.write(this, job, Score, writing.numbered(sources))
