"""A model in a server: our tokenizer, and the connection to what the server holds."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.protocol import Engine, PairScorer, Workload
from cpsbs_jax.engines.server import client, probes
from cpsbs_jax.engines.server.client import Client, Json, Refused
from cpsbs_jax.engines.server.connection import Connection
from cpsbs_jax.engines.server.dialects import DIALECTS, Dialect
from cpsbs_jax.engines.server.endpoint import Endpoint, Unreadable, other_tokens
from cpsbs_jax.engines.server.engine import LetterScorer, ServerEngine
from cpsbs_jax.models.checkpoint import Checkpoint
from cpsbs_jax.text.tokenizer import Tokenizer

_TOKENS_COMPARED, _TOKENS_WRITTEN = 64, 16
_NEEDS_KEY, _NO_SUCH_PATH = (401, 403), (404, 405)
_OTHER_KIND = "does not answer as vLLM, SGLang or llama.cpp does"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ServerModel(Model):
    server: Connection = dataclasses.field(repr=False)

    backend, default_method, has_logits = "server", "trunks", False

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.server.eos_ids

    @property
    def vocabulary(self) -> int:
        return self.server.vocabulary

    @property
    def continues_prompt(self) -> bool:
        return True

    @property
    def fingerprint(self) -> str:
        """A server does not show its weights, so this is only their name. See `probe`."""
        return self.server.endpoint.served_as

    @property
    def probe(self) -> probes.Probe:
        return self.server.probe

    def agrees_with(self, probe: probes.Probe | None) -> bool:
        if probe is None:
            return True
        self.server.check_unchanged()  # it may have been loaded long ago
        return probes.agree(self.probe, probe)

    def check_positions(self, line: int, prompt: int, output: int) -> None:
        context = self.server.context
        if context and prompt + output > context:
            raise ValueError(
                f"line {line} needs {prompt:,} tokens for its prompt and {output:,} for its output "
                f"(see max_new_tokens), which exceeds the server's context size of {context:,}"
            )

    def check_coverage(self) -> None:
        raise ValueError("a server gives no attention, which a coverage penalty needs")

    def engine(self, workload: Workload) -> Engine:
        return ServerEngine(self.server, workload)

    def option_scorer(self, workload: Workload) -> PairScorer:
        return LetterScorer(self.server, workload)


def connect(
    url: str, name: str, served_model: str | None, checkpoint: Checkpoint, concurrency: int
) -> Connection:
    """Finds out what the server is, and refuses one that has other tokens than `checkpoint`."""
    config, tokenizer = checkpoint.settings("config.json"), checkpoint.tokenizer()
    if config.get("is_encoder_decoder") or config.get("model_type") in ("t5", "bart"):
        raise ValueError(f"{name} has an encoder; give --model, with the served model's tokenizer")
    server = Client(url)
    card, ends = _card(server, name, served_model), _end_ids(checkpoint, tokenizer)
    declared = config.get("text_config", config).get("vocab_size", 0)
    token_bytes = tokenizer.token_bytes(max(declared, tokenizer.pieces.size))
    owner = card.get("owned_by")
    dialects: list[Dialect] = [DIALECTS[owner]] if owner in DIALECTS else list(DIALECTS.values())
    endpoint = _answering(
        [Endpoint(server, d, card["id"], tokenizer, token_bytes) for d in dialects]
    )
    _check_tokens(endpoint)
    context = card.get("max_model_len") or card.get("meta", {}).get("n_ctx")
    context = context and context - endpoint.dialect.context_margin
    connection = Connection(endpoint, ends, context, concurrency)
    server.patience = client.PATIENCE
    return connection


def _card(server: Client, name: str, served_model: str | None) -> Json:
    """The server's entry for the model."""
    try:
        cards = {card["id"]: card for card in server.call("/v1/models")["data"]}
        first = next(iter(cards.values()))
    except (KeyError, TypeError, StopIteration, Refused) as error:
        if isinstance(error, Refused) and error.status not in _NO_SUCH_PATH:
            raise
        raise ValueError(f"the server at {server.url} {_OTHER_KIND}: it lists no models") from None
    owner, wanted = first.get("owned_by"), served_model or name
    if wanted in cards:
        if owner == "sglang" and cards[wanted].get("parent"):
            raise ValueError(f"{wanted} is an adapter; serve it merged into its model")
        return cards[wanted]
    # llama.cpp calls its one model by its file's name.
    if owner == "llamacpp" and len(cards) == 1 and served_model is None:
        return first
    raise ValueError(
        f"the model {wanted} does not exist on the server at {server.url}, which serves "
        f"{', '.join(cards)}; give that name as served_model"
    )


def _answering(candidates: Sequence[Endpoint]) -> Endpoint:
    """The first whose dialect the server speaks, as a gateway does not say what is behind it."""
    if len(candidates) == 1:
        return candidates[0]
    reasons, url = [], candidates[0].client.url
    for endpoint in candidates:
        try:
            endpoint.ask(endpoint.query(probes.PROMPTS[0]))
            return endpoint
        except (Refused, Unreadable) as error:
            if isinstance(error, Refused) and error.status in _NEEDS_KEY:
                raise
            reasons.append(str(error).removeprefix(f"the server at {url} "))
    raise ValueError(f"the server at {url} {_OTHER_KIND}: it {reasons[0]}")


def _end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = checkpoint.special_id("eos_token_id")
    if ids is None:
        token = checkpoint.settings("tokenizer_config.json").get("eos_token", "")
        ids = tokenizer.pieces.controls.get(token["content"] if isinstance(token, dict) else token)
    if ids is None:
        raise ValueError(f"{checkpoint} names no end token")
    return tuple(np.ravel(ids).tolist())


def _check_tokens(endpoint: Endpoint) -> None:
    """Words from all over the vocabulary must mean the same to the server."""
    plain = [token for token, piece in enumerate(endpoint.token_bytes) if piece.strip().isalnum()]
    ids = plain[:: -max(len(plain) // _TOKENS_COMPARED, 1)]
    try:
        reply = endpoint.client.call("/detokenize", {"model": endpoint.served_as, "tokens": ids})
        theirs = reply.get("content") or reply.get("prompt") or reply.get("text") or ""
    except Refused as error:
        if error.status not in _NO_SUCH_PATH:
            raise
        # A gateway may hide that endpoint. An output's text then shows what its ids mean.
        reply = endpoint.reply(endpoint.query(probes.PROMPTS[0], _TOKENS_WRITTEN))
        ids, theirs = [each.token for each in endpoint.read(reply)], endpoint.dialect.text(reply)
    ours = endpoint.tokenizer.decode(ids)
    if _letters(ours) != _letters(theirs):
        raise ValueError(other_tokens(f"it reads {theirs[:30]!r} for {ours[:30]!r}"))


def _letters(text: str) -> str:
    return "".join(c for c in text if c.isascii() and c.isalnum())
