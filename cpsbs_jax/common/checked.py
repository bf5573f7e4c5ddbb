"""A group of options that describe and check themselves. The command makes its flags from them."""

import dataclasses
import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self


class Option(NamedTuple):
    """As a flag, a `list` has commas between its items, and a `tuple` none. Both may repeat."""

    default: object
    kind: type
    description: str
    least: float | None = None
    most: float | None = None
    above: float | None = None

    def checked(self, name: str, value: Any) -> object:
        """A number must lie within the bounds. None is allowed where it is the default."""
        if self.kind not in (int, float) or (value is None and self.default is None):
            return value
        is_number = isinstance(value, numbers.Integral if self.kind is int else numbers.Real)
        if (
            is_number
            and math.isfinite(value)
            and (self.least is None or self.least <= value)
            and (self.most is None or value <= self.most)
            and (self.above is None or self.above < value)
        ):
            return self.kind(value)
        bounds = {"at least": self.least, "above": self.above, "at most": self.most}
        limits = " and ".join(f"{word} {end:,}" for word, end in bounds.items() if end is not None)
        noun = "a whole number" if self.kind is int else "a finite number"
        raise ValueError(f"{name} must be {noun} {limits}".strip() + f"; got {value!r}")


def option(
    default: object,
    kind: type,
    description: str,
    least: float | None = None,
    most: float | None = None,
    above: float | None = None,
) -> Any:
    """A field of a group."""
    declared = Option(default, kind, description, least, most, above)
    return dataclasses.field(default=default, metadata={"option": declared})


def listed(value: Any) -> list[Any]:
    """An option that takes one value or several, as a list."""
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    return list(value) if is_several else [value]


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    for name in (name for name in given if name not in known):
        close = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
        raise TypeError(f"there is no option {name} here{close}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checked:
    """A group: fields made by `option`, each checked on construction."""

    title: ClassVar[str] = "Other flags"  # its heading in --help
    # The names that the user gave. The others have their defaults.
    given: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        for name, declared in self.options().items():
            object.__setattr__(self, name, declared.checked(name, getattr(self, name)))

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The group from keyword arguments, refusing any name that is not one of its options."""
        refuse_unknown(given, cls.options())
        return cls(given=frozenset(given), **given)

    @classmethod
    def options(cls) -> dict[str, Option]:
        return {f.name: f.metadata["option"] for f in dataclasses.fields(cls) if f.metadata}

    @classmethod
    def sections(cls) -> list[tuple[str, dict[str, Option]]]:
        """The options under their headings."""
        return [(cls.title, cls.options())]

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options()}
