"""The thought that a reasoning model writes before its answer.

A text is read as a series of parts. Each mark leads from one part to the next.
"""

import enum
import re
from collections.abc import Callable
from typing import NamedTuple


class Part(enum.IntEnum):
    ANSWER = enum.auto()
    THOUGHT = enum.auto()
    # gpt-oss writes <|channel|>NAME<|message|> before each message. Its answer's name is `final`.
    HEADER = enum.auto()
    FINAL_HEADER = enum.auto()


class Mark(NamedTuple):
    text: str
    ends: Part
    begins: Part


def _pair(opening: str, closing: str) -> tuple[Mark, ...]:
    return Mark(opening, Part.ANSWER, Part.THOUGHT), Mark(closing, Part.THOUGHT, Part.ANSWER)


# Each family's marks, with the one that opens a thought first.
_FAMILIES = (
    _pair("<think>", "</think>"),
    _pair("<thinking>", "</thinking>"),
    _pair("[THINK]", "[/THINK]"),
    _pair("<|channel>", "<channel|>"),  # Gemma 4
    (
        Mark("<|channel|>", Part.ANSWER, Part.HEADER),
        Mark("<|channel|>", Part.THOUGHT, Part.HEADER),
        Mark("<|message|>", Part.HEADER, Part.THOUGHT),
        Mark("final", Part.HEADER, Part.FINAL_HEADER),
        Mark("<|message|>", Part.FINAL_HEADER, Part.ANSWER),
    ),
)
COMMON_MARKS = tuple(mark for family in _FAMILIES for mark in family)
_OPENS_AT_END = re.compile(
    r"(<think>|<thinking>|\[THINK\]|<\|channel>\s*thought|analysis\s*<\|message\|>)\Z"
)


class Thought(NamedTuple):
    """How to tell an output's thought from its answer."""

    is_open: bool = False  # whether the output begins inside one
    marks: tuple[Mark, ...] = COMMON_MARKS

    @classmethod
    def of(cls, is_open: bool, end: str | None) -> "Thought":
        """A user's `end` takes the place of the common marks."""
        return cls(is_open, (Mark(end, Part.THOUGHT, Part.ANSWER),) if end else COMMON_MARKS)

    @property
    def first_part(self) -> Part:
        return Part.THOUGHT if self.is_open else Part.ANSWER

    def ending(self, part: Part) -> dict[str, Part]:
        """The marks that end this part, each with the part that it begins."""
        return {mark.text: mark.begins for mark in self.marks if mark.ends == part}

    def narrowed(self, is_used: Callable[[str], bool]) -> "Thought":
        """Without the families whose opening mark is not used."""
        unused = {mark for family in _FAMILIES if not is_used(family[0].text) for mark in family}
        return self._replace(marks=tuple(mark for mark in self.marks if mark not in unused))

    def answer(self, text: str) -> str | None:
        """What follows the last thought; None if that never ends."""
        part, start = self.first_part, 0
        for match in re.finditer("|".join(re.escape(mark.text) for mark in self.marks), text):
            # A closing mark counts with no opening one, which may have been in an unseen prompt.
            parts = (Part.ANSWER, Part.THOUGHT) if part == Part.ANSWER else (part,)
            for each in parts:
                if match[0] in self.ending(each):
                    part, start = self.ending(each)[match[0]], match.end()
                    break
        return text[start:] if part == Part.ANSWER else None


COMMON_THOUGHT = Thought()
NO_THOUGHT = Thought(marks=())


def is_mark(text: str) -> bool:
    return any(text == mark.text for mark in COMMON_MARKS)


def has_thought(text: str) -> bool:
    """Whether a thought begins or ends in it."""
    return after_thought(text) != text


def opens_thought(prompt: str) -> bool:
    return _OPENS_AT_END.search(prompt.rstrip()) is not None


def after_thought(text: str, in_thought: bool = False, end: str | None = None) -> str | None:
    """What follows any thought; None if one never ends. The prompt may have opened it."""
    return Thought.of(in_thought, end).answer(text)
