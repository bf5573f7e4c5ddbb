"""Each input's distribution over answers, the chance of a right one, and pass@k."""

import dataclasses
from collections.abc import Sequence

from cpsbs_jax.checked import Checked, option
from cpsbs_jax.cli import writing
from cpsbs_jax.cli.common import HostFlags, InputFlags, ModelFlags, OutputFlags, refuse_unused
from cpsbs_jax.cli.run import Run
from cpsbs_jax.options import FOR_SAVED_SAMPLES, AnswersOptions
from cpsbs_jax.records.kinds import Answers
from cpsbs_jax.tasks.answer_records import Tally
from cpsbs_jax.tasks.answers import DEFAULT_METRIC, Answering, AnsweringSaved
from cpsbs_jax.tasks.corpus import corpus_means


@dataclasses.dataclass(frozen=True)
class JudgingFlags(Checked):
    references: Sequence[str] = option((), list, "Files of gold answers, with commas between them.")
    metric: str = option(
        DEFAULT_METRIC, str, "What is right: exact_match, contains, or module:function with 0 or 1."
    )
    samples: str | None = option(None, str, "A file from `cpsbs sample`, in place of a model.")


FLAGS = InputFlags, OutputFlags, ModelFlags, JudgingFlags, AnswersOptions, HostFlags


def run(
    files: InputFlags,
    out: OutputFlags,
    loading: ModelFlags,
    own: JudgingFlags,
    options: AnswersOptions,
    hosts: HostFlags,
) -> None:
    this, tally = Run("answers", out), Tally(own.metric, options)
    this.shows_summary = True
    this.settings["metric"] = own.metric
    this.calls(metric=[own.metric])
    job: Answering | AnsweringSaved
    if own.samples:
        refuse_unused(loading, hosts, options, keep=FOR_SAVED_SAMPLES)
        saved, judges = this.read_saved(own.samples, files, own.references)
        this.has(options)
        job, lines = AnsweringSaved(saved, tally, judges), list(saved.sources)
    else:
        data = this.read(files, own.references, loading.chat)
        this.depends_on(references=data.references)
        model = this.load(loading, files, hosts, data.chat)
        job = Answering(model, data, tally, this.decodes(options, model, files.encoding))
        this.hears(model, job.inputs)
        lines = list(writing.numbered(data.sources))
    scored: list[Answers] = []

    def watch(record: Answers) -> None:
        scored.append(dataclasses.replace(record, answers=[], samples=[]))

    writing.write(this, job, Answers, lines, watch, lambda: {"corpus_means": corpus_means(scored)})
