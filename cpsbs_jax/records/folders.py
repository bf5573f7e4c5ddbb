"""Keeps a user's folders out of what is meant to be sent on."""

import re

_SEPARATOR = re.compile(r"[/\\]")
_ROOT = r"(?:~\w*|\.\.?|[A-Za-z]:|\\)?[/\\]"
# A folder's name may hold spaces, but does not end in one.
_FOLDERS_IN_TEXT = re.compile(rf"""(?<![^\s'"(=]){_ROOT}(?:[^/\\\n]*[^/\\\s][/\\])+""")
_SOUND_FILE = re.compile(r".*\.(?:wav|flac|mp3|ogg|oga|opus|m4a|aiff?|au|caf|sph)", re.I)


def name_alone(path: str) -> str:
    """The last part of a path, on any system."""
    return _SEPARATOR.split(path.rstrip("/\\"))[-1] or path


def without_folders(message: str) -> str:
    """A message in which each path from a root has only its last part."""
    return _FOLDERS_IN_TEXT.sub("", message)


def shown_source(source: str, is_audio: bool = False) -> str:
    """An input as it is, or a recording's name alone. Records in memory do not say `is_audio`."""
    is_sentence = re.search(rf"\s{_ROOT}", source)  # that only ends in a path
    is_recording = is_audio or (_SOUND_FILE.fullmatch(source) and not is_sentence)
    return name_alone(source) if is_recording else source
