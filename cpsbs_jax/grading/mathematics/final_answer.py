"""Where the final answer stands in a worked solution. Every search here takes linear time."""

from collections.abc import Iterator

import regex

from cpsbs_jax.grading.mathematics.notation import FUNCTIONS, SIGNS, scale, unit_name

_BOX = regex.compile(r"\\(?:boxed|fbox)(?![A-Za-z])\s*+")
_BRACE = regex.compile(r"\\.|[{}]")
_UNBRACED = regex.compile(r"[^$\n]*")
_BETWEEN_BOXES = regex.compile(r"(?:[\s$,]|\\[(), ]|\\quad|\\text\{|\}|and|or)++")
# Markdown's headings begin alike, so it must be the last line, or hold only a number.
_HASHES = regex.compile(r"(?<!#)####(?!#) *+(?:([^#\n]++)\s*+\Z|([-$\d.,/]++) *+\r?$)", regex.M)
_ANNOUNCEMENT = regex.compile(
    r"(?i)\banswer[ *]*+(?:is\b|:|=)[\s:*]*+(?:(?:approximately|about|exactly) )?"
)
_COUNT_OF_THINGS = regex.compile(r"[-\d.,]++ \p{L}++\.?")
_PIECE = regex.compile(
    r"""
    (?P<formula> \$\$[^$]++\$\$ | (?<!\\)\$(?:[^$\d][^$]*+|\d[^$]*+(?<!\s))\$(?!\d)
               | \\\((?:(?!\\[()]).)++\\\) | \\\[(?:(?!\\[\[\]]).)++\\\] )
    | \\(?:text|mathrm|begin|end)\{[^{}]*+\} | \\[A-Za-z]++ | \b[ap]\.m\b
    | \b(?:square\ root\ of|divided\ by|and\ a\ half)\b | (?<=\d)\*\*(?=\d)
    | (?P<word> \p{Latin}++(?:['’]\p{Latin}++)? )
    | (?P<stop> [.:;?](?!\S) | (?<!\d)!(?!\S) | \*\* | << | >> | [\n"“”`#。：，—]
              | \p{Greek}{3,}+ | (?!\p{Greek})\p{L} )
    """,
    regex.VERBOSE | regex.DOTALL,
)
_MATHEMATICAL = regex.compile(r"[\p{N}π∞√=<>^]|\\[A-Za-z]|\$[^$]++\$|\\[(\[]")
_LETTER = regex.compile(r"\(?[A-Za-z]\)?")
_JOINING = ("and", "or", "times")
_SHORT_WORDS = ("is", "it", "of", "so", "to", "in", "by", "as", "be", "if", "up")
_OPERATORS = frozenset("0123456789+*/^=_{}")
# After these a number is not the answer, but a part of it.
_QUALIFIER = regex.compile(r"(?i)\b(?:not|than|at least|at most) \Z")
_LONGEST_QUALIFIER = len(" at least ")
_LOOSE_START = regex.compile(r"(?:[\s,=≈)]|[-*•] (?=\D)|(?:and|or|times)\b)*+")
_LOOSE_END = regex.compile(r"(?r)(?:[\s,.-]|(?<!\\)\(|\b(?:and|or|times))*+")


def final_answer(text: str) -> str | None:
    """The last box, what follows `####` or "the answer is", or else the last mathematics.

    A text with none of these is its own answer. One whose last box never closes has none.
    """
    if _BOX.search(text):
        return _last_boxes(text)
    if hashes := _HASHES.findall(text):
        text = "".join(hashes[-1])
    text = text.strip()
    announced, *later = _ANNOUNCEMENT.split(text)[::-1]
    if _COUNT_OF_THINGS.fullmatch(announced):
        return announced
    stretches = list(_stretches(announced))
    formulas = [stretch for stretch in stretches if _MATHEMATICAL.search(stretch)]
    if later and (stretches[0] in formulas or _LETTER.fullmatch(stretches[0])):
        return stretches[0]
    return formulas[-1] if formulas else announced


def _last_boxes(text: str) -> str | None:
    """Boxes with only a comma, "and" or "or" between them are one list."""
    contents: list[str] = []
    limit = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        content, end = _content(text, box.end(), limit)
        if content is None or (contents and not _BETWEEN_BOXES.fullmatch(text, end, limit)):
            break
        if contents and not regex.search(",|and|or", text[end:limit]):
            break
        contents.append(content)
        limit = box.start()
    return ", ".join(dict.fromkeys(reversed(contents))) if contents else None


def _content(text: str, start: int, limit: int) -> tuple[str | None, int]:
    """What a box holds, or None if it is empty or open at `limit`; and where it ends."""
    if not text.startswith("{", start):
        unbraced = _UNBRACED.match(text, start, limit)
        return unbraced[0] or None, unbraced.end()
    depth = 0
    for brace in _BRACE.finditer(text, start, limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None, brace.end()
    return None, limit


def _stretches(text: str) -> Iterator[str]:
    """What stands between the words and the stops of prose."""
    start = 0
    for piece in _PIECE.finditer(text):
        if piece["stop"] or (piece["word"] and _is_prose(piece, start)):
            yield _trimmed(text, start, piece.start())
            start = piece.end()
    yield _trimmed(text, start, len(text))


def _is_prose(piece: regex.Match, stretch_start: int) -> bool:
    word, text = piece[0], piece.string
    before = text[max(piece.start() - 2, 0) : piece.start()]
    after = text[piece.end() : piece.end() + 2]
    if word in FUNCTIONS or word.lower() in SIGNS:
        return False
    if len(word) <= 3 and _OPERATORS.intersection(before[-1:] + after[:1]):
        return False  # as in 2xy
    if len(word) == 1:
        is_before_more = after[:1] == " " and after[1:].isalnum()
        return is_before_more and (word in "aI" or (word == "A" and after[1].isdigit()))
    if word in _JOINING or scale(word) or (unit_name(word) and word != "in"):
        return piece.start() - stretch_start <= 1  # they only go on with a stretch
    return word.lower() in _SHORT_WORDS or len(word) > 2 or not set(before + after) & set("+=")


def _trimmed(text: str, start: int, end: int) -> str:
    start = _LOOSE_START.match(text, start, end).end()
    end = _LOOSE_END.match(text, start, end).start()
    stretch = text[start:end]
    if stretch.endswith(")") and not {"(", "["} & set(stretch):
        stretch = stretch[:-1]
    elif stretch.startswith("(") and not {")", "]"} & set(stretch):
        stretch = stretch[1:]
    qualifier = _QUALIFIER.search(text[max(start - _LONGEST_QUALIFIER, 0) : start])
    return qualifier[0] + stretch if qualifier else stretch
