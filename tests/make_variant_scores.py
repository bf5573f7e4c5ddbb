"""Writes fixtures/variant_scores.json from transformers: python -m tests.make_variant_scores

It needs the `peers` extra. The tests do not: they rebuild the same weights from a seed.
"""

import copy
import json
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from tests.variants import PROMPT, TOKENS, VARIANTS, write_variant


def scores(config):
    kind, start = transformers.AutoModelForCausalLM, config.get("decoder_start_token_id")
    if start is not None:
        kind = transformers.AutoModelForSeq2SeqLM
    with tempfile.TemporaryDirectory() as folder:
        kind.from_config(
            transformers.AutoConfig.for_model(**copy.deepcopy(config))
        ).save_pretrained(folder)
        with safe_open(Path(folder) / "model.safetensors", "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        if not config.get("tie_word_embeddings", True):
            shapes["lm_head.weight"] = [config["vocab_size"], 16]
        write_variant(Path(folder), config, shapes)
        model = kind.from_pretrained(folder, dtype=torch.float32).eval()
    if start is not None:
        shifted = torch.tensor([[start, *TOKENS[:-1]]])
        logits = model(torch.tensor([PROMPT]), decoder_input_ids=shifted).logits[0]
    else:
        logits = model(torch.tensor([PROMPT + TOKENS])).logits[0, len(PROMPT) - 1 : -1]
    log_probs = logits.log_softmax(-1)[range(len(TOKENS)), TOKENS]
    return {"shapes": shapes, "log_probs": [round(x, 6) for x in log_probs.tolist()]}


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(scores(config))}" for name, config in VARIANTS.items()
    ]
    lines.append(f'"transformers": "{transformers.__version__}"')
    target = Path(__file__).parent / "fixtures" / "variant_scores.json"
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
