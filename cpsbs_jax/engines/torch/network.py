"""A PyTorch module: how a batch is handed to it, and the memory that running it takes."""

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cpsbs_jax.common import storage
from cpsbs_jax.engines import memory
from cpsbs_jax.engines.protocol import Encoded
from cpsbs_jax.engines.torch.audio import Clip
from cpsbs_jax.engines.torch.forced import DETECTED
from cpsbs_jax.engines.torch.prefixes import Arguments, Module

# PyTorch and transformers, before any model.
_TORCH_BYTES = 0.4 * memory.GB
_STAMPED = 2**14  # values of each tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    module: Module = dataclasses.field(repr=False)
    start: tuple[int, ...] = ()  # an encoder-decoder model's first ids
    extractor: Any = dataclasses.field(default=None, repr=False)  # a speech model's features

    @functools.cached_property
    def vocabulary(self) -> int:
        head = self.module.get_output_embeddings()
        return getattr(head, "out_features", None) or self.setting("vocab_size")

    @property
    def continues_prompt(self) -> bool:
        return not self.module.config.is_encoder_decoder

    @property
    def reads_audio(self) -> bool:
        return self.extractor is not None

    def stamp(self) -> str:
        """What changes when the weights do, and is quick even for a large model.

        PyTorch counts the edits of a tensor. Those through `.data` show in a sample of its values.
        """
        weights = list(self.module.parameters())
        edits = [0 if each.is_inference() else each._version for each in weights]
        # An odd stride does not keep to a few columns.
        values = (each.detach().flatten()[:: each.numel() // _STAMPED | 1] for each in weights)
        return storage.digest([edits, storage.digest_arrays(v.cpu().float() for v in values)])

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
                languages = self.module.detect_language(arguments["input_features"])
                start[:, self.start.index(DETECTED)] = languages
            arguments["decoder_input_ids"] = start
        return arguments

    def pad(self, sequences: Sequence[list[int]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Ids [B, S] and their mask, on the model's device."""
        width, filler = max(map(len, sequences)), self.setting("pad_token_id") or 0
        ids = np.full((len(sequences), width), filler if 0 <= filler < self.vocabulary else 0)
        mask = np.zeros_like(ids)
        for row, sequence in enumerate(sequences):
            place = slice(width - len(sequence), width) if left else slice(len(sequence))
            ids[row, place], mask[row, place] = sequence, 1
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
            length = max(length, self.setting("max_source_positions") or 0)
        heads, width = self.setting("num_attention_heads") or 0, self.setting("hidden_size") or 0
        return 16 * heads * length**2 + 64 * width * length

    def _features(self, clips: Sequence[Clip]) -> Arguments:
        rate = self.extractor.sampling_rate
        samples = [clip.samples(rate) for clip in clips]
        features = self.extractor(samples, sampling_rate=rate, return_tensors="pt")
        return dict(features.to(device=self.module.device, dtype=self.module.dtype))

    def setting(self, *names: str) -> Any:
        configs = self.module.config, self.module.config.get_text_config(decoder=True)
        values = (getattr(config, name, None) for name in names for config in configs)
        return next((value for value in values if value is not None), None)
