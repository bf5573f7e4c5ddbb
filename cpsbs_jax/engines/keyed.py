"""The sampler beneath `cpsbs_jax.Sampler` and every job. Its caller says which keys to use."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cpsbs_jax.common import programs
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.keys import Seeds
from cpsbs_jax.engines.outputs import Outputs, tokens_of
from cpsbs_jax.engines.protocol import Capacity, Engine, Request, Workload
from cpsbs_jax.engines.system import System
from cpsbs_jax.engines.target import context_size, contexts
from cpsbs_jax.search.chunks import take
from cpsbs_jax.search.steps import PerToken, Rules, WithContext
from cpsbs_jax.types import Beams, Strategy


class KeyedSampler:
    """One method on one system, for any examples that the system has `read`."""

    def __init__(
        self,
        system: System,
        strategy: Strategy,
        examples: Sequence[Example],
        runs: int,
        per_token: PerToken | None = None,
    ):
        """It is sized for about `runs` runs of each of these, and grows if it is asked for more."""
        self.system, self.strategy, self._per_token = system, strategy, per_token
        how = system.distribution, system.resources, strategy
        self._prepare(Workload(*how, examples, runs))

    def _prepare(self, workload: Workload) -> None:
        self._workload, self._model = workload, self.system.model
        self._longest = max(workload.examples, key=lambda e: len(e.ids), default=Example(1))
        self._engine: Engine = self._model.engine(workload)

    @property
    def capacity(self) -> Capacity:
        return self._engine.capacity

    def windows(self, examples: Sequence[Example], skip: int) -> Iterator[Sequence[Example]]:
        """The examples in groups to draw together, from the group that holds the next after `skip`.

        The groups do not depend on `skip`, so a resumed job rounds exactly as an unbroken one.
        """
        size = self.capacity.examples
        for start in range(skip - skip % size, len(examples), size) if skip < len(examples) else ():
            yield examples[start : start + size]

    def pieces(self, runs: int) -> list[range]:
        """The numbers of one example's runs, in pieces whose results the memory holds."""
        size = self.capacity.runs
        return [range(first, min(first + size, runs)) for first in range(0, runs, size)]

    def draw(self, requests: Sequence[Request], seeds: Seeds) -> dict[int, Outputs]:
        """The results by line, for the examples that are not blank."""
        programs.make_room()
        requests = [request for request in requests if request.example.ids]
        self.grow_to([request.example for request in requests])
        outputs = self._draw(requests, seeds)
        if self.system.is_greedy:
            return {line: each.as_certain() for line, each in outputs.items()}
        return outputs

    def log_probs(self, examples: Sequence[Example], outputs: Sequence[list[int]]) -> np.ndarray:
        """For each example, log p [n] that a plain sample is exactly its output."""
        pairs = list(zip(examples, outputs, strict=True))
        possible = np.array([bool(e.ids) and self._could_give(e, y) for e, y in pairs], bool)
        scores = self.system.scorer.log_probs(
            [(e.ids, y) for e, y in itertools.compress(pairs, possible)]
        )
        if np.isnan(scores).any():
            raise FloatingPointError("the model gave NaN or infinite logits")
        log_probs = np.full(len(pairs), -np.inf)
        log_probs[possible] = scores
        return log_probs

    def _could_give(self, example: Example, tokens: list[int]) -> bool:
        return self.system.could_give(example, tokens)

    def grow_to(self, examples: Sequence[Example]) -> None:
        """It never shrinks, so a call like an earlier one compiles nothing."""
        known, longest = self._workload.examples, len(self._longest.ids)
        is_more = len(examples) > len(known) or any(len(e.ids) > longest for e in examples)
        if is_more:
            every = sorted([*known, *examples], key=lambda example: -len(example.ids))
            count = max(len(known), len(examples))
            self._prepare(self._workload._replace(examples=every[:count]))
        elif self._model is not self.system.model:  # a trainer has put in new weights
            self._prepare(self._workload)

    def _draw(self, requests: Sequence[Request], seeds: Seeds) -> dict[int, Outputs]:
        parts: dict[int, dict[int, Beams]] = {request.example.line: {} for request in requests}
        width = 0
        for part, beams in self._decode(requests, seeds):
            line = part.example.line
            if beams.failed.any():
                has_potential = self.system.distribution.potential is not None
                other = ", or the potential gave NaN or +inf" * has_potential
                raise FloatingPointError(
                    f"line {line}: the model gave NaN or infinite logits{other}"
                )
            parts[line][part.first] = beams
            self.system.model_rows[line] += int(beams.report["model_rows"].sum())
            width = max(width, beams.tokens.shape[-1])
        examples = (request.example for request in requests)
        return {e.line: self._outputs(e, _joined(parts[e.line], width)) for e in examples}

    def _decode(self, requests: Sequence[Request], seeds: Seeds) -> Iterator[tuple[Request, Beams]]:
        system, most = self.system, self.capacity.runs_in_request
        groups: dict[object, list[Request]] = {}
        for request in requests:
            groups.setdefault(system.target_key(request.example), []).append(request)
        for alike in groups.values():
            target, limit = system.target(alike[0].example), system.distribution.max_new_tokens
            rules = Rules(self.strategy, target, system.model.eos_ids, limit, self._per_token)
            alike = self._with_contexts(alike) if target.reads_context else alike
            parts = [part for request in alike for part in _split(request, most)]
            yield from self._engine.decode(rules, parts, seeds)

    def _with_contexts(self, requests: list[Request]) -> list[Request]:
        """With what comes before the output, for the processors that read it."""
        model = self.system.model
        size = context_size(model, self._longest.ids)
        table = contexts(model, [request.example.ids for request in requests], size)
        return [
            request._replace(given=WithContext(np.tile(row, (request.runs, 1)), request.given))  # type: ignore[arg-type]
            for request, row in zip(requests, table, strict=True)
        ]

    def _outputs(self, example: Example, beams: Beams, texts: list[str] | None = None) -> Outputs:
        tokens, system = tokens_of(beams), self.system
        before_end = np.arange(beams.tokens.shape[-1]) < (beams.length - beams.finished)[..., None]
        hidden = list(filter(system.model.tokenizer.hidden, np.unique(beams.tokens).tolist()))
        return Outputs(
            beams,
            tokens,
            texts=system.texts(example, tokens) if texts is None else texts,
            hides_tokens=np.asarray((np.isin(beams.tokens, hidden) & before_end).any(axis=(1, 2))),
            error_bars=self.strategy.error_bars,
            cut_rule=system.distribution.cut,
        )


def _split(request: Request, most: int) -> Iterator[Request]:
    for start in range(0, request.runs, most):
        given, runs = (
            take(request.given, slice(start, start + most)),
            min(request.runs - start, most),
        )
        yield Request(request.example, runs, given, request.first + start)


def _joined(by_first_run: dict[int, Beams], width: int) -> Beams:
    parts = [by_first_run[first].with_width(width) for first in sorted(by_first_run)]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
