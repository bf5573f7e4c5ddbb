"""For each input, the sample with the highest expected utility (minimum Bayes risk)."""

import dataclasses

from cpsbs_jax.cli.common import EngineFlags, InputFlags, ReferenceFlags
from cpsbs_jax.cli.watching import TextFlags, watch
from cpsbs_jax.common.checked import option
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.records.saved import Saved, SavedOptions
from cpsbs_jax.tasks.mbr import Deciding, MbrOptions
from cpsbs_jax.tasks.sample import SampleOptions, Sampling


@dataclasses.dataclass(frozen=True, kw_only=True)
class MbrFlags(MbrOptions, SampleOptions, SavedOptions):
    pseudo_references: str | None = option(
        None, str, "Another file from `cpsbs sample`, to take the expectation over."
    )
    beam_candidates: int | None = option(
        None, int, "Also choose among a length-normalised beam search of this width.", 1, MAX_K
    )

    lacks = ()


FLAGS = InputFlags, ReferenceFlags, TextFlags, EngineFlags, MbrFlags


def run(
    files: InputFlags, gold: ReferenceFlags, text: TextFlags, engine: EngineFlags, options: MbrFlags
) -> None:
    if bool(files.input) == bool(options.samples) and not options.references_field:
        raise ValueError("give either --input, to sample now, or --samples from `cpsbs sample`")
    examples = files.examples(options, engine.chat, gold.references)
    if options.group_field and not (gold.references or options.references_field):
        raise ValueError("group_field needs references, for the scores of each group")
    candidates: Saved | Sampling
    if options.samples:
        engine.refuse_with_samples()
        options.refuse_with_samples([*SampleOptions.names_for_sampling(), "beam_candidates"])
        candidates = Saved(options.samples, options.encoding)
        candidates.pair_with(examples)
    else:
        candidates = Sampling(engine.model_for(files), examples, options)
    job = Deciding(candidates, options.pseudo_references, options, options.beam_candidates)
    watch(job, text.text_output, sums_up=True, data=files.input, references=gold.references)
