"""Saved samples, lined up with the references that go with them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cpsbs_jax.records.kinds import Id, Sample
from cpsbs_jax.tasks.inputs import References, references_by_line
from cpsbs_jax.tasks.mbr import by_line


class Saved(NamedTuple):
    """The mappings are by line."""

    lines: list[list[Sample]]
    sources: dict[int, str]
    references: dict[int, list[str]]
    ids: dict[int, Id | None]

    @classmethod
    def of(
        cls, samples: Iterable[Sample], references: References | None, ids: Sequence[Id] | None
    ) -> "Saved":
        """`references` and `ids` have an entry for each input of the run that sampled."""
        lines = by_line(samples)
        if not lines:
            raise ValueError("there are no samples")
        first = {own[0].line: own[0] for own in lines}
        for own in lines:
            _check_one_run(own, lines[0][0])
        count = max(first) if references is None or isinstance(references, str) else len(references)
        if count < max(first):
            raise ValueError(
                f"the samples have line {max(first)}, and there are {count} references"
            )
        every = references_by_line(references, count)
        given = dict(enumerate(ids or (), 1))
        for line, sample in first.items():
            if sample.id is not None and str(given.get(line, sample.id)) != str(sample.id):
                raise ValueError(
                    f"row {line} has the id {given[line]}, and its samples {sample.id}"
                )
        return cls(
            lines,
            {line: sample.source for line, sample in first.items()},
            {line: every[line - 1] for line in first},
            {line: given.get(line, sample.id) for line, sample in first.items()},
        )

    @staticmethod
    def is_blank(samples: list[Sample]) -> bool:
        return not any(sample.hypotheses or sample.constraint for sample in samples)

    @property
    def typical(self) -> Sample:
        """One that shows the run's method and constraint."""
        return next((own for own in self.lines if not self.is_blank(own)), self.lines[0])[0]


def _check_one_run(samples: list[Sample], first: Sample) -> None:
    line = samples[0].line
    if any(sample.method != first.method for sample in samples):
        raise ValueError(f"line {line} has samples of another method than {first.method}")
    # Two files that were joined may hold the same run twice, which would shrink the error bar.
    keys = [(sample.repeat, repr(sample.hypotheses)) for sample in samples]
    if len(set(keys)) < len(keys):
        raise ValueError(f"line {line} has one run twice; repeats must be independent")
