"""How each kind of server is asked for a continuation, and how its reply is read.

Prompts and outputs travel as ids, as text does not always come back as the same tokens. Every
setting is sent, as each server has defaults that truncate.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from cpsbs_jax.engines.server.client import Json
from cpsbs_jax.engines.server.figures import Listing, Sampling

BAN = -100.0  # as a bias; vLLM allows no more


class Query(NamedTuple):
    model: str
    prompt: Sequence[int]
    limit: int
    sampling: Sampling
    seed: int
    listed: int
    bias: Mapping[int, float] = {}
    stops: Sequence[str] = ()
    stop_ids: Sequence[int] = ()


class Position(NamedTuple):
    token: int
    own: float = math.nan  # the server's probability for it
    listing: Listing | None = None


class Dialect(Protocol):
    name: str
    path: str
    combines_truncations: bool  # whether it applies several in our order
    has_gaps: bool  # whether it lists nothing at some positions

    def body(self, query: Query) -> Json: ...

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]: ...

    def text(self, reply: Json) -> str: ...


def _common(query: Query) -> Json:
    """What vLLM and SGLang call by the same names."""
    temperature, top_k, top_p, min_p = query.sampling
    return {
        "temperature": temperature,
        "top_k": top_k or -1,
        "top_p": top_p or 1.0,
        "min_p": min_p or 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "n": 1,
        "ignore_eos": False,
        "stop": list(query.stops),
        "stop_token_ids": list(query.stop_ids),
    } | ({"logit_bias": {str(t): bias for t, bias in query.bias.items()}} if query.bias else {})


class Vllm:
    name, path, combines_truncations, has_gaps = "vLLM", "/v1/completions", False, False

    def body(self, query: Query) -> Json:
        return _common(query) | {
            "model": query.model,
            "prompt": list(query.prompt),
            "max_tokens": query.limit,
            "min_tokens": 0,
            "seed": query.seed,
            "logprobs": query.listed,
            "return_tokens_as_token_ids": True,
        }

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        def id_of(name: str) -> int:
            return int(name.partition("token_id:")[2])

        figures = reply["choices"][0]["logprobs"]
        each = zip(
            figures["tokens"], figures["token_logprobs"], figures["top_logprobs"], strict=True
        )
        return [
            Position(id_of(name), math.exp(own), {id_of(n): math.exp(p) for n, p in top.items()})
            for name, own, top in each
        ]

    def text(self, reply: Json) -> str:
        return reply["choices"][0]["text"]


class Sglang:
    """Its own endpoint, as only that one lists ids."""

    name, path, combines_truncations, has_gaps = "SGLang", "/generate", False, False

    def body(self, query: Query) -> Json:
        own = {"max_new_tokens": query.limit, "min_new_tokens": 0, "sampling_seed": query.seed}
        return {
            "input_ids": list(query.prompt),
            "sampling_params": _common(query) | own,
            "return_logprob": True,
            "top_logprobs_num": query.listed,
        }

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        figures = reply["meta_info"]
        each = zip(figures["output_token_logprobs"], figures["output_top_logprobs"], strict=True)
        return [
            Position(token, math.exp(own), {t: math.exp(p) for p, t, _ in top if p is not None})
            for (own, token, _), top in each
        ]

    def text(self, reply: Json) -> str:
        return reply["text"]


class LlamaCpp:
    """Its own endpoint, as the common one drops a token that ends inside a character."""

    name, path, combines_truncations, has_gaps = "llama.cpp", "/completion", True, True
    # It parses every output as a chat, and fails on one that is not whole UTF-8. This parser reads
    # nothing. Without it, no such output could ever be drawn.
    _NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})

    def body(self, query: Query) -> Json:
        temperature, top_k, top_p, min_p = query.sampling
        cuts = {"top_k": top_k or 0, "top_p": top_p or 1.0, "min_p": min_p or 0.0}
        return cuts | {
            "model": query.model,
            "prompt": list(query.prompt),
            "n_predict": query.limit,
            "seed": query.seed,
            "samplers": ["temperature", *cuts],  # so its penalties are off
            "temperature": temperature,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "min_keep": 0,
            "ignore_eos": False,
            "logit_bias": [[t, False if bias == BAN else bias] for t, bias in query.bias.items()],
            "stop": list(query.stops),
            "n_probs": query.listed,
            "post_sampling_probs": True,
            "return_tokens": True,
            "chat_parser": self._NO_PARSER,
            "response_fields": ["content", "tokens", "completion_probabilities"],
        }

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        """It lists nothing for a token that ends inside a character, or in a stop string."""
        entries, written, found = iter(reply.get("completion_probabilities", ())), b"", []
        for token in reply["tokens"]:
            written = written[-3:] + token_bytes[token]
            entry = None if _ends_inside_a_character(written) else next(entries, None)
            if entry and entry["id"] == token:
                listing = {each["id"]: each["prob"] for each in entry["top_probs"]}
                found.append(Position(token, entry["prob"], listing))
            else:
                entries = iter(()) if entry else entries  # out of step, so the others are no use
                found.append(Position(token))
        return found

    def text(self, reply: Json) -> str:
        return reply["content"]


def _ends_inside_a_character(text: bytes) -> bool:
    """As llama.cpp judges it: a character begins in the last bytes, and needs more than follow."""
    firsts = {2: range(0xC0, 0xE0), 3: range(0xE0, 0xF0), 4: range(0xF0, 0xF8)}
    return any(byte in own for size, own in firsts.items() for byte in text[1 - size :])


# By the `owned_by` of a server's models. Any other is asked as vLLM is.
DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang(), "llamacpp": LlamaCpp()}
