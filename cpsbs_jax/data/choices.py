"""A row's options, and which of them its gold answer names."""

import dataclasses
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

READINGS = ("text", "letter", "index", "number")  # an index counts from 0, and a number from 1
_ALPHABET = string.ascii_uppercase
# A letter as a model writes it, perhaps before the option's text: B, (b), B. Paris
_LETTERED = re.compile(r"[(*]*([A-Za-z]|[A-Z]{2})(?:[).:*]+\s*(.*))?", re.DOTALL)
# An option that brings its letter: B)5, (b) 5, B. 5
_LABELLED = re.compile(r"\(?([A-Za-z])(?: ?\)|[.:]\s)\s*(.+)", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]  # blank where the row has no such option
    by_letter: bool  # whether the model answers with a letter

    @classmethod
    def of(cls, texts: Sequence[str], by_letter: bool) -> "Choices":
        """If the options all begin with their letters, those are no part of their texts."""
        if by_letter and any(texts[len(_ALPHABET) :]):
            raise ValueError("a row has more than 26 options, so they cannot have letters")
        bare = [_without_letter(text, place) for place, text in enumerate(texts)]
        are_labelled = all(short != text for short, text in zip(bare, texts, strict=True) if text)
        return cls(tuple(bare if are_labelled else texts), by_letter)

    @property
    def labels(self) -> list[str]:
        """The distinct answers that the model chooses between. Equal options are one."""
        return [self._label(self.texts.index(text)) for text in dict.fromkeys(self.texts) if text]

    @property
    def listing(self) -> str:
        return "\n".join(f"{_letter(i)}. {text}" for i, text in enumerate(self.texts) if text)

    def text_of(self, label: str) -> str:
        return self.texts[_place(label)] if self.by_letter else label

    def spellings(self, label: str) -> list[str]:
        """The label, and then the letters of any equal options."""
        text = self.text_of(label)
        equal = (self._label(i) for i, other in enumerate(self.texts) if other == text)
        return list(dict.fromkeys([label, *equal]))

    def readings(self, gold: str) -> dict[str, str]:
        """The label that a gold answer names, under each of the READINGS that fits."""
        gold = gold.strip()
        places = {
            "text": self._place_of_text(gold, str.casefold),
            "letter": self._place_of_letter(gold, str.casefold),
        }
        if re.fullmatch("[0-9]{1,4}", gold):
            places |= {"index": int(gold), "number": int(gold) - 1}
        return {
            name: self._label(i) for name, i in places.items() if i is not None and self._has(i)
        }

    def label_of(self, answer: str, normal: Callable[[str], str]) -> str | None:
        """The one of `labels` that an output names, by its text or by its letter."""
        ways = [self._place_of_text, self._place_of_letter]
        for way in reversed(ways) if self.by_letter else ways:
            if (place := way(answer.strip(), normal)) is not None:
                return self._label(self.texts.index(self.texts[place]))
        return None

    def _has(self, place: int) -> bool:
        return 0 <= place < len(self.texts) and self.texts[place] != ""

    def _label(self, place: int) -> str:
        return _letter(place) if self.by_letter else self.texts[place]

    def _place_of_text(self, said: str, normal: Callable[[str], str]) -> int | None:
        if said and said in self.texts:
            return self.texts.index(said)
        alike = [i for i, text in enumerate(self.texts) if text and normal(text) == normal(said)]
        return alike[0] if len({self.texts[i] for i in alike}) == 1 else None

    def _place_of_letter(self, said: str, normal: Callable[[str], str]) -> int | None:
        match = _LETTERED.fullmatch(said)
        if not match or not self._has(place := _place(match[1])):
            return None
        return place if not match[2] or normal(match[2]) == normal(self.texts[place]) else None


def _letter(place: int) -> str:
    """A to Z, and then AA, AB and so on, as a spreadsheet names its columns."""
    rounds, last = divmod(place, len(_ALPHABET))
    return (_letter(rounds - 1) if rounds else "") + _ALPHABET[last]


def _place(letters: str) -> int:
    rounds = _place(letters[:-1]) + 1 if letters[:-1] else 0
    return rounds * len(_ALPHABET) + _ALPHABET.index(letters[-1].upper())


def _without_letter(text: str, place: int) -> str:
    match = _LABELLED.fullmatch(text)
    return match[2] if match and _place(match[1]) == place else text


class Key(NamedTuple):
    """A gold answer that names one of its row's options."""

    where: str
    choices: Choices
    gold: str


def gold_labels(keys: Sequence[Key], gold_as: str | None) -> list[str]:
    """The label that each key names.

    A table mostly writes all its keys in one way, so the readings that fit every row come first.
    """
    fitting = [key.choices.readings(key.gold) for key in keys]
    for key, readings in zip(keys, fitting, strict=True):
        if not readings:
            raise _names_none(key, gold_as or "text, its letter or its place")
    if gold_as:
        # A table such as ARC has letters in some rows and numbers in others.
        is_used = any(gold_as in readings for readings in fitting)
        preferred = [gold_as, "letter"] if is_used else [gold_as]
        return [_as_told(key, each, preferred) for key, each in zip(keys, fitting, strict=True)]
    common = set(READINGS).intersection(*fitting)
    return [_only_label(key, each, common) for key, each in zip(keys, fitting, strict=True)]


def _as_told(key: Key, readings: dict[str, str], preferred: list[str]) -> str:
    for name in preferred:
        if name in readings:
            return readings[name]
    raise _names_none(key, preferred[0])


def _only_label(key: Key, readings: dict[str, str], common: set[str]) -> str:
    named = {name: label for name, label in readings.items() if name in common} or readings
    flags = " or ".join(f"--gold_as={name}" for name in named)
    if len({key.choices.text_of(label) for label in named.values()}) > 1:
        ways = ", and ".join(f"as {name} it is {label!r}" for name, label in named.items())
        raise ValueError(f"{key.where} has the gold answer {key.gold!r}: {ways}; give {flags}")
    if not common and named.keys() <= {"index", "number"}:
        raise ValueError(
            f"{key.where} has the place {key.gold} as its gold answer, and not every row counts "
            "in that way; give --gold_as=index to count from 0, or --gold_as=number from 1"
        )
    return next(iter(named.values()))


def _names_none(key: Key, ways: str) -> ValueError:
    count = sum(map(bool, key.choices.texts))
    return ValueError(
        f"{key.where} has the gold answer {key.gold!r}, which names none of its {count} options "
        f"by its {ways}"
    )
