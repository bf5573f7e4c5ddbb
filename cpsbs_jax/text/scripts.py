"""Ways of writing that make a metric mean less than it seems to."""

import re
import unicodedata
from collections.abc import Iterable

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def is_decomposed(references: Iterable[str]) -> bool:
    """Whether an accent is stored apart from its letter. It looks the same, and matches nothing."""
    return any(len(unicodedata.normalize("NFC", text)) < len(text) for text in references)


def is_unspaced(texts: Iterable[str]) -> bool:
    """Whether a text is largely in a script that does not mark words with spaces."""
    return any(3 * len(_UNSPACED.findall(text)) > len(text) for text in texts)
