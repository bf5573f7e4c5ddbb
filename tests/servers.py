"""Mocks of vLLM 0.36, SGLang 1.0.1 and its router, after their source, for a model of tables."""

import contextlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from scipy import special

from tests.enumerable import Enumerable

NAME, CONTEXT = "toy", 300


class Toy(Enumerable):
    """More tokens than a server lists. A prompt is one token, which chooses the table."""

    def __init__(self, sharpness=2.0, seed=0, more=()):
        pieces = [f" {letter}".encode() for letter in "abcdefghijklmnopqrstuvwxyzABC"]
        super().__init__([*pieces, *more], depth=3, seed=seed, sharpness=sharpness)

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


def flags(tokenizer, url):
    """For a command on three prompts and a blank line."""
    Path("prompts").write_text(" a\n\n b\n c\n")
    server = f"--model={tokenizer}", f"--server={url}", f"--served_model={NAME}"
    return *server, "--input=prompts", "--max_new_tokens=3"


def truncated(log_probs, top_k=-1, top_p=1.0, min_p=0.0):
    """As in vLLM, top_k keeps all that tie at its cut, and top_p any of them."""
    order = np.argsort(log_probs, kind="stable")[::-1]
    ranked = np.exp(log_probs[order])
    kept = (np.cumsum(ranked) - ranked < top_p) & (ranked >= min_p * ranked[0])
    kept &= ranked >= ranked[top_k - 1 if top_k > 0 else -1]
    return special.log_softmax(np.where(kept[np.argsort(order)], log_probs, -np.inf))


class Mock:
    """A server of this `kind`: vllm, sglang or router. A test may change any attribute as it runs.

    `mode` says which figures it lists: raw (as vLLM), tempered (as SGLang), processed, or original
    (SGLANG_RETURN_ORIGINAL_LOGPROB: after the bias, and before the temperature).
    """

    key = None
    failing = 0  # one request in so many fails
    aborting = 0  # the next so many generations are cut off, as at a shutdown
    has_watermark = False
    is_greedy_after_first = False  # as EAGLE is on a CPU
    dropped = ()  # the fields that a gateway does not pass on
    rounding = 0.0  # how far a batch moves a logit
    most_tokens = CONTEXT  # in a reply, whatever is asked for

    def __init__(self, toy, kind="vllm", mode="raw", **attributes):
        self.toy, self.kind, self.mode = toy, kind, mode
        self.calls, self.lock, self.noise = 0, threading.Lock(), np.random.default_rng(0)
        self.dropped = ("logit_bias",) if kind == "router" else ()
        vars(self).update(attributes)

    def answer(self, path, body):
        """The status and the reply."""
        if path == "/v1/models":
            card = {"owned_by": self.kind, "max_model_len": CONTEXT}
            card = {"owned_by": "local"} if self.kind == "router" else card
            return 200, {"data": [{"id": NAME} | card]}
        if path == "/detokenize" and self.kind != "router":
            name = "prompt" if self.kind == "vllm" else "text"
            return 200, {name: self.toy.tokenizer.decode(body["tokens"])}
        if (self.kind, path) == ("vllm", "/v1/completions"):
            return self.vllm(self.passed_on(body))
        if (self.kind, path) == ("router", "/v1/completions"):
            return 422, "Failed to deserialize the JSON body: prompt: expected a string"
        if self.kind != "vllm" and path == "/generate":
            return self.sglang(self.passed_on(body), self.passed_on(body["sampling_params"]))
        return 404, {"detail": "Not Found"}

    def passed_on(self, fields):
        return {name: value for name, value in fields.items() if name not in self.dropped}

    def vllm(self, body):
        faults = {
            "Requested more logprobs than max allowed: 20": body["logprobs"] > 20,
            "Too many stop strings": len(body["stop"]) > 4,
            "temperature must be in [0, 2]": body["temperature"] > 2,
            "Over the maximum context length": len(body["prompt"]) + body["max_tokens"] > CONTEXT,
        }
        for message in filter(faults.get, faults):
            return 400, {"error": {"message": message}}
        settings = body | {"temperature": body["temperature"] and max(body["temperature"], 0.01)}
        steps, reason = self.generate(body["prompt"], settings, body["max_tokens"], body["seed"])
        figures = {
            "tokens": [f"token_id:{token}" for token, _ in steps],
            "token_logprobs": [shown[token] for token, shown in steps],
            "top_logprobs": [
                {f"token_id:{t}": shown[t] for t in [token, *likeliest(shown, body["logprobs"])]}
                for token, shown in steps
            ],
        }
        choice = {"text": self.text(steps), "logprobs": figures, "finish_reason": reason}
        return 200, {"choices": [choice]}

    def sglang(self, body, settings):
        ids, limit = body["input_ids"], settings["max_new_tokens"]
        if len(ids) > CONTEXT - 6 or len(ids) + limit > CONTEXT:
            return 400, {"error": {"message": "Over the maximum context length"}}
        settings = settings | {"watermarking": body.get("watermark", {}).get("enabled", True)}
        steps, reason = self.generate(ids, settings, limit, settings.get("sampling_seed"))
        figures = {
            "finish_reason": {"type": reason},
            "output_token_logprobs": [[shown[token], token, None] for token, shown in steps],
            "output_top_logprobs": [
                [[shown[t], t, None] for t in likeliest(shown, body["top_logprobs_num"])]
                for _, shown in steps
            ],
        }
        if wanted := body.get("token_ids_logprob"):
            figures["output_token_ids_logprobs"] = [
                [[shown[t], t, None] for t in wanted] for _, shown in steps
            ]
        return 200, {"text": self.text(steps), "meta_info": figures}

    def text(self, steps):
        return self.toy.written([token for token, _ in steps]).decode()

    def generate(self, prompt, settings, limit, seed):
        """Each token with the figures of its position, and the finish reason."""
        with self.lock:
            self.aborting, left = max(self.aborting - 1, 0), self.aborting
        if left:  # with no token, or with one that a later try would not draw
            tokens = [len(self.toy.pieces) - 1] * (left % 2 == 0)
            return [(token, self.figures(prompt, settings)[1]) for token in tokens], "abort"
        rng, ids, steps = np.random.default_rng(seed), list(prompt), []
        while len(steps) < min(limit, self.most_tokens):
            sampled, shown = self.figures(ids, settings)
            if self.has_watermark and settings.get("watermarking", True):
                rng = np.random.default_rng(ids[-4:])
            token = int(rng.choice(len(sampled), p=np.exp(sampled)))
            token = int(np.argmax(sampled)) if steps and self.is_greedy_after_first else token
            ids.append(token)
            steps.append((token, shown))
            if token == 0 or any(stop in self.text(steps) for stop in settings["stop"]):
                return steps, "stop"
        return steps, "length"

    def figures(self, ids, settings):
        """Those that it draws by, and those that it shows. What is not sent truncates."""
        raw = self.toy.logits(ids)
        if self.rounding:
            with self.lock:
                raw = raw + self.noise.uniform(-self.rounding, self.rounding, len(raw))
        biased = raw.copy()
        for token, bias in settings.get("logit_bias", {}).items():
            biased[int(token)] += np.clip(bias, -100, 100)
        tempered = special.log_softmax(biased / max(settings.get("temperature", 0.6), 1e-9))
        cuts = settings.get("top_k", 2), settings.get("top_p", 0.8), settings.get("min_p", 0.1)
        processed = truncated(tempered, *cuts)
        shown = {"raw": raw, "original": biased, "tempered": tempered, "processed": processed}
        figures = np.maximum(special.log_softmax(shown[self.mode]), -9999)
        return processed, figures.astype(np.float32).tolist()


def likeliest(figures, count):
    """No server promises an order among ties. Here the higher id is first."""
    return np.argsort(figures, kind="stable")[::-1][:count].tolist()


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
                if status == 308:
                    self.send_header("location", reply)
                self.send_header("content-length", str(len(text)))
                self.end_headers()
                self.wfile.write(text[: len(text) // 2] if failure == "cut" else text)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, address):
            """A client that gave up has closed its connection."""
            if not isinstance(sys.exception(), ConnectionError):
                super().handle_error(request, address)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
