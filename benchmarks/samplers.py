"""Independent sampling in transformers and in CTranslate2, in float32, with no truncation."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.measuring import in_fresh_process, threads
from benchmarks.systems import convert_for_ctranslate2
from benchmarks.workloads import BUDGET, Workload
from cpsbs_jax import Model

# (each input's ids, the temperature) -> BUDGET outputs' ids for each input, one after another
Draw = Callable[[list[Any], float], list[list[int]]]


def sampler(peer: str, model: Model, work: Workload) -> Draw:
    assert model.checkpoint is not None
    build = _transformers if peer == "transformers" else _ctranslate2
    return build(str(model.checkpoint.folder), model, work.max_new_tokens)


def _transformers(folder: str, model: Model, steps: int) -> Draw:
    import torch
    import transformers

    torch.set_num_threads(threads())
    causal = model.continues_prompt
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    module: Any = kind.from_pretrained(folder, dtype=torch.float32).eval()
    side = "left" if causal else "right"
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)

    def draw(inputs: list[Any], temperature: float) -> list[list[int]]:
        batch = tokenizer.pad({"input_ids": inputs}, return_tensors="pt")
        ids = module.generate(
            **batch,
            do_sample=True,
            top_k=0,
            temperature=temperature,
            num_return_sequences=BUDGET,
            max_new_tokens=steps,
        )
        return ids[:, batch["input_ids"].shape[1] if causal else 1 :].tolist()

    return draw


def _ctranslate2(folder: str, model: Model, steps: int) -> Draw:
    import ctranslate2
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    kind = ctranslate2.Generator if model.continues_prompt else ctranslate2.Translator
    with tempfile.TemporaryDirectory() as converted:
        in_fresh_process(convert_for_ctranslate2, folder, converted)
        engine = kind(converted, compute_type="float32", intra_threads=threads())
    options = {"beam_size": 1, "sampling_topk": 0, "num_hypotheses": BUDGET}
    id_of = functools.cache(tokenizer.token_to_id)

    def draw(inputs: list[Any], temperature: float) -> list[list[int]]:
        tokens = [list(map(tokenizer.id_to_token, ids)) for ids in inputs]
        own = options | {"sampling_temperature": temperature}
        if model.continues_prompt:
            results = engine.generate_batch(
                tokens, max_length=steps, include_prompt_in_result=False, **own
            )
            return [ids for result in results for ids in result.sequences_ids]
        results = engine.translate_batch(
            tokens, min_decoding_length=0, max_decoding_length=steps, **own
        )
        return [[id_of(t) or 0 for t in each] for result in results for each in result.hypotheses]

    return draw
