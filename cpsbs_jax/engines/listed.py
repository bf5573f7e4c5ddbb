"""A sampler for examples that list their options. Each option is scored, so none is missed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from cpsbs_jax import steps
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keyed import KeyedSampler
from cpsbs_jax.engines.keys import Seeds, keys_from
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.protocol import Capacity, Pair, Request, Workload
from cpsbs_jax.grading.of_options import ScoredOption
from cpsbs_jax.strategies import Pivotal, ScoredBeam, Trunks
from cpsbs_jax.text.chat import begun_answer
from cpsbs_jax.text.scripts import is_unspaced
from cpsbs_jax.types import Beams, Strategy


class _Option(NamedTuple):
    label: str
    pair: Pair  # one way to write it


class ListedSampler(KeyedSampler):
    capacity = Capacity()

    def _prepare(self, workload: Workload) -> None:
        if isinstance(self.strategy, ScoredBeam) or workload.distribution.potential:
            raise ValueError("choices_field goes with no potential, and no score of beam search")
        self._scorer = self.system.model.option_scorer(workload)
        if isinstance(self.strategy, Trunks):  # there is nothing to branch from
            self.strategy = Pivotal(self.strategy.k)
        listed = [self._options(example) for example in workload.examples]
        self._most = max(map(len, listed), default=1)
        self._scorer.expect([option.pair for options in listed for option in options])

    def grow_to(self, examples: Sequence[Example]) -> None:
        """The scorer takes pairs of any size."""

    def _options(self, example: Example) -> list[_Option]:
        if not (example.ids and example.choices):
            return []
        if example.option_ids:
            pairs = zip(example.choices.texts, example.option_ids, strict=True)
            return [_Option(text, pair) for text, pair in pairs]
        return [
            _Option(label, pair)
            for label in example.choices.labels
            for spelling in example.choices.spellings(label)
            for pair in self._ways_to_write(example, spelling)
        ]

    def _could_give(self, example: Example, tokens: list[int]) -> bool:
        return any(option.pair[1] == tokens for option in self._options(example))

    def _ways_to_write(self, example: Example, label: str) -> list[Pair]:
        """A base model only goes on from its prompt. Any other model ends its answer, or stops."""
        model, options, prompt = self.system.model, self.system.distribution, example.prompt or ""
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

    def _draw(self, requests: Sequence[Request], seeds: Seeds) -> dict[int, Outputs]:
        listed = [self._options(request.example) for request in requests]
        scores = iter(self._scorer.score([option.pair for options in listed for option in options]))
        return {
            request.example.line: self._chosen(
                request, seeds, options, [next(scores) for _ in options]
            )
            for request, options in zip(requests, listed, strict=True)
        }

    def _chosen(
        self, request: Request, seeds: Seeds, options: list[_Option], scores: list[np.ndarray]
    ) -> Outputs:
        log_probs, model_log_probs = np.transpose(scores)
        if np.isnan(model_log_probs).any():
            raise FloatingPointError(
                f"line {request.example.line}: the model gave NaN or infinite logits"
            )
        index, log_weight = self._select(request, seeds, log_probs)
        valid = (index >= 0) & (log_probs[index] > -np.inf)
        written = [option.pair[1] for option in options]
        lengths = np.array(list(map(len, written)))
        self.system.model_rows[request.example.line] += int(lengths.sum())
        tokens = np.array([ids + [0] * (lengths.max() - len(ids)) for ids in written])
        log_prob, runs = np.where(valid, log_probs[index], -np.inf), request.runs
        fields: dict = {
            "tokens": tokens[index],
            "length": lengths[index] * valid,
            "log_prob": log_prob,
            "model_log_prob": model_log_probs[index],
            "log_weight": np.where(valid, log_weight, -np.inf) if self.strategy.weighted else None,
            "score": log_prob,
            "finished": valid,
            "valid": valid,
            "failed": np.zeros(runs, bool),
            "stepwise": None,
            "report": {"log_ceiling": np.full(runs, scipy.special.logsumexp(log_probs))},
        }
        labels = [options[place].label for place in index[valid]]
        outputs = self._outputs(request.example, Beams(**fields), labels)
        scored = map(ScoredOption, (option.label for option in options), log_probs.tolist())
        return dataclasses.replace(outputs, scored_options=list(scored))

    def _select(
        self, request: Request, seeds: Seeds, log_probs: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The option in each slot [runs, K], or −1, and its log-weight."""
        strategy, total = self.strategy, scipy.special.logsumexp(log_probs)
        is_exact = strategy.distinct and strategy.unbiased and strategy.k >= log_probs.size
        if is_exact or total == -np.inf:
            index = np.tile(np.argsort(-log_probs, kind="stable"), (request.runs, 1))
            return index, log_probs[index]
        logits = np.pad(
            log_probs - total, (0, max(self._most - log_probs.size, 0)), constant_values=-np.inf
        )
        lines, firsts = jnp.array([request.example.line]), jnp.array([request.first])
        keys = keys_from(jnp.uint32(seeds.seed), int(seeds.stream), lines, firsts, request.runs)[0]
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
