"""K sequences for each input, with their weights."""

import dataclasses

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.cli.run import Run
from cpsbs_jax.options import SampleOptions
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.strategies.named import METHODS, build_strategies
from cpsbs_jax.tasks.sample import Sampling


@dataclasses.dataclass(frozen=True)
class MethodFlags(Checked):
    method: str = option("cpsbs", str, f"One of {', '.join(METHODS)}, or module:Class.")


FLAGS = InputFlags, OutputFlags, TextFlags, ModelFlags, MethodFlags, SampleOptions, HostFlags


def run(
    files: InputFlags,
    out: OutputFlags,
    text: TextFlags,
    loading: ModelFlags,
    own: MethodFlags,
    options: SampleOptions,
    hosts: HostFlags,
) -> None:
    this, best = Run("sample", out, text.text_output), BestText(text, out.output)
    job, sources = prepare(this, files, loading, own, options, hosts)
    lines = writing.numbered(sources)
    writing.write(this, job, Sample, lines, best.add, table=best.leaves_room_for_table)
    best.write()


def prepare(
    this: Run,
    files: InputFlags,
    loading: ModelFlags,
    own: MethodFlags,
    options: SampleOptions,
    hosts: HostFlags,
) -> tuple[Sampling, list[str]]:
    """The job, and its sources as records show them."""
    build_strategies([own.method], vars(options))  # a mistake is refused before the model loads
    data = this.read(files, chat=loading.chat)
    this.has(own)
    this.calls(method=[own.method])
    model = this.load(loading, files, hosts, data.chat)
    job = Sampling(model, data.sources, own.method, this.decodes(options, model, files.encoding))
    this.hears(model, job.inputs)
    return job, list(map(model.source_text, data.sources))
