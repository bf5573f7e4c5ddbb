"""What every task is: checked when it is made, and run when it is called."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Record = TypeVar("Record", covariant=True)


class Job(Protocol[Record]):
    @property
    def records_per_input(self) -> int: ...

    @property
    def warnings(self) -> list[str]:
        """What is known before the run, from its inputs."""

    def __call__(self, skip: int = 0) -> Iterable[Iterable[Record]]:
        """The records in order, some at a time, after those of the first `skip` inputs."""
