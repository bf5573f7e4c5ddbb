"""Tiny checkpoints of the variants that no downloadable one covers."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

PROMPT, TOKENS = [3, 9, 4, 7, 5], [6, 2, 11, 8, 3, 10, 4, 4, 9, 5, 7]
_COMMON = {"vocab_size": 12, "eos_token_id": 1, "bos_token_id": 0, "pad_token_id": 0}
_LLAMA = _COMMON | {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_WINDOW = {"sliding_window": 4, "head_dim": 8}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_BART = {
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 20),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **{"d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": 20},
    **{"vocab_size": 12, "decoder_start_token_id": 2},
}
VARIANTS = {
    "qwen2": _LLAMA | {"model_type": "qwen2", "rope_theta": 500.0, "tie_word_embeddings": True},
    "llama": _LLAMA
    | {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "head_dim": 8}
    | {"tie_word_embeddings": False},
    "gpt2": _COMMON
    | {"model_type": "gpt2", "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 40}
    | {"n_inner": 20, "activation_function": "gelu", "scale_attn_weights": False},
    "t5": _COMMON
    | {"model_type": "t5", "d_model": 16, "d_kv": 6, "d_ff": 20, "num_heads": 2, "num_layers": 1}
    | {"num_decoder_layers": 2, "feed_forward_proj": "gated-silu", "decoder_start_token_id": 0}
    | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9},
    # One frequency is kept, one is on the ramp, and two are slowed.
    "llama3": _LLAMA
    | {"model_type": "llama", "head_dim": 8, "rope_theta": 100.0}
    | {"rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": _LLAMA | _WINDOW | {"model_type": "mistral"},
    "qwen3": _LLAMA
    | _WINDOW
    | {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 1},
    "gemma3": _LLAMA
    | _WINDOW
    | {"model_type": "gemma3_text", "num_hidden_layers": 3, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 300.0}
    | {"rope_local_base_freq": 20.0, "query_pre_attn_scalar": 5},
    "mt5": _COMMON
    | {"model_type": "mt5", "d_model": 16, "d_kv": 6, "d_ff": 20, "num_heads": 2, "num_layers": 2}
    | {"decoder_start_token_id": 0, "tie_word_embeddings": False},
    "bart": _BART | {"model_type": "bart"},
    "m2m_100": _BART | {"model_type": "m2m_100"},
}


def write_variant(folder, config, shapes, shards=1, dtype=np.float32):
    """Each tensor is drawn from a seed that its name gives."""
    tensors = {
        name: np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.5, shape).astype(dtype)
        for name, shape in shapes.items()
    }
    files = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(tensors)}
    if shards == 1:
        files = dict.fromkeys(files, "model.safetensors")
    else:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in set(files.values()):
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(own, folder / file, metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
