"""A PyTorch model with its tokenizer."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cpsbs_jax.common import storage
from cpsbs_jax.data.example import Source
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.model import (
    Encoded,
    Model,
    check_shared_positions,
    check_source_positions,
)
from cpsbs_jax.engines.torch.audio import Clip
from cpsbs_jax.engines.torch.forced import DETECTED, special_id
from cpsbs_jax.engines.torch.prefixes import Arguments, Module

# For a speech model that states no limit of its own.
_MOST_SECONDS = 80
# PyTorch and transformers, before any model.
_TORCH_BYTES = 0.4 * memory.GB


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TorchModel(Model):
    module: Module = dataclasses.field(repr=False)
    start: tuple[int, ...] = ()  # an encoder-decoder model's first ids
    extractor: Any = dataclasses.field(default=None, repr=False)  # a speech model's features

    backend = "transformers"

    def __getattr__(self, name: str) -> object:
        hint = "; the functional layer needs the flax back end" * (name in ("decoder", "params"))
        raise AttributeError(f"this model has no {name}{hint}")

    @property
    def eos_ids(self) -> tuple[int, ...]:
        ends = special_id(self.module, "eos_token_id")
        return () if ends is None else tuple(np.ravel(ends).tolist())

    @functools.cached_property
    def vocabulary(self) -> int:
        head = self.module.get_output_embeddings()
        return getattr(head, "out_features", None) or self._setting("vocab_size")

    @functools.cached_property
    def readable_tokens(self) -> int:  # type: ignore[override]
        # Marian's two sides can have vocabularies of different sizes.
        return max(self.vocabulary, getattr(self.module.config, "vocab_size", None) or 0)

    @property
    def continues_prompt(self) -> bool:
        return not self.module.config.is_encoder_decoder

    @property
    def forced_tokens(self) -> list[str]:
        piece = self.tokenizer.pieces.piece
        return ["(detected language)" if i == DETECTED else piece(i) for i in self.start[1:]]

    @property
    def fingerprint(self) -> str:
        if self.checkpoint:
            return self.checkpoint.whole_fingerprint
        return storage.digest_arrays(p.detach().cpu().float() for p in self.module.parameters())

    def input_files(self, inputs: Iterable[Encoded]) -> list[Path]:
        return [clip.path for clip in inputs if isinstance(clip, Clip)]

    @property
    def reads_audio(self) -> bool:
        return self.extractor is not None

    def encode_line(self, line: int, source: Source, new_tokens: int = 0) -> Encoded:
        if not self.reads_audio:
            return super().encode_line(line, source, new_tokens)
        if not isinstance(source, str | os.PathLike):
            raise ValueError(f"line {line} must be the path of an audio file")
        name = os.fspath(source).strip()
        if not name:
            return []
        most = getattr(self.extractor, "chunk_length", None) or _MOST_SECONDS
        clip = Clip.open(line, Path(self.input_format.audio_folder) / Path(name).expanduser(), most)
        self.check_room(line, 1, new_tokens)
        return clip

    def encode_target(self, target: str, end_token: bool = True) -> list[int]:
        if self.module.config.model_type == "whisper" and target[:1].strip():
            target = " " + target  # as it begins every transcript
        return super().encode_target(target, end_token)

    def check_positions(self, line: int, prompt: int, output: int) -> None:
        positions = self._setting("max_position_embeddings")
        positions = positions if positions and positions > 0 else None
        if self.continues_prompt:
            return check_shared_positions(line, prompt, output, positions)
        reads = self._setting("max_encoder_position_embeddings") or positions
        check_source_positions(line, prompt, reads)
        writes = self._setting("max_target_positions", "max_decoder_position_embeddings")
        check_shared_positions(line, len(self.start), output, writes or positions)

    def before_output(self, source: Encoded) -> list[int]:
        if self.continues_prompt:
            return super().before_output(source)
        return self.batch_inputs([source])["decoder_input_ids"][0].tolist()

    def check_coverage(self) -> None:
        raise ValueError("coverage_penalty needs the flax back end, and this is transformers")

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    @property
    def pads_safely(self) -> bool:
        """Whether inputs of unequal lengths can share a batch, with the results of each alone."""
        if self.reads_audio:
            return self.module.config.model_type == "whisper"  # which pads every clip alike
        # Padding passes through a recurrent layer's state, and shifts implicit positions.
        recurrent = getattr(self.module, "_is_stateful", False)
        return not self.continues_prompt or (self.takes("position_ids") and not recurrent)

    def batch_inputs(self, inputs: Sequence[Encoded]) -> Arguments:
        """What `generate` would be given for these inputs."""
        if self.reads_audio:
            arguments = self._features(cast(Sequence[Clip], inputs))
        else:
            ids, mask = self.pad(cast(Sequence[list[int]], inputs), left=self.continues_prompt)
            arguments = {"input_ids": ids}
            if self.takes("attention_mask"):
                arguments["attention_mask"] = mask
        if not self.continues_prompt:
            start = torch.tensor([self.start] * len(inputs), device=self.module.device)
            if DETECTED in self.start:
                found = self.module.detect_language(arguments["input_features"])
                start[:, self.start.index(DETECTED)] = found
            arguments["decoder_input_ids"] = start
        return arguments

    def pad(self, sequences: Sequence[list[int]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids [B, S] and their mask, on the model's device."""
        width, filler = max(map(len, sequences)), self._setting("pad_token_id") or 0
        ids = np.full((len(sequences), width), filler if 0 <= filler < self.vocabulary else 0)
        mask = np.zeros_like(ids)
        for row, own in enumerate(sequences):
            place = slice(width - len(own), width) if left else slice(len(own))
            ids[row, place], mask[row, place] = own, 1
        device = self.module.device
        return torch.tensor(ids, device=device), torch.tensor(mask, device=device)

    def allowed_bytes(self, memory_gb: float | None) -> float:
        device = self.module.device
        if memory_gb is not None:
            return memory_gb * memory.GB
        if device.type == "cuda":
            return 0.8 * torch.cuda.get_device_properties(device).total_memory
        return 0.8 * memory.host_bytes()

    @property
    def resident_bytes(self) -> float:
        here = (p for p in self.module.parameters() if p.device == self.module.device)
        return memory.RUNTIME_BYTES + _TORCH_BYTES + sum(p.numel() * p.element_size() for p in here)

    def reading_bytes(self, length: int) -> float:
        """What a pass over one input of this length holds at once: attention, and one layer."""
        if self.reads_audio:
            length = max(length, self._setting("max_source_positions") or 0)
        heads, width = self._setting("num_attention_heads") or 0, self._setting("hidden_size") or 0
        return 16 * heads * length**2 + 64 * width * length

    def _features(self, clips: Sequence[Clip]) -> Arguments:
        rate = self.extractor.sampling_rate
        samples = [clip.samples(rate) for clip in clips]
        features = self.extractor(samples, sampling_rate=rate, return_tensors="pt")
        return dict(features.to(device=self.module.device, dtype=self.module.dtype))

    def _setting(self, *names: str) -> Any:
        configs = self.module.config, self.module.config.get_text_config(decoder=True)
        values = (getattr(config, name, None) for name in names for config in configs)
        return next((value for value in values if value is not None), None)
