"""For each input, the sample with the highest expected utility (minimum Bayes risk)."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

from cpsbs_jax import storage
from cpsbs_jax.cli import common, output, writing
from cpsbs_jax.cli.best_text import BestText, TextFlags
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags
from cpsbs_jax.cli.sample import MethodFlags
from cpsbs_jax.pipeline import choosing
from cpsbs_jax.pipeline.choosing import MbrOptions
from cpsbs_jax.pipeline.options import Checked, SampleOptions, option
from cpsbs_jax.pipeline.records import Decision, Sample, read_samples, to_line
from cpsbs_jax.pipeline.sampling import Sampling
from cpsbs_jax.text.metrics import text_metric


@dataclasses.dataclass(frozen=True)
class PoolFlags(Checked):
    samples: str | None = option(None, str, "Candidates from `cpsbs sample`, in place of --input.")
    pseudo_references: str | None = option(
        None, str, "Another such file, to take the expectation over."
    )


FLAGS = (
    *(InputFlags, PoolFlags, OutputFlags, TextFlags, MbrOptions),
    *(ModelFlags, MethodFlags, SampleOptions, HostFlags),
)


@dataclasses.dataclass(frozen=True)
class _Deciding:
    candidates: Callable[[int], Iterable[list[Sample]]]
    pools: dict[int, list[Sample]]
    options: MbrOptions
    records_per_input = 1

    def __call__(self, skip: int) -> Iterator[list[Decision]]:
        for samples in self.candidates(skip):
            yield [choosing.decide(samples, self.pools.get(samples[0].line, samples), self.options)]


def run(
    files: InputFlags,
    pool: PoolFlags,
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
    used = [files.input, pool.samples, pool.pseudo_references, *(options.length_model or ())]
    output.check_outputs([out.output, text.text_output], used)
    text_metric(deciding.utility, deciding.tokenize)  # a mistake is refused before the model loads
    best, settings = BestText(text, out.output), {"command": "mbr"} | vars(deciding)
    candidates: Callable[[int], Iterable[list[Sample]]]
    if pool.samples:
        _refuse_unused(loading, own, options, hosts)
        saved = choosing.by_line(read_samples(pool.samples, files.encoding))
        lines = [(samples[0].line, samples[0].source) for samples in saved]
        settings["samples_sha256"] = digest(itertools.chain(*saved))

        def candidates(skip: int) -> list[list[Sample]]:
            return saved[skip:]
    else:
        (sources,) = files.read()
        hosts.join()
        model = loading.load()
        options = common.for_library(options, model, files.encoding)
        settings |= vars(own) | common.describe_run(model, loading, options, input=sources)
        lines, candidates = (
            list(enumerate(sources, 1)),
            Sampling(model, sources, own.method, options),
        )
    others = read_samples(pool.pseudo_references, files.encoding) if pool.pseudo_references else []
    settings["pseudo_references_sha256"] = digest(others)
    pools = choosing.match_references(lines, others) if pool.pseudo_references else {}
    results = {"signatures": common.signatures([deciding.utility], deciding.tokenize, 1)}
    job, numbers = _Deciding(candidates, pools, deciding), [line for line, _ in lines]
    writing.write(
        job, Decision, numbers, out, settings, best.add, results.copy, best.leaves_room_for_table
    )
    best.write()


def digest(samples: Iterable[Sample]) -> str:
    return storage.digest(list(map(to_line, samples)))


def _refuse_unused(*groups: Checked) -> None:
    for group in groups:
        for field in dataclasses.fields(group):
            if getattr(group, field.name) != field.default:
                raise ValueError(
                    f"--{field.name} is for sampling, so it does nothing with --samples"
                )
