"""What the text-level calls return: a list of records that also shows itself as a table."""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar, cast

from cpsbs_jax.records import paths, summary, words
from cpsbs_jax.records.by_input import (
    AnyRecord,
    RunNotes,
    by_input,
    comparisons_in,
    is_unfinished,
    refuse_joined,
)
from cpsbs_jax.records.corpus import Corpus
from cpsbs_jax.records.flat import Row, rows_of
from cpsbs_jax.records.jsonl import each_record, notes_of
from cpsbs_jax.records.kinds import Answers, Comparison, Decision, Estimate, Figure

if TYPE_CHECKING:
    import pandas

Record = TypeVar("Record")

_ROWS_SHOWN, _CHARACTERS_SHOWN = 30, 160
_NOT_SHOWN: tuple[str, ...] = (
    "tokens",
    "top",
    "variance",
    "biased",
    "effective_sample_size",
    "unfinished",
)
_NOT_SHOWN += ("rows", "settings", "cluster", "metric_range", "bias", words.SAME_AS_CORRECT)
_NOT_SHOWN += (f"{words.SAME_AS_CORRECT}_interval",)
_HEADINGS = {
    "correct": words.metric_name("correct"),
    "majority": "likeliest answer",
    "majority_probability": "its probability",
    "unseen_mass": "unseen",
    "interval": "95% interval",
    "correct_interval": "95% interval",
    "interval_over_inputs": words.ELSEWHERE,
}


class Results(list[Record]):
    """A list of records. Its `notes` say what was run, as those beside a command's output do."""

    notes: Mapping[str, Any] = MappingProxyType({})

    @property
    def summary(self) -> str:
        """The result in a plain sentence, as at the top of its page."""
        records = cast(list[AnyRecord], self)
        return summary.headline(records, means_shown(records, self.notes), self.notes)

    @property
    def comparisons(self) -> list[Comparison]:
        """Of `versus`: one for each metric, as `compare` gives them."""
        return comparisons_in(self, self.notes)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each record, or for samples a row for each hypothesis. It needs pandas."""
        import pandas

        return pandas.DataFrame([row for record in self for row in rows_of(record)])

    def _repr_html_(self) -> str:
        records = cast(list[AnyRecord], self)
        try:
            means = means_shown(records, self.notes)
            sentences = [summary.headline(records, means, self.notes), *summary.unsettled(means)]
        except ValueError as refusal:  # the rows are still worth seeing
            sentences = [f"There is no summary: {refusal}."]
        opening = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in sentences)
        every = itertools.chain.from_iterable(map(rows_of, self))
        wanted = (row for row in every if row.get("metric") != words.SAME_AS_CORRECT)
        rows = list(map(_with_spans, itertools.islice(wanted, _ROWS_SHOWN + 1)))
        names = dict.fromkeys(
            n for row in rows for n, value in row.items() if value not in (None, [])
        )
        shown = [name for name in names if name not in _NOT_SHOWN]
        head = "".join(f"<th>{html.escape(_HEADINGS.get(name, name))}</th>" for name in shown)
        body = "".join(
            "<tr>" + "".join(f"<td>{_cell(name, row.get(name))}</td>" for name in shown) + "</tr>"
            for row in rows[:_ROWS_SHOWN]
        )
        more = f"<p>The first {_ROWS_SHOWN} rows; see to_pandas().</p>" * (len(rows) > _ROWS_SHOWN)
        # The classes keep a notebook from reading a user's $ signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{opening}'
            f"<table><tr>{head}</tr>{body}</table>{more}</div>"
        )


def corpus_means(estimates: Iterable[Estimate | Answers | Decision]) -> Results[Estimate]:
    """The mean over the non-blank lines, for each method, estimator and metric.

    Args:
        estimates: Records of `estimate`, where `wer` adds `pooled_wer`; or of `answers`, whose
            metrics are `correct`, pass@k, maj@k and `majority_correct`; or of `mbr` with
            references, which give sacrebleu's corpus BLEU and chrF.

    Returns:
        Records whose `line` is None, with the lines' totals and warnings. `interval` is for these
        inputs: Welch's, from Var = Σ Var(line) / lines². A line with no survivor counts in it at
        the metric's whole range. `interval_over_inputs` is for others like them, from the spread
        between the lines, where those with one prompt or one `cluster` count as one.
        If the lines have groups, the means with each `group` follow.

    Raises:
        ValueError: If the records' run did not finish, or an input occurs twice.

    Example:
        >>> (mean,) = corpus_means(estimate(model, sources, references, metric="bleu", budget=64))
    """
    if is_unfinished(getattr(estimates, "notes", {})):
        raise ValueError(f"the run did not finish, so it has no corpus mean; {summary.TO_FINISH}")
    records = list(estimates)
    refuse_joined(records)
    return Results(_means(records))


def means_shown(records: Sequence[AnyRecord], notes: RunNotes) -> list[Estimate]:
    """The corpus means that a reader sees. An unfinished run has none, and joined runs raise."""
    refuse_joined(records)
    if is_unfinished(notes):
        return []
    means = _means(itertools.chain.from_iterable(by_input(records)))
    given = [record for record in records if isinstance(record, Estimate) and record.line is None]
    return [mean for mean in means or given if mean.metric != words.SAME_AS_CORRECT]


def _means(records: Iterable[object]) -> list[Estimate]:
    corpus = Corpus()
    for record in records:
        corpus.add(record)
    return corpus.means()


def read_records(path: paths.Name, encoding: str = "utf-8") -> Results[Any]:
    """The records of a file that a command wrote, as the classes that the calls return.

    Args:
        path: The file, or "-" for standard input.
        encoding: Its encoding.
    """
    records = Results(each_record(path, encoding))
    records.notes = notes_of(path)
    return records


def _with_spans(row: Row) -> Row:
    """The row with each interval's two ends in one cell."""
    joined: Row = {}
    for name, value in row.items():
        if name.endswith("_low"):
            stem = name.removesuffix("_low")
            column = f"{stem}_interval" if stem in row else stem
            joined[column] = None if value is None else words.span([value, row[f"{stem}_high"]])
        elif not name.endswith("_high"):
            joined[name] = value
    return joined


def _cell(name: str, value: Figure) -> str:
    if name == "answers" and value:
        value = [f"{each['answer']} ({each['probability']:.2f})" for each in value[:3]]
    items = value if isinstance(value, list) else [] if value is None else [value]
    text = ", ".join(words.number(item) if isinstance(item, float) else str(item) for item in items)
    return html.escape(text[:_CHARACTERS_SHOWN] + "…" * (len(text) > _CHARACTERS_SHOWN))
