"""Converts a Llama checkpoint for llama.cpp, and serves it on this machine alone.

    python -m benchmarks.llama MODEL COMMAND...   # runs COMMAND --server=URL while it is served

`llama-server` must be on the PATH. The checkpoint needs a byte-level tokenizer, as SmolLM2 has.
"""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import httpx
import numpy as np

from cpsbs_jax.models.checkpoint import Checkpoint

_START_SECONDS = 120


def convert(checkpoint: Checkpoint, file: Path) -> Path:
    """Writes the weights in float32, so that the server's distribution is the checkpoint's."""
    config = checkpoint.settings("config.json")
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    key_heads = int(config.get("num_key_value_heads") or heads)
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.get("max_position_embeddings", 2048))
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(config.get("rms_norm_eps", 1e-6))
    writer.add_rope_freq_base(config.get("rope_theta", 10_000.0))
    _add_tokenizer(writer, checkpoint)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, source in checkpoint.tensors.items():
        tensor = np.asarray(source.get_tensor(name), np.float32)
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp wants the two numbers that a rotation mixes side by side.
            count = heads if "q_proj" in name else key_heads
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        writer.add_tensor(str(names.get_name(name, try_suffixes=[".weight"])), tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    stored, pieces = checkpoint.settings("tokenizer.json"), checkpoint.tokenizer().pieces
    controls, kinds = set(pieces.controls.values()), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([pieces.piece(token) for token in range(pieces.size)])
    writer.add_token_types(
        [kinds.CONTROL if t in controls else kinds.NORMAL for t in range(pieces.size)]
    )
    merges = stored["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(checkpoint.decoder().eos_ids[0])
    writer.add_add_bos_token(False)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def served(
    file: Path, port: int | None = None, *flags: str
) -> Iterator[tuple[str, subprocess.Popen]]:
    """The server's URL and its process, from when it answers."""
    port = port or free_port()
    where = "--host", "127.0.0.1", "--port", str(port), "--offline", "--cache-ram", "0"
    command = "llama-server", "--model", str(file), *where, "--parallel", "16", "--ctx-size", "8192"
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, *flags], stdout=log, stderr=log) as server,
    ):
        try:
            if not _comes_up(url, server):
                log.seek(0)
                raise ValueError(f"llama-server did not start: {log.read()[-500:]}")
            yield url, server
        finally:
            server.kill()


def _comes_up(url: str, server: subprocess.Popen) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return True
        time.sleep(0.1)
    return False


@contextlib.contextmanager
def serving(model: str) -> Iterator[str]:
    """The URL of a server for a hub name or a folder."""
    with tempfile.TemporaryDirectory() as folder:
        file = convert(Checkpoint.find(model), Path(folder, "model.gguf"))
        with served(file) as (url, _):
            yield url


if __name__ == "__main__":
    with serving(sys.argv[1]) as address:
        sys.exit(subprocess.call([*sys.argv[2:], f"--model={sys.argv[1]}", f"--server={address}"]))
