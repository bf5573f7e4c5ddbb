"""K sequences for each input, with their weights."""

import dataclasses

from cpsbs_jax.cli import common, output, writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.pipeline.methods import METHODS, build_strategies
from cpsbs_jax.pipeline.options import Checked, SampleOptions, option
from cpsbs_jax.pipeline.records import Sample
from cpsbs_jax.pipeline.sampling import Sampling


@dataclasses.dataclass(frozen=True)
class MethodFlags(Checked):
    method: str = option("cpsbs", str, f"One of {', '.join(METHODS)}.")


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
    output.check_outputs(
        [out.output, text.text_output], [files.input, *(options.length_model or ())]
    )
    build_strategies([own.method], options)  # a mistake is refused before the model loads
    (sources,), best = files.read(), BestText(text, out.output)
    hosts.join()
    model = loading.load()
    options = common.for_library(options, model, files.encoding)
    settings = {"command": "sample", "method": own.method}
    settings |= common.describe_run(model, loading, options, input=sources)
    job, lines = Sampling(model, sources, own.method, options), writing.numbered(sources)
    writing.write(job, Sample, lines, out, settings, best.add, table=best.leaves_room_for_table)
    best.write()
