"""The tokens that a checkpoint puts before every output, and the language tags among them."""

import difflib
import re
from collections.abc import Container, Iterable

# NLLB's fra_Latn, mBART's fr_XX, M2M100's __fr__ and Marian's >>fra<<.
_TAG = re.compile(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})|__([a-z]+)__|>>(\w+)<<")


def language_tags(vocabulary: Iterable[str]) -> dict[str, str]:
    """A vocabulary's language tokens, by the names that users give."""
    matches = filter(None, map(_TAG.fullmatch, vocabulary))
    return {next(filter(None, match.groups())): match[0] for match in matches}


def find_tag(language: str, tags: dict[str, str]) -> str:
    if language in tags.values():
        return language
    if not tags:
        raise ValueError(f"this model has no language tags, so it takes no language {language!r}")
    if language not in tags:
        close = difflib.get_close_matches(language, tags, 3, 0.4) or sorted(tags)[:3]
        raise ValueError(f"this model has no language {language!r}; it has {', '.join(close)}, …")
    return tags[language]


def first_ids(
    start: int, forced: int | None, tag: int | None, tags: Container[int]
) -> tuple[int, ...]:
    """A decoder's first ids: the target language's `tag` takes the place of the checkpoint's."""
    if tag is not None and start in tags:
        return (tag,)
    first = forced if tag is None else tag
    return (start,) if first is None else (start, first)
