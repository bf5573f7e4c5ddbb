"""Each system as one function from sentences to its K results for each, best first."""

import copy
import dataclasses
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

from benchmarks.measuring import in_fresh_process, threads
from benchmarks.settings import PEERS
from cpsbs_jax import Model, load, sample
from cpsbs_jax.engines.loading import DEFAULT_PREFIX
from cpsbs_jax.models.checkpoint import Checkpoint

TEMPERATURE, MAX_TOKENS = 0.3, 256
# (sentences, k, batch size, a fixed number of steps or None) -> texts
Translate = Callable[[list[str], int, int | None, int | None], list[list[str]]]


def build(system: str, folder: str, length_penalty: float = 0.0) -> Translate:
    if system not in PEERS:
        return _ours(system, folder, length_penalty)
    try:
        peer = _transformers if system == "transformers" else _ctranslate2
        return peer(folder, length_penalty)
    except ImportError as error:
        raise ValueError(f"{error}; install the peers extra, or leave {system} out") from None


def is_causal(folder: str) -> bool:
    return not Checkpoint.find(folder).decoder().encoder_layers


def without_end_token(model: Any) -> Model:
    if model.backend == "flax":
        return dataclasses.replace(model, decoder=dataclasses.replace(model.decoder, eos_ids=()))
    module = copy.copy(model.module)
    module.generation_config = copy.deepcopy(module.generation_config)
    module.generation_config.eos_token_id = []
    return dataclasses.replace(model, module=module)


def _ours(system: str, folder: str, length_penalty: float) -> Translate:
    """`system` is a method, or METHOD@transformers for that back end."""
    warnings.simplefilter("ignore", UserWarning)
    method, _, backend = system.partition("@")
    model = load(folder, prefix=DEFAULT_PREFIX, backend="transformers" if backend else "flax")
    endless = without_end_token(model)
    options: dict[str, Any] = {"temperature": TEMPERATURE}
    if length_penalty:
        options = {"length_penalty": length_penalty}

    def translate(
        texts: list[str], k: int, batch: int | None, steps: int | None
    ) -> list[list[str]]:
        sizes: dict[str, Any] = {"k": k, "batch_size": batch, "max_new_tokens": steps or MAX_TOKENS}
        samples = sample(endless if steps else model, texts, method=method, **sizes, **options)
        return [
            [h.text for h in sorted(s.hypotheses, key=lambda h: -(h.score or 0))] for s in samples
        ]

    return translate


def _transformers(folder: str, length_penalty: float) -> Translate:
    import torch
    import transformers

    torch.set_num_threads(threads())
    causal = is_causal(folder)
    side = "left" if causal else "right"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side=side)
    kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
    model: Any = kind.from_pretrained(folder, dtype=torch.float32).eval()

    def translate(
        texts: list[str], k: int, batch: int | None, steps: int | None
    ) -> list[list[str]]:
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        found: dict[int, list[str]] = {}
        for start in range(0, len(texts), batch or 1):
            part = order[start : start + (batch or 1)]
            prompts = [DEFAULT_PREFIX + texts[i] for i in part]
            ids = model.generate(
                **tokenizer(prompts, padding=True, return_tensors="pt"),
                num_beams=k,
                num_return_sequences=k,
                length_penalty=length_penalty,
                min_new_tokens=steps,
                max_new_tokens=steps or MAX_TOKENS,
            )
            decoded = tokenizer.batch_decode(ids, skip_special_tokens=True)
            found |= {i: decoded[n * k : (n + 1) * k] for n, i in enumerate(part)}
        return [found[i] for i in range(len(texts))]

    return translate


def convert_for_ctranslate2(folder: str, converted: str) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(folder).convert(converted, force=True)


def _ctranslate2(folder: str, length_penalty: float) -> Translate:
    import ctranslate2
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    causal = is_causal(folder)
    with tempfile.TemporaryDirectory() as converted:
        in_fresh_process(convert_for_ctranslate2, folder, converted)
        kind = ctranslate2.Generator if causal else ctranslate2.Translator
        model = kind(converted, compute_type="float32", intra_threads=threads())

    def translate(
        texts: list[str], k: int, batch: int | None, steps: int | None
    ) -> list[list[str]]:
        tokens = [tokenizer.encode(DEFAULT_PREFIX + text).tokens for text in texts]
        how = {"max_batch_size": batch or 1, "beam_size": k, "num_hypotheses": k}
        least, most = steps or 1, steps or MAX_TOKENS
        if causal:
            own = {"min_length": least, "max_length": most, "include_prompt_in_result": False}
            results = model.generate_batch(tokens, length_penalty=length_penalty, **how, **own)
            return [tokenizer.decode_batch(result.sequences_ids) for result in results]
        own = {"min_decoding_length": least, "max_decoding_length": most}
        results = model.translate_batch(tokens, length_penalty=length_penalty, **how, **own)
        ids = ([list(map(tokenizer.token_to_id, h)) for h in r.hypotheses] for r in results)
        return list(map(tokenizer.decode_batch, ids))

    return translate
