"""A PyTorch model with its tokenizer."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cpsbs_jax.common import storage
from cpsbs_jax.data.example import Source
from cpsbs_jax.engines.model import (
    Encoded,
    Model,
    check_shared_positions,
    check_source_positions,
)
from cpsbs_jax.engines.options import Distribution, Resources
from cpsbs_jax.engines.protocol import Engine, OutputScorer, Workload
from cpsbs_jax.engines.torch.audio import Clip
from cpsbs_jax.engines.torch.engine import TorchEngine
from cpsbs_jax.engines.torch.forced import DETECTED, special_id
from cpsbs_jax.engines.torch.network import Network
from cpsbs_jax.engines.torch.prefixes import Module
from cpsbs_jax.engines.torch.scorer import TorchScorer

# For a speech model that states no limit of its own.
_MOST_SECONDS = 80


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TorchModel(Model):
    network: Network
    loaded_stamp: str | None = dataclasses.field(default=None, repr=False)  # of the checkpoint

    backend = "transformers"

    def __post_init__(self) -> None:
        if self.checkpoint and self.loaded_stamp is None:
            object.__setattr__(self, "loaded_stamp", self.network.stamp())

    def __getattr__(self, name: str) -> object:
        hint = "; the functional layer needs the flax back end" * (name in ("decoder", "params"))
        raise AttributeError(f"this model has no {name}{hint}")

    @property
    def eos_ids(self) -> tuple[int, ...]:
        ends = special_id(self.module, "eos_token_id")
        return () if ends is None else tuple(np.ravel(ends).tolist())

    @property
    def module(self) -> Module:
        return self.network.module

    @property
    def vocabulary(self) -> int:
        return self.network.vocabulary

    @functools.cached_property
    def readable_tokens(self) -> int:  # type: ignore[override]
        # Marian's two sides can have vocabularies of different sizes.
        return max(self.vocabulary, getattr(self.module.config, "vocab_size", None) or 0)

    @property
    def continues_prompt(self) -> bool:
        return self.network.continues_prompt

    @property
    def forced_tokens(self) -> list[str]:
        piece = self.tokenizer.pieces.piece
        return [
            "(detected language)" if i == DETECTED else piece(i) for i in self.network.start[1:]
        ]

    @property
    def fingerprint(self) -> str:
        if self.checkpoint and self.network.stamp() == self.loaded_stamp:
            return self.checkpoint.whole_fingerprint
        weights = storage.digest_arrays(p.detach().cpu().float() for p in self.module.parameters())
        if not self.checkpoint:
            return weights
        return storage.digest([self.checkpoint.whole_fingerprint, weights])

    def input_files(self, inputs: Iterable[Encoded]) -> list[Path]:
        return [clip.path for clip in inputs if isinstance(clip, Clip)]

    @property
    def reads_audio(self) -> bool:
        return self.network.reads_audio

    def encode_line(self, line: int, source: Source, new_tokens: int = 0) -> Encoded:
        if not self.reads_audio:
            return super().encode_line(line, source, new_tokens)
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"line {line} must be the path of an audio file")
        name = os.fspath(source).strip()
        if not name:
            return []
        most = getattr(self.network.extractor, "chunk_length", None) or _MOST_SECONDS
        clip = Clip.open(line, Path(self.input_format.audio_folder) / Path(name).expanduser(), most)
        self.check_room(line, 1, new_tokens)
        return clip

    def encode_target(self, target: str, end_token: bool = True) -> list[int]:
        if self.module.config.model_type == "whisper" and target[:1].strip():
            target = " " + target  # as it begins every transcript
        return super().encode_target(target, end_token)

    def check_positions(self, line: int, prompt: int, output: int) -> None:
        positions = self.network.setting("max_position_embeddings")
        positions = positions if positions and positions > 0 else None
        if self.continues_prompt:
            return check_shared_positions(line, prompt, output, positions)
        reads = self.network.setting("max_encoder_position_embeddings") or positions
        check_source_positions(line, prompt, reads)
        writes = self.network.setting("max_target_positions", "max_decoder_position_embeddings")
        check_shared_positions(line, len(self.network.start), output, writes or positions)

    def before_output(self, source: Encoded) -> list[int]:
        if self.continues_prompt:
            return super().before_output(source)
        return self.network.batch_inputs([source])["decoder_input_ids"][0].tolist()

    def engine(self, workload: Workload) -> Engine:
        return TorchEngine(self.network, workload)

    def scorer(self, distribution: Distribution, resources: Resources) -> OutputScorer:
        return TorchScorer(self, self.network, distribution, resources)
