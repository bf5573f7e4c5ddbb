"""A row's own options, and which of them its gold answer names."""

import dataclasses
import re
import string
from collections.abc import Callable

READINGS = ("text", "letter", "index")
# A letter as a model writes it, perhaps before the option's text: B, (b), B. Paris
_LETTERED = re.compile(r"[(*]*([A-Za-z])(?:[).:*]+\s*(.*))?", re.DOTALL)


@dataclasses.dataclass(frozen=True)
class Choices:
    texts: tuple[str, ...]  # blank where the row has no such option
    by_letter: bool  # whether the model answers with a letter

    @property
    def labels(self) -> list[str]:
        """The distinct answers that the model chooses between."""
        return list(dict.fromkeys(self._label(i) for i, text in enumerate(self.texts) if text))

    @property
    def listing(self) -> str:
        return "\n".join(f"{_letter(i)}. {text}" for i, text in enumerate(self.texts) if text)

    def text_of(self, label: str) -> str:
        return self.texts[string.ascii_uppercase.index(label)] if self.by_letter else label

    def readings(self, gold: str) -> dict[str, str]:
        """The label that a gold answer names, under each of the READINGS that fits."""
        gold = gold.strip()
        places = {
            "text": self._place_of_text(gold, str.casefold),
            "letter": self._place_of_letter(gold, str.casefold),
            "index": int(gold) if re.fullmatch("[0-9]{1,4}", gold) else None,
        }
        return {
            name: self._label(i) for name, i in places.items() if i is not None and self._has(i)
        }

    def label_of(self, answer: str, normal: Callable[[str], str]) -> str | None:
        """The option that an output names, by its text or by its letter."""
        ways = [self._place_of_text, self._place_of_letter]
        places = (way(answer.strip(), normal) for way in (ways[::-1] if self.by_letter else ways))
        return next((self._label(place) for place in places if place is not None), None)

    def _has(self, place: int) -> bool:
        return place < len(self.texts) and self.texts[place] != ""

    def _label(self, place: int) -> str:
        return _letter(place) if self.by_letter else self.texts[place]

    def _place_of_text(self, said: str, normal: Callable[[str], str]) -> int | None:
        if said and said in self.texts:
            return self.texts.index(said)
        alike = [i for i, text in enumerate(self.texts) if text and normal(text) == normal(said)]
        return alike[0] if len({self.texts[i] for i in alike}) == 1 else None

    def _place_of_letter(self, said: str, normal: Callable[[str], str]) -> int | None:
        found = _LETTERED.fullmatch(said)
        place = string.ascii_uppercase.index(found[1].upper()) if found else len(self.texts)
        if not found or not self._has(place):
            return None
        return place if not found[2] or normal(found[2]) == normal(self.texts[place]) else None


def _letter(place: int) -> str:
    if place >= len(string.ascii_uppercase):
        raise ValueError("a row has more than 26 options, so they cannot have letters")
    return string.ascii_uppercase[place]


def gold_labels(golds: list[tuple[str, Choices, str]], gold_as: str | None) -> list[str]:
    """The label for each (row's name, its options, gold answer).

    A table writes all its answers in one way, so the readings that fit every row come first.
    """
    fitting = [choices.readings(gold) for _, choices, gold in golds]
    allowed = {gold_as} if gold_as else set(READINGS).intersection(*fitting)
    labels = []
    for (where, choices, gold), readings in zip(golds, fitting, strict=True):
        # Numbers that count from 1 fit all rows but a few, so an index must fit every one.
        usable = allowed or {"text", "letter"}
        named = {name: label for name, label in readings.items() if name in usable}
        if len(set(named.values())) > 1:
            both = ", and ".join(f"as {name} it is {label!r}" for name, label in named.items())
            flags = " or ".join(f"--gold_as={name}" for name in named)
            raise ValueError(f"{where} has the gold answer {gold!r}: {both}; give {flags}")
        if not readings or (gold_as and not named):
            ways = gold_as or "text, its letter, or its index from 0"
            count = len(choices.labels)
            raise ValueError(
                f"{where} has the gold answer {gold!r}, which names none of its {count} options "
                f"by its {ways}"
            )
        labels.append(next(iter(named.values()), ""))
    for (where, _, gold), label in zip(golds, labels, strict=True):
        if not label:
            raise ValueError(
                f"{where} has the index {gold} as its gold answer, and other rows do not"
            )
    return labels
