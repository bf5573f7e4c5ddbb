"""From lm-eval's texts to token ids, by the rules of its `hf` model."""

import datetime
import types
from collections.abc import Mapping

from cpsbs_jax.engines.model import Model
from cpsbs_jax.text.chat import Message

# Marks the end of a begun answer. If its space is lost, the template trims what it is given.
_END = "\U000f0001 "


class Prompts:
    def __init__(self, model: Model):
        if model.prefix:
            raise ValueError("a task writes its own prompts, so give --prefix= with no text")
        if model.input_format.control_tokens:
            raise ValueError("lm-eval reads control tokens anywhere, so leave control_tokens out")
        if model.reads_audio:
            raise ValueError("a task of lm-eval has text, and this model reads audio")
        self._model, self._token_names = model, model.tokenizer.template.token_names
        self.positions = _positions(model)
        self.cut = 0  # the prompts that have lost their beginning
        self.drops_system = False

    def chat(self, messages: list[Message], add_generation_prompt: bool = True) -> str:
        """As in lm-eval, a template that refuses a system message gets none."""
        try:
            return self._rendered(messages, add_generation_prompt)
        except ValueError:
            others = [message for message in messages if message["role"] != "system"]
            self.drops_system = True
            return self._rendered(others, add_generation_prompt)

    def _rendered(self, messages: list[Message], opens_answer: bool) -> str:
        template, reading = self._model.tokenizer.template, self._model.input_format
        date = datetime.datetime.fromisoformat(reading.date)
        if opens_answer:
            return template.render(messages, date, reading.chat_args)
        marked = messages[-1] | {"content": messages[-1]["content"] + _END}
        text = template.render([*messages[:-1], marked], date, reading.chat_args, opens=False)
        before, shown, after = text.rpartition(_END.strip())
        if not shown:
            raise ValueError("the chat template leaves out the assistant's last message")
        return before if after.startswith(" ") else before.rstrip()

    def to_generate(self, context: str, new_tokens: int) -> list[int]:
        room = self.positions - new_tokens * self._model.continues_prompt
        if room < 1:
            raise ValueError(
                f"max_new_tokens is {new_tokens:,}, which leaves none of the model's "
                f"{self.positions:,} positions for a prompt"
            )
        return self._end_of(self._ids(context, self._token_names.get("bos_token")), room)

    def to_score(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The two are tokenised as one text, and space between them goes to the continuation."""
        start = self._token_names.get("bos_token") or self._token_names.get("eos_token")
        kept = context.rstrip()
        if not context:
            before, after = (
                self._bare(start or ""),
                self._bare(continuation.removeprefix(start or "")),
            )
        elif self._model.continues_prompt:
            before = self._ids(kept, start)
            after = self._ids(context + continuation, start)[len(before) :]
        else:
            before, after = self._ids(kept, start), self._bare(context[len(kept) :] + continuation)
        if not before or not 0 < len(after) <= self.positions:
            raise ValueError(
                f"the option {continuation[:40]!r} has no tokens, too many, or no context"
            )
        # The last token is predicted and never read, so it needs no position.
        room = self.positions - (len(after) - 1) * self._model.continues_prompt
        return self._end_of(before, room), after

    def _ids(self, text: str, start: str | None) -> list[int]:
        """With the tokenizer's own start and end tokens, unless the text begins with `start`."""
        has_start = bool(start and text.startswith(start))
        return self._model.tokenizer.encode_around(lambda: text, [], framed=not has_start)

    def _bare(self, text: str) -> list[int]:
        return self._model.tokenizer.encode_around(lambda: text, [])

    def _end_of(self, ids: list[int], room: int) -> list[int]:
        self.cut += len(ids) > room
        return ids[-room:]


def settings_of(model: Model, name: str) -> Mapping[str, object]:
    """The model's `config`, `generation_config` or `tokenizer_config`, as far as it has one."""
    held = getattr(getattr(model, "module", None), name, None)  # by a PyTorch model
    if held is not None:
        return held.to_dict() | {
            key: getattr(held, key) for key in getattr(held, "attribute_map", ())
        }
    return model.checkpoint.settings(f"{name}.json") if model.checkpoint else {}


def _positions(model: Model) -> int:
    from lm_eval.models.utils import resolve_max_length

    config = settings_of(model, "config")
    of_text = config.get("text_config")
    limits = {"max_position_embeddings": getattr(model, "max_positions", None)}
    limits |= of_text if isinstance(of_text, dict) else config
    longest = settings_of(model, "tokenizer_config").get("model_max_length")
    return resolve_max_length(
        types.SimpleNamespace(**limits), types.SimpleNamespace(model_max_length=longest)
    )
