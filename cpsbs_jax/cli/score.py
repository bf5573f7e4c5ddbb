"""The log-probability of each target, given its input."""

import dataclasses

from cpsbs_jax.cli import common, output, writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.pipeline.options import Checked, ScoreOptions, option
from cpsbs_jax.pipeline.records import Score
from cpsbs_jax.pipeline.scoring import Scoring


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
    if not own.targets:
        raise ValueError("--targets is required")
    output.check_outputs([out.output], [files.input, own.targets])
    sources, targets = files.read(own.targets)
    hosts.join()
    model = loading.load()
    settings = {"command": "score", "end_token": own.end_token}
    settings |= common.describe_run(model, loading, options, input=sources, targets=targets)
    job = Scoring.of_text(model, sources, targets, options, own.end_token)
    writing.write(job, Score, writing.numbered(sources), out, settings)
