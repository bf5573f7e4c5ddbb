"""Dataclass fields that describe and check themselves. The command makes its flags from them."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self


def option(
    default: object,
    kind: type,
    description: str,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
) -> Any:
    """A field of this `kind`, within the bounds. None is allowed where it is the default.

    As a flag, a `list` has commas between its items, and a `tuple` has none. Both may be repeated.
    """
    bounds = {"at least": least, "above": above, "at most": most}
    bounds = {word: bound for word, bound in bounds.items() if bound is not None}
    metadata = {"kind": kind, "description": description, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def listed(value: Any) -> list[Any]:
    """An option that takes one value or several, as a list."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_several else [value]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """Fields made by `option`, each checked on construction."""

    # An option, and those that may not be given with it.
    excludes: ClassVar[dict[str, tuple[str, ...]]] = {}
    # Fields of a base class that are no options here.
    lacks: ClassVar[tuple[str, ...]] = ()
    # The names that the user gave to `of`. The others have their defaults.
    given: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        for field in self.fields():
            value, kind = getattr(self, field.name), field.metadata["kind"]
            if kind not in (int, float) or (value is None and field.default is None):
                continue
            bounds = field.metadata["bounds"]
            if not (
                isinstance(value, numbers.Integral if kind is int else numbers.Real)
                and math.isfinite(value)
                and bounds.get("at least", value) <= value <= bounds.get("at most", value)
                and value > bounds.get("above", -math.inf)
            ):
                limits = " and ".join(f"{word} {bound:,}" for word, bound in bounds.items())
                noun = "a whole number" if kind is int else "a finite number"
                raise ValueError(
                    f"{field.name} must be {noun} {limits}".strip() + f"; got {value!r}"
                )
            object.__setattr__(self, field.name, kind(value))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The options from keyword arguments, refusing any name that is not one of them."""
        for name in given.keys() - set(cls.names()):
            close = "".join(
                f"; did you mean {n}?" for n in difflib.get_close_matches(name, cls.names(), 1)
            )
            raise TypeError(f"there is no option {name} here{close}")
        for name, others in cls.excludes.items():
            for other in (n for n in others if n in given and given.get(name) is not None):
                raise ValueError(f"{name} and {other} do not go together: {name} chooses {other}")
        return cls(given=frozenset(given), **given)

    @classmethod
    def fields(cls) -> list[dataclasses.Field]:
        options = (field for field in dataclasses.fields(cls) if "kind" in field.metadata)
        return [field for field in options if field.name not in cls.lacks]

    @classmethod
    def names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in cls.fields())

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.names()}

    def refuse_with_samples(self, names: Iterable[str] | None = None) -> None:
        """Refuses these options, or all, unless they have their defaults."""
        defaults = {field.name: field.default for field in self.fields()}
        for name in self.given.intersection(names or defaults):
            if listed(getattr(self, name)) != listed(defaults[name]):
                raise ValueError(f"--{name} is for sampling, so it does nothing with --samples")
