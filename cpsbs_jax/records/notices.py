"""The warnings that records carry, summed up so that each kind is said once."""

from collections.abc import Iterable

from cpsbs_jax.common.line_warnings import LineWarnings, input_name, located
from cpsbs_jax.records.by_input import OfInput
from cpsbs_jax.records.words import cut_outputs

WARNINGS = {
    "one_repeat": "one repeat gives no standard error and no interval; raise repeats",
    "uneven_weights": "a few weights dominate or are missing, so the interval is wide; "
    "the method pivotal has even ones",
    "unusable_weights": "the weights are far from summing to 1, so they are unusable; "
    "use the method pivotal",
    "target_missed": "the interval is not within target_error; see max_repeats",
    "assumed_range": "nearly all draws agree and the metric's range is not known, so the interval "
    "assumes one; give metric_range",
    "no_survivor": "no sequence met the constraint; raise k, the budget or max_new_tokens",
    "dead_end": "after some prefixes no token was possible, so their probability is in no output; "
    "see lost_mass",
    "no_answer": "no output has an answer: extract found none, or each was cut",
    "no_texts": "a row of saved samples has no texts, so its value is unknown, and the interval "
    "allows for that",
    "no_score": "a log has no score for some outputs, so their values are unknown, and the "
    "interval allows for that",
    "one_sample": "a log has one sampled output for each row, so there is no interval on these "
    "inputs; that takes a greedy run, several epochs or weighted samples",
    "metric_timeout": "the metric ran out of time or crashed on some outputs, so their values are "
    "unknown, and the interval allows for that",
    "hidden_tokens": "an output has a token that writes nothing, such as <unk>, so its text "
    "lacks what the model meant there",
}


def warning_text(code: str) -> str:
    return WARNINGS.get(code, code.replace("_", " "))


def cut_count(record: OfInput) -> int:
    """How many of a record's sequences the length limit cut."""
    listed = sum(not hypothesis.finished for hypothesis in getattr(record, "hypotheses", ()))
    return getattr(record, "unfinished", listed)


class Notices:
    """Counts what deserves a warning over a whole run's records, of any kind."""

    def __init__(self, records: Iterable[OfInput] = (), is_table: bool = False):
        self._is_table = is_table
        self._unfinished = 0
        self._cut_inputs: dict[str, None] = {}
        self._lines = LineWarnings()
        self._last_run: tuple = ()
        self._dropped_mass = 0.0
        for record in records:
            self.add(record)

    def add(self, record: OfInput) -> None:
        name = input_name(record.line or 0, record.id, self._is_table)
        method = getattr(record, "method", None)
        run = record.line, method, getattr(record, "repeat", None)
        # A run's estimators and metrics all count the same sequences.
        if run != self._last_run and (cut := cut_count(record)):
            self._unfinished += cut
            self._cut_inputs[name] = None
        self._last_run = run
        self._dropped_mass = max(self._dropped_mass, getattr(record, "dropped_mass", None) or 0)
        for message in map(warning_text, getattr(record, "warnings", ())):
            self._lines.add(name, f"{method}: {message}" if method else message)

    def messages(self) -> list[str]:
        messages = []
        if self._unfinished:
            first, *others = self._cut_inputs
            messages.append(located(cut_outputs(self._unfinished), first, len(others)))
        if self._dropped_mass:
            share = f"up to {self._dropped_mass:.2%} of an input's probability"
            messages.append(f"keep_mass dropped {share}, so the weights are biased")
        return messages + self._lines.messages()
