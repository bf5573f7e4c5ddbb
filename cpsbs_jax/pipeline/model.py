"""A checkpoint with its tokenizer: what the text-level calls take."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.pipeline.options import MAX_TOKENS, ScoreOptions
from cpsbs_jax.rerank.length_model import LengthModel
from cpsbs_jax.search.target import Target
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.text.stop import stop_automaton
from cpsbs_jax.text.tokenizer import Tokenizer
from cpsbs_jax.types import PyTree

DEFAULT_MODEL = "google-t5/t5-small"
DEFAULT_PREFIX = "translate English to French: "


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """`decoder`, `params` and `prompts(...)` are the arguments of the functional layer."""

    decoder: Transformer
    params: PyTree = dataclasses.field(repr=False)
    prefix: str
    chat: bool
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    checkpoint: Checkpoint

    def prompts(self, sources: Sequence[str]) -> Prompt:
        """The sources, after the prefix, as one padded batch."""
        encoded = self.encode_sources(sources)
        if not all(encoded):
            raise ValueError(f"line {encoded.index([]) + 1} is blank")
        return pad(encoded, padded_length(max(map(len, encoded))))

    def text(self, tokens: Sequence[int]) -> str:
        """The text of generated ids, up to the first end token."""
        ids = np.asarray(tokens).tolist()
        end = next((i for i, token in enumerate(ids) if token in self.decoder.eos_ids), len(ids))
        return self.tokenizer.decode(ids[:end])

    def encode_sources(self, sources: Sequence[str], new_tokens: int = 0) -> list[list[int]]:
        """Each source's ids, or none for a blank one, with room for `new_tokens` after them."""
        if isinstance(sources, str):
            raise ValueError("expected a list of strings, not one string")
        encoded = []
        for line, source in enumerate(sources, 1):
            check_segment(source, f"line {line}")
            encoded.append(self.encode_source(source) if source.strip() else [])
            self.check_room(line, len(encoded[-1]), new_tokens)
        return encoded

    def encode_source(self, source: str) -> list[int]:
        encode = self.tokenizer.encode_chat if self.chat else self.tokenizer.encode
        return encode(self.prefix + source)

    def encode_target(self, target: str, end_token: bool = True) -> list[int]:
        ids = self.tokenizer.encode(target, framed=False)
        return ids + list(self.decoder.eos_ids[:1] if end_token else ())

    def check_room(self, line: int, prompt: int, output: int) -> None:
        if max(prompt, output) > MAX_TOKENS:
            raise ValueError(
                f"line {line} has {max(prompt, output):,} tokens; the limit is {MAX_TOKENS:,}"
            )
        positions = self.decoder.max_positions
        if prompt and positions and prompt + output > positions:
            raise ValueError(
                f"line {line} needs {prompt:,} positions for its prompt and {output:,} for its "
                f"output (see max_new_tokens); the model's limit is {positions:,}"
            )

    def target(self, options: ScoreOptions, stop: str | None = None) -> Target:
        def number(value: float | None) -> Any:
            return None if value is None else np.float32(value)

        return Target(
            temperature=number(options.temperature),
            top_k=options.top_k,
            top_p=number(options.top_p),
            min_p=number(options.min_p),
            epsilon=number(options.epsilon),
            stop=None if stop is None else stop_automaton(stop, self._token_bytes),
        )

    def fit_length_model(self, sources: Sequence[str], targets: Sequence[str]) -> LengthModel:
        """The `length_model` option of beam search, from parallel text."""
        pairs = zip(self.encode_sources(sources), targets, strict=True)
        lengths = [(len(s), len(self.encode_target(t))) for s, t in pairs if s and t.strip()]
        return LengthModel.fit([pair[0] for pair in lengths], [pair[1] for pair in lengths])

    @functools.cached_property
    def _token_bytes(self) -> list[bytes]:
        return self.tokenizer.token_bytes(self.decoder.vocabulary)


def load(
    name: str | Path = DEFAULT_MODEL,
    *,
    prefix: str | None = None,
    chat: bool = False,
    dtype: str = "float32",
    precision: str = "highest",
) -> Model:
    """A T5, GPT-2, Llama or Qwen2 checkpoint, by its hub name or its folder.

    The default model gets the English-to-French prefix, and a folder from `train` the one it was
    trained with. `chat` wraps each input in the checkpoint's chat template.
    """
    checkpoint = Checkpoint.find(name)
    decoder = checkpoint.decoder(precision)
    if prefix is None:
        prefix = DEFAULT_PREFIX if name in (DEFAULT_MODEL, "t5-small") else checkpoint.prefix
    check_segment(prefix, "the prefix")
    config = checkpoint.settings("special_tokens_map.json") | checkpoint.settings(
        "tokenizer_config.json"
    )
    template = checkpoint.folder / "chat_template.jinja"
    if template.exists():
        config["chat_template"] = template.read_text(encoding="utf-8")
    tokenizer = Tokenizer(checkpoint.settings("tokenizer.json", required=True), config)
    return Model(decoder, checkpoint.params(dtype), prefix, chat, tokenizer, checkpoint)


def padded_length(length: int) -> int:
    """A power of two from 32 on, so that inputs up to the limit need 8 compiled programs."""
    return max(32, 1 << (length - 1).bit_length())


def pad(sequences: Sequence[Sequence[int]], size: int) -> Prompt:
    ids = np.zeros((len(sequences), size), np.int32)
    for row, sequence in zip(ids, sequences, strict=True):
        row[: len(sequence)] = sequence
    return Prompt(ids, np.array([len(sequence) for sequence in sequences], np.int32))
