"""A Flax decoder with its tokenizer."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import jax
import tokenizers

from cpsbs_jax.common import storage
from cpsbs_jax.data.example import Source
from cpsbs_jax.engines.flax.devices import Devices
from cpsbs_jax.engines.flax.engine import FlaxEngine
from cpsbs_jax.engines.flax.network import Network
from cpsbs_jax.engines.flax.padding import pad, padded_length
from cpsbs_jax.engines.flax.scorer import FlaxScorer
from cpsbs_jax.engines.input_format import InputFormat, InputFormatKeywords
from cpsbs_jax.engines.model import (
    Encoded,
    Model,
    check_shared_positions,
    check_source_positions,
)
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Engine, OutputScorer, Workload
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.models.transformer import Prompt, Transformer
from cpsbs_jax.text.lines import check_segment
from cpsbs_jax.text.pieces import JsonPieces
from cpsbs_jax.text.tokenizer import Tokenizer
from cpsbs_jax.types import Decoder, HasCoverage, PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FlaxModel(Model):
    """`decoder`, `params` and `prompts(...)` are the arguments of the functional layer."""

    decoder: Decoder
    params: PyTree = dataclasses.field(repr=False)
    has_encoder: bool = False
    max_positions: int | None = None
    sharded_over: Devices | None = None
    # The checkpoint's own arrays. `dataclasses.replace` hands them on, so new `params` show.
    loaded_weights: tuple[jax.Array, ...] | None = dataclasses.field(default=None, repr=False)

    backend = "flax"

    def __post_init__(self) -> None:
        if self.checkpoint and self.loaded_weights is None:
            object.__setattr__(self, "loaded_weights", tuple(jax.tree.leaves(self.params)))

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.decoder, self.params, self.sharded_over or Devices.of())

    @property
    def shards(self) -> int:
        return self.sharded_over.shards if self.sharded_over else 1

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return tuple(self.decoder.eos_ids)

    @functools.cached_property
    def vocabulary(self) -> int:
        if isinstance(self.decoder, Transformer):
            return self.decoder.vocabulary
        return self.network.shapes(1, 1)[2].size

    @property
    def continues_prompt(self) -> bool:
        return not self.has_encoder

    def prompts(self, sources: Sequence[Source]) -> Prompt:
        encoded = self.encode_sources(sources)
        if not all(encoded):
            raise ValueError(f"line {encoded.index([]) + 1} is blank")
        return pad(encoded, padded_length(max(map(len, encoded))))

    def engine(self, workload: Workload) -> Engine:
        return FlaxEngine(self.network, workload)

    def scorer(self, distribution: Distribution, resources: Resources) -> OutputScorer:
        return FlaxScorer(self, self.network, distribution, resources)

    @property
    def fingerprint(self) -> str:
        weights = jax.tree.leaves(self.params)
        if not self.checkpoint:
            return storage.digest_arrays(weights)
        if list(map(id, weights)) == list(map(id, self.loaded_weights or ())):
            return self.checkpoint.fingerprint
        return storage.digest([self.checkpoint.fingerprint, storage.digest_arrays(weights)])

    def check_positions(self, line: int, prompt: int, output: int) -> None:
        if self._start_ids:
            check_source_positions(line, prompt, self.max_positions)
        check_shared_positions(line, len(self._start_ids) or prompt, output, self.max_positions)

    @property
    def _start_ids(self) -> tuple[int, ...]:
        """What an output follows, in a Transformer with an encoder."""
        if isinstance(self.decoder, Transformer) and self.decoder.encoder_layers:
            return self.decoder.start_ids
        return ()

    @property
    def forced_tokens(self) -> list[str]:
        return list(map(self.tokenizer.pieces.piece, self._start_ids[1:]))

    def before_output(self, source: Encoded) -> list[int]:
        return list(self._start_ids) or super().before_output(source)

    def check_coverage(self) -> None:
        decoder, cache = self.decoder, self.network.shapes(1, 1)[1]
        if not isinstance(decoder, HasCoverage) or jax.eval_shape(decoder.coverage, cache) is None:
            raise ValueError("a coverage penalty needs a model with cross-attention")


def from_flax(
    decoder: Decoder,
    params: PyTree,
    tokenizer: Tokenizer | tokenizers.Tokenizer | str | os.PathLike[str],
    *,
    prefix: str = "",
    chat: bool = False,
    has_encoder: bool = False,
    max_positions: int | None = None,
    **input_format: Unpack[InputFormatKeywords],
) -> Model:
    """A model for every text-level call, from a decoder of your own.

    Args:
        decoder: Its input is a `Prompt`: `ids` [S], padded on the right, and their `length`.
        params: Its parameters.
        tokenizer: A `tokenizers.Tokenizer`, the path of a tokenizer.json or of its folder, or
            another model's `tokenizer`. The last two bring their chat template.
        prefix: Text put before each input.
        chat: Whether to wrap each input in the chat template.
        has_encoder: Whether an output is a text of its own, and not the rest of the prompt.
        max_positions: The most tokens that a prompt and its output may have together.
        **input_format: See `load`.
    """
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = _wrap(tokenizer)
    check_segment(prefix, "the prefix")
    return FlaxModel(
        decoder=decoder,
        params=params,
        tokenizer=tokenizer,
        prefix=prefix,
        chat=chat,
        input_format=InputFormat.of(input_format),
        has_encoder=has_encoder,
        max_positions=max_positions,
    )


def _wrap(given: object) -> Tokenizer:
    if isinstance(given, tokenizers.Tokenizer):
        return Tokenizer(JsonPieces(json.loads(given.to_str())), {})
    if not isinstance(given, str | os.PathLike):
        raise ValueError(f"a {type(given).__name__} is no tokenizers.Tokenizer, and no path of one")
    path = Path(given).expanduser()
    if path.is_dir():
        return Checkpoint(path, None).tokenizer()
    return Checkpoint(path.parent, None).tokenizer(path.name)
