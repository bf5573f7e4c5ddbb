"""For each input, the sample with the highest expected utility (minimum Bayes risk)."""

import dataclasses
import itertools

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import sample, writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags, refuse_unused
from cpsbs_jax.cli.run import Run
from cpsbs_jax.cli.sample import MethodFlags
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.options import MbrOptions, SampleOptions
from cpsbs_jax.records.kinds import Decision
from cpsbs_jax.tasks.mbr import Deciding, by_line, ids_of, match_references, search_options
from cpsbs_jax.text.metrics import text_metric


@dataclasses.dataclass(frozen=True)
class PoolFlags(Checked):
    samples: str | None = option(None, str, "Candidates from `cpsbs sample`, in place of --input.")
    pseudo_references: str | None = option(
        None, str, "Another such file, to take the expectation over."
    )


@dataclasses.dataclass(frozen=True)
class SearchFlags(Checked):
    beam_candidates: int | None = option(
        None, int, "Also choose among a length-normalised beam search of this width.", 1, MAX_K
    )


FLAGS = (
    *(InputFlags, PoolFlags, SearchFlags, OutputFlags, TextFlags, MbrOptions),
    *(ModelFlags, MethodFlags, SampleOptions, HostFlags),
)


def run(
    files: InputFlags,
    pool: PoolFlags,
    beam: SearchFlags,
    out: OutputFlags,
    text: TextFlags,
    deciding: MbrOptions,
    loading: ModelFlags,
    own: MethodFlags,
    options: SampleOptions,
    hosts: HostFlags,
) -> None:
    if bool(files.input) == bool(pool.samples):
        raise ValueError("give either --input, to sample now, or --samples from `cpsbs sample`")
    this, best = Run("mbr", out, text.text_output), BestText(text, out.output)
    text_metric(deciding.utility, deciding.tokenize)  # a mistake is refused before the model loads
    this.has(deciding, beam)
    this.calls(utility=[deciding.utility])
    this.signs([deciding.utility], deciding.tokenize, 1)
    others = None
    if pool.pseudo_references:
        others = this.saved_samples(pool.pseudo_references, files.encoding)
    this.depends_on_samples("pseudo_references", others or [])
    if pool.samples:
        refuse_unused(beam, loading, own, options, hosts)
        saved = by_line(this.saved_samples(pool.samples, files.encoding))
        this.depends_on_samples("samples", itertools.chain(*saved))
        this.ids = ids_of(saved)
        job, lines = Deciding.of_saved(saved, others, deciding), [each[0].line for each in saved]
    else:
        sampling, sources = sample.prepare(this, files, loading, own, options, hosts)
        pools = match_references(enumerate(sources, 1), others)
        search = None
        if width := beam.beam_candidates:
            search = sampling.beside("beam", search_options(sampling.options, width))
        job = Deciding(sampling, pools, deciding, sampling.warnings, search)
        lines = [*writing.numbered(sources)]
    writing.write(this, job, Decision, lines, best.add, table=best.leaves_room_for_table)
    best.write()
