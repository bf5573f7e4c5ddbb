"""A `Sampler` for examples that list their options. Each option is scored, so none is missed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from cpsbs_jax import steps
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.keys import keys_from
from cpsbs_jax.engines.model import Model, Pair
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import PairScorer, Request, windows_of
from cpsbs_jax.strategies import ScoredBeam
from cpsbs_jax.text.chat import begun_answer
from cpsbs_jax.text.scripts import is_unspaced
from cpsbs_jax.types import Beams, Strategy

_WINDOW, _RUNS_IN_PIECE = 64, 1024


class _Option(NamedTuple):
    text: str
    pair: int  # its place among the job's pairs


class ListedSampler:
    def __init__(
        self,
        inputs: Inputs,
        strategy: Strategy,
        scorer_for: Callable[[Model, Sequence[Pair], TargetOptions], PairScorer],
    ):
        if isinstance(strategy, ScoredBeam) or inputs.options.potential:
            raise ValueError("choices_field goes with no potential, and no score of beam search")
        self._inputs, self._strategy = inputs, strategy
        self._pairs: list[Pair] = []
        self._options: dict[int, list[_Option]] = {}  # by line
        for example, ids in zip(inputs.examples, inputs.encoded, strict=True):
            if not (ids and example.choices):
                continue
            for label in example.choices.labels:
                ways = (self._ways_to_write(example, s) for s in example.choices.spellings(label))
                for pair in itertools.chain.from_iterable(ways):
                    option = _Option(label, len(self._pairs))
                    self._options.setdefault(example.line, []).append(option)
                    self._pairs.append(pair)
        self._most = max(map(len, self._options.values()), default=1)
        self._scorer = scorer_for(inputs.model, self._pairs, inputs.options)

    def _ways_to_write(self, example: Example, label: str) -> list[Pair]:
        """A base model only goes on from its prompt. Any other model ends its answer, or stops."""
        model, options, prompt = self._inputs.model, self._inputs.options, example.prompt or ""
        encode = functools.partial(model.encode_pair, example.line, prompt)
        if example.in_thought:
            raise ValueError(
                f"line {example.line}: options are scored with no thought before them, and here "
                "the prompt or thought_end opens one; turn thinking off, as with --chat_args"
            )
        if (begun := begun_answer(prompt)) and not (begun[-1].isspace() or is_unspaced(label[:1])):
            label = f" {label}"
        if model.is_base:
            last = prompt[-1:] if isinstance(prompt, str) else ""
            is_glued = last.isspace() or is_unspaced(label[:1])
            pairs = [encode(label if is_glued else f" {label}", end_token=False)]
        else:
            pairs = [encode(label, end_token=True)]
            source, unended = encode(label, end_token=False)
            controls = model.tokenizer.pieces.controls
            for stop in options.stops:
                is_token = stop in controls
                pair = (
                    (source, [*unended, controls[stop]])
                    if is_token
                    else encode(label + stop, False)
                )
                pairs += [] if pair in pairs else [pair]
        if "max_new_tokens" in options.given and len(pairs[0][1]) > options.max_new_tokens:
            raise ValueError(
                f"line {example.line} has an option of {len(pairs[0][1])} tokens, and "
                f"max_new_tokens is {options.max_new_tokens}; leave that out"
            )
        return pairs

    def windows(self, skip: int) -> Iterator[Sequence[Example]]:
        return windows_of(self._inputs.examples, _WINDOW, skip)

    def pieces(self, runs: int) -> list[range]:
        return [range(n, min(n + _RUNS_IN_PIECE, runs)) for n in range(0, runs, _RUNS_IN_PIECE)]

    def draw(self, requests: Sequence[Request], stream: int = 0) -> dict[int, Outputs]:
        requests = [request for request in requests if request.line in self._options]
        scores = self._scorer.score([each.pair for r in requests for each in self._options[r.line]])
        return {request.line: self._outputs(request, stream, scores) for request in requests}

    def _outputs(self, request: Request, stream: int, scores: dict[int, tuple]) -> Outputs:
        options = self._options[request.line]
        log_probs, model_log_probs = np.array([scores[option.pair] for option in options]).T
        if np.isnan(model_log_probs).any():
            raise FloatingPointError(f"line {request.line}: the model gave NaN or infinite logits")
        index, log_weight = self._select(request, stream, log_probs)
        valid = (index >= 0) & (log_probs[index] > -np.inf)
        written = [self._pairs[option.pair][1] for option in options]
        lengths = np.array(list(map(len, written)))
        self._inputs.model_rows[request.line] += int(lengths.sum())
        tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in written])
        log_prob, runs = np.where(valid, log_probs[index], -np.inf), request.runs
        fields: dict = {
            "tokens": tokens[index],
            "length": lengths[index] * valid,
            "log_prob": log_prob,
            "model_log_prob": model_log_probs[index],
            "log_weight": np.where(valid, log_weight, -np.inf) if self._strategy.weighted else None,
            "score": log_prob,
            "finished": valid,
            "valid": valid,
            "failed": np.zeros(runs, bool),
            "stepwise": None,
            "report": {"log_ceiling": np.full(runs, special.logsumexp(log_probs))},
        }
        outputs = Outputs(self._inputs.model, self._inputs.options, Beams(**fields), self._strategy)
        outputs.texts = [options[i].text for i in index[valid]]
        return outputs

    def _select(
        self, request: Request, stream: int, log_probs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The option in each slot [runs, K], or −1, and its log-weight."""
        strategy, total = self._strategy, special.logsumexp(log_probs)
        is_exact = strategy.distinct and strategy.unbiased and strategy.k >= log_probs.size
        if is_exact or total == -np.inf:
            index = np.tile(np.argsort(-log_probs, kind="stable"), (request.runs, 1))
            return index, log_probs[index]
        logits = np.pad(
            log_probs - total, (0, self._most - log_probs.size), constant_values=-np.inf
        )
        lines, firsts = jnp.array([request.line]), jnp.array([request.first])
        seed = jnp.uint32(self._inputs.options.seed)
        keys = keys_from(seed, stream, lines, firsts, request.runs)[0]
        beams = jax.device_get(_one_step(strategy, keys, logits.astype(np.float32)))
        log_weight = beams.log_prob if beams.log_weight is None else beams.log_weight
        return np.where(beams.valid, beams.tokens[..., 0], -1), log_weight + total


@jax.jit
def _one_step(strategy: Strategy, keys: Array, logits: Array) -> Beams:
    """The strategy's runs on a model whose every output is one token: an option's number."""

    def run(key: Array) -> Beams:
        state = steps.init(key, strategy, max_new_tokens=1, eos_ids=())
        return steps.finish(steps.advance(state, logits)[0])

    return jax.vmap(run)(keys)
