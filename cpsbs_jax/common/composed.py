"""A command's options, put together from groups. Each layer is then handed only its own group."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, cast

from cpsbs_jax.common.checked import Checked, Option, listed, refuse_unknown


def group(*, only: Collection[str] = (), without: Collection[str] = (), **changes: object) -> Any:
    """A field of `Composed`. The command takes `only` some of the group's options, or `without`.

    `changes` gives an option another default in this command, or a whole other `Option`.
    """
    return dataclasses.field(metadata={"only": only, "without": without, "changes": changes})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Composed:
    given: Mapping[str, Any] = dataclasses.field(repr=False)  # by the user, as they were given

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Hands each keyword argument to its group, and refuses a name that none has."""
        refuse_unknown(given, cls.options())
        groups: dict[str, Any] = {}
        for field in _groups(cls):
            taken = _taken_from(field)
            values = {n: o.checked(n, given.get(n, o.default)) for n, o in taken.items()}
            groups[field.name] = _kind(field)(given=frozenset(given.keys() & taken), **values)
        return cls(given=dict(given), **groups)

    @classmethod
    def sections(cls) -> list[tuple[str, dict[str, Option]]]:
        """The options under their headings."""
        return [(_kind(field).title, _taken_from(field)) for field in _groups(cls)]

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {name: each for _, taken in cls.sections() for name, each in taken.items()}

    def values(self) -> dict[str, Any]:
        return {
            name: getattr(getattr(self, field.name), name)
            for field in _groups(type(self))
            for name in _taken_from(field)
        }

    def settled(self, **values: object) -> Self:
        """The same with values that a job has worked out, which do not count as given."""
        changed: dict[str, Any] = {}
        for field in _groups(type(self)):
            if ours := {name: values[name] for name in values.keys() & _kind(field).options()}:
                changed[field.name] = dataclasses.replace(getattr(self, field.name), **ours)
        return dataclasses.replace(self, **changed)


def refuse_with_samples(options: Checked | Composed, names: Iterable[str]) -> None:
    """Refuses these options, unless they have their defaults."""
    declared, values = options.options(), options.values()
    for name in (name for name in names if name in options.given):
        if listed(values[name]) != listed(declared[name].default):
            raise ValueError(f"--{name} is for sampling, so it does nothing with --samples")


def _groups(kind: type[Composed]) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(kind) if field.metadata]


def _kind(field: dataclasses.Field) -> type[Checked]:
    return cast(type[Checked], field.type)


def _taken_from(field: dataclasses.Field) -> dict[str, Option]:
    """The options of a group that the command takes, as it has them."""
    declared, rules = _kind(field).options(), field.metadata
    taken = {n: declared[n] for n in rules["only"] or declared if n not in rules["without"]}
    for name, change in rules["changes"].items():
        taken[name] = change if isinstance(change, Option) else taken[name]._replace(default=change)
    return taken
