"""Scripts that put no spaces between words, and how a metric divides their text."""

import re
import unicodedata
from collections.abc import Iterable

HAN = "\u3400-\u9fff"
# Thai, Lao, Tibetan, Myanmar, Khmer and kana too.
UNSPACED = f"\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff{HAN}"
_HAN, _UNSPACED = re.compile(f"[{HAN}]"), re.compile(f"[{UNSPACED}]")
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def composed(text: str) -> str:
    """With each accent joined to its letter. Stored apart, it looks alike and matches nothing."""
    return unicodedata.normalize("NFC", text)


def is_unspaced(text: str) -> bool:
    """Whether a text is largely in such a script."""
    return 3 * len(_UNSPACED.findall(text)) > len(text)


def words(text: str) -> list[str]:
    """What spaces divide. In such a script, each character counts as a word."""
    return _WORD.findall(text)


def bleu_tokenizer(texts: Iterable[str]) -> str:
    """The one of sacrebleu's tokenizers that fits these texts."""
    text = "".join(texts)
    if not is_unspaced(text):
        return "13a"
    return "zh" if len(_HAN.findall(text)) > 0.9 * len(_UNSPACED.findall(text)) else "char"
