"""A model in a server: our tokenizer, and what the server was found to be and to report."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.server import client
from cpsbs_jax.engines.server.client import Client, Json, Refused
from cpsbs_jax.engines.server.dialects import DIALECTS, Dialect, LlamaCpp, Position, Query, Sglang
from cpsbs_jax.engines.server.figures import LISTED, Listing, Reporting, Sampling
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.text.tokenizer import Tokenizer

_TOKENS_COMPARED = 64
_PROBE, _PROBE_TEMPERATURE, _PROBE_TRIES = "a list of the words", 2.0, 40


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ServerModel(Model):
    client: Client = dataclasses.field(repr=False)
    dialect: Dialect = dataclasses.field(repr=False)
    served_as: str
    ends: tuple[int, ...]
    size: int
    context: int | None
    concurrency: int
    reporting: Reporting | None = None

    backend, default_method, has_logits = "server", "trunks", False

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.ends

    @property
    def vocabulary(self) -> int:
        return self.size

    @property
    def continues_prompt(self) -> bool:
        return True

    @property
    def fingerprint(self) -> str:
        """A server does not show its weights, so this is only their name."""
        return self.served_as

    def check_positions(self, line: int, prompt: int, output: int) -> None:
        if self.context and prompt + output > self.context:
            raise ValueError(
                f"line {line} needs {prompt:,} tokens for its prompt and {output:,} for its output "
                f"(see max_new_tokens), which exceeds the server's context size of {self.context:,}"
            )

    def check_coverage(self) -> None:
        raise ValueError("a server gives no attention, which a coverage penalty needs")

    def ask(self, query: Query, given_up: threading.Event | None = None) -> list[Position]:
        return self.read(self.client.call(self.dialect.path, self.dialect.body(query), given_up))

    def read(self, reply: Json) -> list[Position]:
        try:
            positions = self.dialect.positions(reply, self.token_bytes)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError):
            positions = []
        if not positions:
            raise ValueError(
                f"the server at {self.client.url} does not give token ids and their probabilities "
                f"as {self.dialect.name} does"
            )
        if max(max(each.token, *each.listing or [0]) for each in positions) >= self.size:
            raise ValueError(_other_tokens(f"it has more than this one's {self.size:,}"))
        return positions


def connect(
    url: str, name: str, served_model: str | None, checkpoint: Checkpoint, **common: Any
) -> ServerModel:
    """Finds out what the server is, and refuses one that has other tokens than `checkpoint`."""
    config, tokenizer = checkpoint.settings("config.json"), checkpoint.tokenizer()
    if config.get("is_encoder_decoder") or config.get("model_type") in ("t5", "bart"):
        raise ValueError(f"{name} has an encoder; give --model, with the served model's tokenizer")
    own = Client(url)
    card, dialect = _card(own, name, served_model)
    ends = _end_ids(checkpoint, tokenizer)
    declared = config.get("text_config", config).get("vocab_size", 0)
    model = ServerModel(
        client=own,
        dialect=dialect,
        served_as=card["id"],
        ends=ends,
        size=max(declared, tokenizer.pieces.size),
        context=card.get("max_model_len") or card.get("meta", {}).get("n_ctx"),
        tokenizer=tokenizer,
        checkpoint=checkpoint,
        **common,
    )
    _check_tokens(model)
    reporting = _reporting(model)
    own.patience = client.PATIENCE
    return dataclasses.replace(model, reporting=reporting)


def _card(own: Client, name: str, served_model: str | None) -> tuple[Json, Dialect]:
    """The server's entry for the model."""
    try:
        cards = {card["id"]: card for card in own.call("/v1/models")["data"]}
        first = next(iter(cards.values()))
    except (KeyError, TypeError, StopIteration):
        raise ValueError(f"the server at {own.url} lists no models") from None
    dialect, wanted = DIALECTS.get(first.get("owned_by"), DIALECTS["vllm"]), served_model or name
    if wanted in cards:
        if isinstance(dialect, Sglang) and cards[wanted].get("parent"):
            raise ValueError(f"{wanted} is an adapter; serve it merged into its model")
        return cards[wanted], dialect
    # llama.cpp calls its one model by its file's name.
    if isinstance(dialect, LlamaCpp) and len(cards) == 1 and served_model is None:
        return first, dialect
    raise ValueError(
        f"the model {wanted} does not exist on the server at {own.url}, which serves "
        f"{', '.join(cards)}; give that name as served_model"
    )


def _end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = checkpoint.special_id("eos_token_id")
    if ids is None:
        token = checkpoint.settings("tokenizer_config.json").get("eos_token", "")
        ids = tokenizer.pieces.controls.get(token["content"] if isinstance(token, dict) else token)
    if ids is None:
        raise ValueError(f"{checkpoint} names no end token")
    return tuple(np.ravel(ids).tolist())


def _check_tokens(model: ServerModel) -> None:
    """Words from all over the vocabulary must mean the same to the server."""
    plain = [token for token, piece in enumerate(model.token_bytes) if piece.strip().isalnum()]
    ids: Sequence[int] = plain[:: -max(len(plain) // _TOKENS_COMPARED, 1)]
    try:
        reply = model.client.call("/detokenize", {"model": model.served_as, "tokens": ids})
        theirs = reply.get("content") or reply.get("prompt") or reply.get("text") or ""
    except Refused as error:
        if error.status not in (404, 405):
            raise
        # A gateway may hide that endpoint. An output's text then shows what its ids mean.
        reply = model.client.call(model.dialect.path, model.dialect.body(_probe(model, limit=16)))
        ids, theirs = [each.token for each in model.read(reply)], model.dialect.text(reply)
    ours = model.tokenizer.decode(ids)
    if _letters(ours) != _letters(theirs):
        raise ValueError(_other_tokens(f"it reads {theirs[:30]!r} for {ours[:30]!r}"))


def _letters(text: str) -> str:
    return "".join(c for c in text if c.isascii() and c.isalnum())


def _other_tokens(evidence: str) -> str:
    return f"the server's tokens are not those of the model's tokenizer: {evidence}"


def _probe(model: ServerModel, limit: int = 1, **sampling: Any) -> Query:
    prompt = model.tokenizer.encode(_PROBE) or [0]
    return Query(model.served_as, prompt, limit, Sampling(**sampling), 0, LISTED)


def _reporting(model: ServerModel) -> Reporting:
    """Servers have flags for when they take their figures, and do not say how those are set."""

    def listing(**sampling: Any) -> Listing:
        query = _probe(model, **sampling)
        for seed in range(_PROBE_TRIES):
            # A bias on the end token would spoil the test, so another seed has to do.
            if found := model.ask(query._replace(seed=seed))[0].listing:
                return found
        raise ValueError(f"the server at {model.client.url} lists no tokens")

    plain, warm = listing(), listing(temperature=_PROBE_TEMPERATURE)
    if not 0 < sum(plain.values()) < 1.02:
        raise ValueError("the server lists logits, and not probabilities; see its --logprobs-mode")
    both = sorted(
        (token for token in plain if plain[token] and warm.get(token)), key=plain.__getitem__
    )
    gap, warm_gap = (math.log(own[both[-1]] / own[both[0]]) for own in (plain, warm))
    is_tempered = warm_gap < gap * (1 + 1 / _PROBE_TEMPERATURE) / 2
    if isinstance(model.dialect, LlamaCpp):  # its figures follow all of the settings, or none
        return Reporting(is_tempered, is_tempered)
    cut = listing(temperature=_PROBE_TEMPERATURE, top_k=2)
    return Reporting(is_tempered, sum(p > 0 for p in cut.values()) <= 2 < len(both))
