"""For each input, the sample with the highest expected utility (minimum Bayes risk)."""

import dataclasses

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.common.checked import Checked, option
from cpsbs_jax.common.composed import refuse_with_samples
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.records.saved import Saved
from cpsbs_jax.tasks.mbr import Deciding, MbrOptions
from cpsbs_jax.tasks.sample import SampleOptions, Sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class CandidateFlags(Checked):
    title = "The choice"
    samples: str | None = option(
        None, str, "In place of a model: a file from `cpsbs sample`, or JSON Lines with texts."
    )
    pseudo_references: str | None = option(
        None, str, "Another file from `cpsbs sample`, to take the expectation over."
    )
    beam_candidates: int | None = option(
        None, int, "Also choose among a length-normalised beam search of this width.", 1, MAX_K
    )


EXAMPLE = "cpsbs mbr --input=examples/demo.en --k=16 --temperature=0.7"
COMMON = "input", "samples", "model", "k", "temperature", "utility", "text_output"
FLAGS = (
    InputFlags,
    ReferenceFlags,
    EngineFlags,
    CandidateFlags,
    MbrOptions,
    SampleOptions,
    TextFlags,
)


def run(
    files: InputFlags,
    gold: ReferenceFlags,
    engine: EngineFlags,
    pools: CandidateFlags,
    options: MbrOptions,
    sampling: SampleOptions,
    text: TextFlags,
) -> None:
    table = options.table
    if bool(files.input) == bool(pools.samples) and not table.references_field:
        raise ValueError("give either --input, to sample now, or --samples from `cpsbs sample`")
    examples = files.examples(table, engine.chat, gold.references)
    if table.group_field and not (gold.references or table.references_field):
        raise ValueError("group_field needs references, for the scores of each group")
    if table.cluster_field and not (gold.references or table.references_field):
        raise ValueError("cluster_field needs references, for the interval of the corpus scores")
    candidates: Saved | Sampling
    if pools.samples:
        refuse_with_samples(engine, engine.options())
        refuse_with_samples(sampling, sampling.options().keys() - options.options() - {"cut"})
        refuse_with_samples(pools, ["beam_candidates"])
        candidates = Saved(pools.samples, table.encoding)
        candidates.pair_with(examples, table)
    else:
        candidates = Sampling(engine.model_for(files), examples, sampling)
    cut = sampling.distribution.cut
    job = Deciding(candidates, pools.pseudo_references, options, pools.beam_candidates, cut)
    watch(job, text.text_output, sums_up=True, data=files.input, references=gold.references)
