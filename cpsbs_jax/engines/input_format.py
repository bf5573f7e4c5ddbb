"""How a model reads its inputs, besides its prefix and its chat template."""

import dataclasses
import datetime
import json
from collections.abc import Mapping
from typing import Literal, TypedDict

ControlTokens = Literal["prefix", "input"]


class InputFormatKeywords(TypedDict, total=False):
    """See `load`."""

    control_tokens: ControlTokens | None
    date: str | None
    audio_folder: str | None
    chat_args: str | Mapping[str, object] | None


@dataclasses.dataclass(frozen=True)
class InputFormat:
    control_tokens: ControlTokens | None = None
    date: str = ""
    audio_folder: str = ""
    chat_args: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.control_tokens not in (None, "prefix", "input"):
            raise ValueError(f"control_tokens must be prefix or input; got {self.control_tokens!r}")
        try:
            date = datetime.datetime.fromisoformat(self.date or str(datetime.datetime.now()))
        except (TypeError, ValueError):
            raise ValueError(f"date must be like 2025-12-31; got {self.date!r}") from None
        object.__setattr__(self, "date", date.isoformat(timespec="seconds"))

    def divide(self, prefix: str, text: str) -> tuple[str, str]:
        """prefix + text as a part that may hold control tokens, and a part that stays text."""
        if self.control_tokens == "input":
            return prefix + text, ""
        return (prefix, text) if self.control_tokens == "prefix" else ("", prefix + text)

    @classmethod
    def of(cls, given: InputFormatKeywords) -> "InputFormat":
        for name in given.keys() - InputFormatKeywords.__annotations__.keys():
            raise TypeError(f"there is no option {name} here")
        arguments = given.get("chat_args") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise ValueError(f"chat_args is not JSON: {error}") from None
        if not isinstance(arguments, Mapping):
            raise ValueError('chat_args must be an object, as in {"enable_thinking": false}')
        folder = given.get("audio_folder") or ""
        return cls(given.get("control_tokens"), given.get("date") or "", folder, dict(arguments))
