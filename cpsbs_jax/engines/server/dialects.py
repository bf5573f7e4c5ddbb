"""How each kind of server is asked for a continuation, and how its reply is read.

Prompts and outputs travel as ids, as text does not always come back as the same tokens. Every
setting is sent, as each server has defaults that truncate.
"""

import abc
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cpsbs_jax.engines.server.client import Json
from cpsbs_jax.engines.server.listings import LISTED, Listing, Sampling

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
    wanted: Sequence[int] = ()  # to be listed however unlikely, by a server that can do that


class Position(NamedTuple):
    """One drawn token. llama.cpp leaves some with no list."""

    token: int
    chance: float = math.nan  # the server's probability for it
    listing: Listing | None = None


class Unwanted(ValueError):
    """The reply shows a setting of the server's that no request can undo."""


class Dialect(abc.ABC):
    name: str
    path: str
    combines_truncations = False  # whether it applies several in our order
    has_gaps = False  # whether it lists nothing at some positions
    temperatures = 0.0, math.inf  # those that it obeys
    context_margin = 0  # the positions that it reports and does not let us use

    @abc.abstractmethod
    def body(self, query: Query) -> Json: ...

    @abc.abstractmethod
    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]: ...

    @abc.abstractmethod
    def text(self, reply: Json) -> str: ...

    def is_aborted(self, reply: Json) -> bool:
        """Whether the server dropped the request, and sent what it had under a good status."""
        return False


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


class Vllm(Dialect):
    name, path = "vLLM", "/v1/completions"
    temperatures = 0.01, 2.0
    _MOST_STOPS = 4  # they only save time, as we look for all of them in the reply

    def body(self, query: Query) -> Json:
        return _common(query) | {
            "model": query.model,
            "prompt": list(query.prompt),
            "max_tokens": query.limit,
            "min_tokens": 0,
            "seed": query.seed,
            "stop": list(query.stops[: self._MOST_STOPS]),
            "watermarking": False,
            "logprobs": query.listed,
            "return_tokens_as_token_ids": True,
        }

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        def id_of(name: str) -> int:
            return int(name.partition("token_id:")[2])

        figures, positions = reply["choices"][0]["logprobs"], []
        each = zip(
            figures["tokens"], figures["token_logprobs"], figures["top_logprobs"], strict=True
        )
        for name, log_prob, top in each:
            listing = {id_of(other): math.exp(figure) for other, figure in top.items()}
            # It adds the drawn token to its list, which must not depend on the draw.
            if len(listing) > LISTED:
                del listing[id_of(name)]
            positions.append(Position(id_of(name), math.exp(log_prob), listing))
        return positions

    def text(self, reply: Json) -> str:
        return reply["choices"][0]["text"]

    def is_aborted(self, reply: Json) -> bool:
        return reply["choices"][0]["finish_reason"] in ("abort", "error")


class Sglang(Dialect):
    """Its native endpoint, as only that one lists ids."""

    name, path = "SGLang", "/generate"
    temperatures, context_margin = (1e-6, math.inf), 6

    def body(self, query: Query) -> Json:
        lengths = {"max_new_tokens": query.limit, "min_new_tokens": 0}
        return {
            "input_ids": list(query.prompt),
            "sampling_params": _common(query) | lengths | {"sampling_seed": query.seed},
            "watermark": {"enabled": False},
            "return_logprob": True,
            "top_logprobs_num": query.listed,
        } | ({"token_ids_logprob": list(query.wanted)} if query.wanted else {})

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        figures, positions = reply["meta_info"], []
        drawn, tops = figures["output_token_logprobs"], figures["output_top_logprobs"]
        wanted = figures.get("output_token_ids_logprobs") or [[]] * len(drawn)
        for (log_prob, token, _), top, more in zip(drawn, tops, wanted, strict=True):
            listing = {t: math.exp(p) for p, t, _ in [*top, *more] if p is not None}
            positions.append(Position(token, math.exp(log_prob), listing))
        return positions

    def text(self, reply: Json) -> str:
        return reply["text"]

    def is_aborted(self, reply: Json) -> bool:
        return reply["meta_info"]["finish_reason"]["type"] == "abort"


class LlamaCpp(Dialect):
    """Its native endpoint, as the common one drops a token that ends inside a character."""

    name, path, combines_truncations, has_gaps = "llama.cpp", "/completion", True, True
    _GRAMMAR = "generation_settings/grammar"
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
            "speculative.n_max": 0,  # some builds draft all the same
            "ignore_eos": False,
            "logit_bias": [[t, False if bias == BAN else bias] for t, bias in query.bias.items()],
            "stop": list(query.stops),
            "n_probs": query.listed,
            "post_sampling_probs": True,
            "return_tokens": True,
            "chat_parser": self._NO_PARSER,
            "response_fields": ["content", "tokens", "completion_probabilities", self._GRAMMAR],
        }

    def positions(self, reply: Json, token_bytes: Sequence[bytes]) -> list[Position]:
        """It lists nothing for a token that ends inside a character, or in a stop string.

        With a draft model, its lists after the first are empty.
        """
        if reply.get(self._GRAMMAR):
            raise Unwanted("llama-server was started with a grammar or a schema; leave that out")
        entries, written, positions = iter(reply.get("completion_probabilities", ())), b"", []
        for token in reply["tokens"]:
            written = written[-3:] + token_bytes[token]
            entry = None if _ends_inside_a_character(written) else next(entries, None)
            if entry and entry["id"] == token:
                listing = {each["id"]: each["prob"] for each in entry["top_probs"]}
                positions.append(Position(token, entry["prob"], listing))
            else:
                entries = iter(()) if entry else entries  # out of step, so the others are no use
                positions.append(Position(token))
        return positions

    def text(self, reply: Json) -> str:
        return reply["content"]


def _ends_inside_a_character(text: bytes) -> bool:
    """As llama.cpp judges it: a character begins in the last bytes, and needs more than follow."""
    firsts = {2: range(0xC0, 0xE0), 3: range(0xE0, 0xF0), 4: range(0xF0, 0xF8)}
    return any(byte in starts for size, starts in firsts.items() for byte in text[1 - size :])


# By the `owned_by` of a server's models. Behind a gateway of another name, each is tried in turn.
DIALECTS: dict[str, Dialect] = {"vllm": Vllm(), "sglang": Sglang(), "llamacpp": LlamaCpp()}
