"""The warnings that records carry, summed up so that each kind is said once."""

from collections.abc import Iterable
from typing import Any

from cpsbs_jax.common.line_warnings import LineWarnings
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
    "metric_timeout": "the metric ran out of time on some outputs, which count as its lowest value",
    "hidden_tokens": "an output has a token that writes nothing, such as <unk>, so its text "
    "lacks what the model meant there",
}


class Notices:
    """Counts what deserves a warning over a whole run's records, of any kind."""

    def __init__(self, records: Iterable[object] = ()):
        self._unfinished = 0
        self._lines = LineWarnings()
        self._last_run: tuple = ()
        self._dropped_mass = 0.0
        for record in records:
            self.add(record)

    def add(self, record: Any) -> None:
        method = getattr(record, "method", None)
        run = record.line, method, getattr(record, "repeat", None)
        if run != self._last_run:  # a run's estimators and metrics all count the same sequences
            cut = sum(not h.finished for h in getattr(record, "hypotheses", ()))
            self._unfinished += getattr(record, "unfinished", cut)
        self._last_run = run
        self._dropped_mass = max(self._dropped_mass, getattr(record, "dropped_mass", None) or 0)
        for code in getattr(record, "warnings", ()):
            message = WARNINGS.get(code, code.replace("_", " "))
            self._lines.add(record.line, f"{method}: {message}" if method else message)

    def messages(self) -> list[str]:
        messages = []
        if self._unfinished:
            messages.append(cut_outputs(self._unfinished))
        if self._dropped_mass:
            share = f"up to {self._dropped_mass:.2%} of an input's probability"
            messages.append(f"keep_mass dropped {share}, so the weights are biased")
        return messages + self._lines.messages()
