"""Mocks of vLLM's and SGLang's endpoints, written from their source, for a model of tables."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from scipy import special

from tests.enumerable import Enumerable

NAME = "toy"


class Toy(Enumerable):
    """More tokens than a server lists. A prompt is one token, which chooses the table."""

    def __init__(self, sharpness=2.0):
        pieces = [f" {letter}".encode() for letter in "abcdefghijklmnopqrstuvwxyzABC"]
        super().__init__(pieces, depth=3, sharpness=sharpness)

    def logits(self, ids):
        row = 0
        for token in ids[1:]:
            row = (row * len(self.pieces) + token + 1) % self.params.shape[1]
        return self.params[ids[0] % len(self.pieces), row].astype(float)

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        self.tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps({"eos_token_id": 0}))
        return folder


def truncated(log_probs, top_k=-1, top_p=1.0, min_p=0.0):
    order = np.argsort(-log_probs)
    ranked = np.exp(log_probs[order])
    kept = (np.cumsum(ranked) - ranked < top_p) & (ranked >= min_p * ranked[0])
    kept &= np.arange(len(order)) < (top_k if top_k > 0 else len(order))
    return special.log_softmax(np.where(kept[np.argsort(order)], log_probs, -np.inf))


class Mock:
    """`mode` says which figures it lists: raw, tempered (as SGLang) or processed."""

    def __init__(self, toy, kind="vllm", mode="raw", key=None, failing=0):
        self.toy, self.kind, self.mode, self.key, self.failing = toy, kind, mode, key, failing
        self.calls, self.lock = 0, threading.Lock()

    def generate(self, ids, settings, limit, seed, listed):
        """Each token, its figure, and the list. What is not sent has a default that truncates."""
        rng, ids, start = np.random.default_rng(seed), list(ids), len(ids)
        cuts = settings.get("top_k", 2), settings.get("top_p", 0.8), settings.get("min_p", 0.1)
        while len(ids) - start < limit:
            raw = self.toy.logits(ids)
            biased = raw.copy()
            for token, bias in settings.get("logit_bias", {}).items():
                biased[int(token)] += np.clip(bias, -100, 100)
            tempered = special.log_softmax(biased / max(settings.get("temperature", 0.6), 1e-9))
            processed = truncated(tempered, *cuts)
            token = int(rng.choice(len(raw), p=np.exp(processed)))
            shown = {"raw": special.log_softmax(raw), "tempered": tempered, "processed": processed}
            figures = np.maximum(shown[self.mode], -9999).astype(np.float32).tolist()
            yield (
                token,
                figures[token],
                {int(t): figures[t] for t in np.argsort(figures)[::-1][:listed]},
            )
            ids.append(token)
            text = self.toy.written(ids[start:]).decode()
            if token == 0 or any(stop in text for stop in settings["stop"]):
                return

    def answer(self, path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": NAME, "owned_by": self.kind, "max_model_len": 300}]}
        if path == "/detokenize":
            name = "prompt" if self.kind == "vllm" else "text"
            return 200, {name: self.toy.tokenizer.decode(body["tokens"])}
        if (self.kind, path) == ("vllm", "/v1/completions"):
            if body["logprobs"] > 20:
                return 400, {"error": {"message": "Requested more logprobs than max allowed: 20"}}
            how = body["max_tokens"], body["seed"], body["logprobs"]
            tokens, own, lists = zip(*self.generate(body["prompt"], body, *how), strict=True)
            lists = [top | {t: p} for t, p, top in zip(tokens, own, lists, strict=True)]
            figures = {
                "tokens": [f"token_id:{token}" for token in tokens],
                "token_logprobs": own,
                "top_logprobs": [{f"token_id:{t}": p for t, p in top.items()} for top in lists],
            }
            return 200, {
                "choices": [{"text": self.toy.written(tokens).decode(), "logprobs": figures}]
            }
        if (self.kind, path) == ("sglang", "/generate"):
            settings = body["sampling_params"]
            how = settings["max_new_tokens"], settings["sampling_seed"], body["top_logprobs_num"]
            steps = list(self.generate(body["input_ids"], settings, *how))
            figures = {
                "output_token_logprobs": [[own, token, None] for token, own, _ in steps],
                "output_top_logprobs": [
                    [[p, t, None] for t, p in top.items()] for *_, top in steps
                ],
            }
            return 200, {"text": "", "meta_info": figures}
        return 404, {"detail": "Not Found"}


@contextlib.contextmanager
def serving(mock):
    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            with mock.lock:
                mock.calls += 1
                turn, place = divmod(mock.calls, mock.failing or 10**9)
            failure = None if place else ("429", "503", "cut", "closed")[turn % 4]
            given = self.headers.get("authorization")
            status, reply = mock.answer(self.path, body)
            if mock.key and given != f"Bearer {mock.key}":
                status, reply = 401, {"error": f"Unauthorized: {given}"}
            text, self.close_connection = json.dumps(reply).encode(), failure in ("cut", "closed")
            if failure != "closed":
                self.send_response(int(failure) if failure in ("429", "503") else status)
                self.send_header("content-length", str(len(text)))
                self.end_headers()
                self.wfile.write(text[: len(text) // 2] if failure == "cut" else text)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
