"""Warnings about text that a model would not read as its user meant it."""

from cpsbs_jax.common.line_warnings import LineWarnings
from cpsbs_jax.data.example import Source
from cpsbs_jax.engines.model import Encoded, Model
from cpsbs_jax.text.chat import as_messages
from cpsbs_jax.text.scripts import is_unspaced


class InputWarnings(LineWarnings):
    def __init__(self, model: Model):
        super().__init__()
        self._model = model

    def of_source(self, name: str, source: Source, ids: Encoded) -> None:
        model = self._model
        if messages := as_messages(source):
            source = "\n".join(message["content"] for message in messages)
        if not isinstance(source, str) or not isinstance(ids, list) or not ids:
            return
        self._lacking(name, "a source", model.prefix + source, ids)
        allowed = model.input_format.control_tokens
        for where, text, stays_text in (
            ("prefix", model.prefix, allowed is None),
            ("input", source, allowed != "input"),
        ):
            if stays_text and (control := model.tokenizer.first_control(text)):
                advice = f"--control_tokens={where} reads it as the control token"
                self.add(name, f"{control} in the {where} is spelled out as text; {advice}", where)

    def of_target(self, name: str, source: Source, target: Source, ids: list[int]) -> None:
        if not isinstance(target, str):
            return
        self._lacking(name, "a target", target, ids)
        if self._model.is_base and isinstance(source, str):
            before, after = source[-1:], target[:1]
            ends_word = before.isalnum() or (before and before in ".,:;?!")
            if ends_word and after.isalnum() and not is_unspaced(before + after):
                joined = source.split()[-1][-20:] + target.split()[0][:20]
                advice = "begin the target with one if that is not meant"
                message = f"a prompt and its target are joined with no space, as {joined!r}"
                self.add(name, f"{message}; {advice}", "joined")

    def _lacking(self, name: str, what: str, text: str, ids: list[int]) -> None:
        tokenizer = self._model.tokenizer
        if tokenizer.pieces.unknown_id in ids and (lacked := tokenizer.first_unknown(text)):
            message = (
                f"{what} has {lacked[:40]!r}, which the vocabulary lacks, so it reads as unknown"
            )
            self.add(name, message, what)
