"""Small PyTorch models: the toys as a transformers model, and real architectures at a tiny size."""

import numpy as np
import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast

from cpsbs_jax.engines.torch.driver import drive
from cpsbs_jax.engines.torch.prefixes import Prefixes, evaluating, prepare
from cpsbs_jax.models import ToyDecoder
from cpsbs_jax.search.steps import Rules


class TableModel(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Looks its logits up by the tokens in its cache, so a wrong reordering gives wrong ones."""

    def __init__(self, table, by_prefix):
        super().__init__(
            transformers.GPT2Config(
                n_layer=1, vocab_size=table.shape[-1], bos_token_id=0, eos_token_id=0
            )
        )
        self.table, self.by_prefix = torch.nn.Parameter(torch.tensor(np.asarray(table))), by_prefix

    def forward(self, input_ids, **arguments):
        cache = next(v for v in arguments.values() if isinstance(v, transformers.Cache))
        new = input_ids[:, None, :, None].float()
        seen = cache.update(new, new, 0)[0][:, 0, :, 0].long()
        if self.by_prefix:
            row = torch.zeros(len(seen), dtype=torch.long)
            for token in seen.T[1:]:
                row = row * self.table.shape[1] + token + 1
            logits = self.table[row]
        else:
            logits = self.table[seen.shape[1] - 1, seen[:, -1]]
        return CausalLMOutputWithPast(logits=logits[:, None])


def decode_in_torch(
    decoder, params, inputs, keys, strategy, *, max_new_tokens, target, per_token=None, given=None
):
    module = TableModel(params, isinstance(decoder, ToyDecoder))
    rules = Rules(strategy, target, decoder.eos_ids, max_new_tokens, per_token)
    with evaluating(module):
        start = prepare(
            module, {"input_ids": torch.zeros((1, 1), dtype=torch.long)}, max_new_tokens
        )
        return drive(Prefixes(module, *start), rules, keys, given, np.ones(keys.shape, bool))


_IDS = {"vocab_size": 15, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 0}
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_WINDOW = {"sliding_window": 4, "head_dim": 8}
_MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
_BART = {
    **dict.fromkeys(["d_model", "encoder_ffn_dim", "decoder_ffn_dim"], 16),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    "max_position_embeddings": 64,
    "decoder_start_token_id": 0,
}
_T5 = {
    "d_model": 16,
    "d_kv": 4,
    "d_ff": 16,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 64},
    "opt": {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 2, "num_attention_heads": 2},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "llama": _SIZES,
    "qwen3": _SIZES | {"head_dim": 8},
    # Sliding windows.
    "mistral": _SIZES | _WINDOW,
    "gemma3_text": _SIZES | _WINDOW | _MIXED,
    # Mixtures of experts.
    "mixtral": _SIZES | {"num_local_experts": 3},
    "gpt_oss": _SIZES | _WINDOW | _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # Recurrent and hybrid.
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": _SIZES | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "jamba": _SIZES
    | {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 2,
        "use_mamba_kernels": False,
    },
    # Encoder-decoder.
    "t5": _T5,
    "mt5": _T5,
    "bart": _BART,
    "marian": _BART | {"decoder_vocab_size": 15},
    # A full pass gives its padding no position, and a cached step does; so none can be written.
    "m2m_100": _BART | {"pad_token_id": 1},
}


def random_model(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **_IDS | ARCHITECTURES[kind] | changes)
    seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    module = auto.from_config(config)
    with torch.no_grad():  # As initialised, the logits would hardly depend on the context.
        for weight in module.parameters():
            if weight.requires_grad and weight.ndim > 1:
                weight.normal_(0, 0.3)
    return module.eval()


def word_tokenizer(folder):
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **names
    )


@torch.no_grad()
def forced_log_prob(module, prompt, tokens, start=(0,), temperature=1.0):
    """One unpadded teacher-forced pass, with no cache."""
    if module.config.is_encoder_decoder:
        ids = {"input_ids": [prompt], "decoder_input_ids": [[*start, *tokens[:-1]]]}
    else:
        ids = {"input_ids": [prompt + tokens[:-1]]}
    logits = module(**{n: torch.tensor(v) for n, v in ids.items()}, use_cache=False).logits[0]
    log_probs = (logits[-len(tokens) :].double() / temperature).log_softmax(-1)
    return float(log_probs[range(len(tokens)), tokens].sum())
