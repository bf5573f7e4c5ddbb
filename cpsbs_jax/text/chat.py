"""A checkpoint's chat template, rendered in Jinja's sandbox with what transformers offers it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from cpsbs_jax.text.lines import check_segment

Message = dict[str, str]  # with `role` and `content`


class ChatTemplate:
    """`config` is tokenizer_config.json, with `chat_template`."""

    def __init__(self, config: dict[str, Any]):
        source = config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}
        self.source: str = (source.get("default") if isinstance(source, dict) else source) or ""
        self.token_names: dict[str, str] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and value
        }

    @property
    def prints_date(self) -> bool:
        return "strftime_now" in self.source

    def check_arguments(self, arguments: Mapping[str, object]) -> None:
        for name in arguments:
            if name in ("messages", "add_generation_prompt") or not re.search(
                rf"\b{re.escape(name)}\b", self.source
            ):
                raise ValueError(f"chat_args has {name!r}, which the chat template does not take")

    def render(
        self,
        messages: list[Message],
        date: datetime.datetime,
        arguments: Mapping[str, object],
        opens: bool = True,
    ) -> str:
        """The messages, followed by the opening of an answer if `opens`."""
        if not self.source:
            raise ValueError("the checkpoint has no chat template")
        try:
            return self._template.render(
                {"tools": None, "documents": None, **self.token_names, **arguments},
                messages=messages,
                add_generation_prompt=opens,
                raise_exception=_refuse,
                strftime_now=date.strftime,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the checkpoint's chat template failed: {error}") from None

    @functools.cached_property
    def _template(self) -> Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox.from_string(self.source)


class _Generation(Extension):
    """{% generation %} marks an answer for training masks, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> None:
    raise TemplateError(reason)


def as_messages(source: object, where: str = "an input") -> list[Message] | None:
    """A list of chat messages, once it is checked; None for any other kind of source."""
    if not (isinstance(source, list | tuple) and source and isinstance(source[0], Mapping)):
        return None
    for message in source:
        has_both = isinstance(message, Mapping) and {"role", "content"} <= message.keys()
        if not has_both or not re.fullmatch(r"\w+", str(message["role"])):
            raise ValueError(f"{where} has a message that lacks a role or a content")
        check_segment(message["content"], f"a message of {where}")
    return [dict(message) for message in source]


def begun_answer(source: object) -> str | None:
    """If a chat ends in the assistant's turn, that turn's text. The model goes on from it."""
    messages = as_messages(source)
    return messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else None


def question_place(messages: Sequence[Message]) -> int:
    """The place of the message that is to be answered."""
    is_begun = len(messages) > 1 and messages[-1].get("role") == "assistant"
    return len(messages) - 1 - is_begun
