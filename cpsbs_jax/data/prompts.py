"""Puts a system message and solved examples, or shots, before a question."""

from collections.abc import Sequence
from typing import cast

from cpsbs_jax.data.example import Example, Source
from cpsbs_jax.text.chat import Message, as_messages, begun_answer


def introduced(
    question: Source, system: str | None, shots: Sequence[Example], chat: bool
) -> Source:
    """The whole prompt. A blank question stays blank."""
    if not isinstance(question, str) and not as_messages(question):
        raise ValueError("system and shots go with text or chat messages, not with ids or audio")
    if isinstance(question, str) and not question.strip():
        return question
    if not chat:
        return "\n\n".join([*filter(None, [system]), *map(_solved, shots), str(question)])
    turns = _turns(question)
    opening = [message for message in turns[:1] if message["role"] == "system"]
    if opening and system is not None:
        raise ValueError("an input has a system message of its own, and system gives another")
    messages = [*opening] if system is None else [{"role": "system", "content": system}]
    for shot in shots:
        messages += [message for message in _turns(shot.question) if message["role"] != "system"]
        begun = messages.pop()["content"] if begun_answer(shot.question) is not None else ""
        messages.append({"role": "assistant", "content": _joined(begun, shot.target)})
    return messages + turns[len(opening) :]


def _solved(shot: Example) -> str:
    return _joined(str(shot.question), shot.target)


def _joined(before: str, answer: str) -> str:
    return f"{before} {answer}" if before[-1:].strip() else before + answer


def _turns(asked: Source | None) -> list[Message]:
    return as_messages(asked) or [{"role": "user", "content": cast(str, asked)}]
