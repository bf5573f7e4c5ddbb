"""Independent sampling in CTranslate2, in float32, with no truncation."""

import functools
import tempfile
from typing import Any

import numpy as np

from benchmarks.measuring import in_fresh_process, threads, timed
from benchmarks.systems import convert_for_ctranslate2
from benchmarks.workloads import Workload

# Its batch sizes, in inputs. They are tried at so many steps.
_BATCHES, _TRIED_STEPS = (1, 4), 8


def peer_seconds(work: Workload, samples: int) -> dict[str, float]:
    """For each input, by temperature, with the metric and at the better batch size."""
    peer, work = _Peer(work, samples), work.first(work.timed)

    def seconds(work: Workload, batch: int, temperature: float, steps: int) -> float:
        return timed(functools.partial(peer.means, work, batch, temperature, steps))[0]

    few = work.first(max(_BATCHES))
    best = min(_BATCHES[::-1], key=lambda batch: seconds(few, batch, 0.7, _TRIED_STEPS))
    return {
        str(t): seconds(work, best, t, work.max_new_tokens) / len(work.pairs)
        for t in work.temperatures
    }


class _Peer:
    def __init__(self, work: Workload, samples: int):
        import ctranslate2
        import tokenizers

        self._model, self._samples = work.load(), samples
        assert self._model.checkpoint is not None
        folder = str(self._model.checkpoint.folder)
        self._tokenizer: Any = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self._id_of = functools.cache(self._tokenizer.token_to_id)
        kind = ctranslate2.Generator if self._model.continues_prompt else ctranslate2.Translator
        with tempfile.TemporaryDirectory() as converted:
            in_fresh_process(convert_for_ctranslate2, folder, converted)
            self._engine = kind(converted, compute_type="float32", intra_threads=threads())

    def means(self, work: Workload, batch: int, temperature: float, steps: int) -> list[float]:
        inputs = self._model.encode_sources(work.sources)
        order, means = sorted(range(len(inputs)), key=lambda i: len(inputs[i])), []
        for start in range(0, len(order), batch):
            part = order[start : start + batch]
            drawn = self._draw([inputs[i] for i in part], temperature, steps)
            for i, outputs in zip(part, drawn, strict=True):
                texts = list(map(self._model.text, outputs))
                means.append(float(np.mean(work.values(i + 1, texts))))
        return means

    def _draw(self, inputs: list[Any], temperature: float, steps: int) -> list[list[list[int]]]:
        """The ids of each input's outputs."""
        tokens = [list(map(self._tokenizer.id_to_token, ids)) for ids in inputs]
        how = {"beam_size": 1, "sampling_topk": 0, "sampling_temperature": temperature}
        how["num_hypotheses"] = self._samples
        if self._model.continues_prompt:
            results = self._engine.generate_batch(
                tokens, max_length=steps, include_prompt_in_result=False, **how
            )
            return [result.sequences_ids for result in results]
        results = self._engine.translate_batch(
            tokens, min_decoding_length=0, max_decoding_length=steps, **how
        )
        return [[[self._id_of(t) or 0 for t in y] for y in own.hypotheses] for own in results]
