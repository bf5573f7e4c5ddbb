"""A sampler to keep, and to call from a loop of your own."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.data.examples import Sources, examples_of
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model, as_ids
from cpsbs_jax.engines.system import System
from cpsbs_jax.records.kinds import Sample
from cpsbs_jax.records.results import Results
from cpsbs_jax.tasks.sample import Drawer, DrawOptions

_LINES = 2**31  # a run's key takes its line as an int32
_OnLine = TypeVar("_OnLine", Example, Sample)


class Sampler:
    """Draws K weighted sequences for any sources, again and again, and scores given ones.

    Args:
        model: From `load`, `from_transformers` or `from_flax`. A PyTorch model is read as its
            weights stand at each call.
        **options: Those of `sample`, but for `repeats`, `output` and `overwrite`.

    Example:
        >>> sampler = cpsbs_jax.Sampler(model, k=3, max_new_tokens=16)
        >>> (drawn,) = sampler.draw(["Thank you."])
        >>> best = drawn.hypotheses[0]
        >>> scored = sampler.log_prob(["Thank you."], [best.tokens])
        >>> bool(abs(scored[0] - best.log_prob) < 1e-4)
        True
    """

    def __init__(self, model: Model, **options: object):
        self._model, self._options = check_model(model), DrawOptions.of(options)
        # By whether the sources go through the chat template, which a list of messages asks for.
        self._drawers: dict[bool, Drawer] = {}
        self._calls = 0

    def draw(self, sources: Sources, names: Sequence[str] | None = None) -> Results[Sample]:
        """One run for each source, such that Σ weight·f(y) estimates E[f(y)].

        Each call is independent of those before it. Call number n, from 0, gives what `sample`
        gives as its repeat n, so the same seed repeats the whole series.

        Args:
            sources: As for `sample`.
            names: One for each source. A run is then fixed by the seed and its name, in whatever
                call and place it comes, and runs with different names are independent.
        """
        drawer, examples = self._ready_for(sources)
        for message in drawer.sampler.system.warnings(examples):
            warnings.warn(message, stacklevel=2)
        if names is None:
            samples = _drawn(drawer, examples, self._calls)
            self._calls += 1
            return Results(samples)
        if len(names) != len(examples):
            raise ValueError(f"expected {len(examples)} names, one for each source")
        named = _drawn(drawer, _on_lines(examples, _lines_for(names)), repeat=0)
        return Results(_on_lines(named, [example.line for example in examples]))

    def log_prob(self, sources: Sources, outputs: Sequence[Sequence[int]]) -> np.ndarray:
        """log p [n] that a plain sample is exactly y under these options; −inf if it cannot be.

        A constraint rules outputs out, and nothing is divided by its total.

        Args:
            sources: n of them, as for `sample`.
            outputs: One y for each, as a hypothesis's `tokens`.
        """
        if not self._model.has_logits:
            raise ValueError("log_prob needs full logits, which a server does not give")
        drawer, examples = self._ready_for(sources)
        tokens = [ids for ids in map(as_ids, outputs) if ids is not None]
        if not len(examples) == len(outputs) == len(tokens):
            raise ValueError(f"expected {len(examples)} outputs, each a list of token ids")
        return drawer.sampler.log_probs(examples, tokens)

    def _ready_for(self, sources: Sources) -> tuple[Drawer, list[Example]]:
        options = self._options
        examples = examples_of(sources, None, options.table, self._model.chat)
        if examples is None or any(example.prompt is None for example in examples):
            raise ValueError("the sources are missing")
        model = self._model.for_examples(examples)
        if drawer := self._drawers.get(model.chat):
            return drawer, drawer.sampler.system.read(examples)
        system = System(model, options.distribution, options.resources)
        examples = system.read(examples)
        drawer = Drawer(system, options, examples, runs=1)
        if any(example.ids for example in examples):  # blank ones do not show what is to come
            self._drawers[model.chat] = drawer
        return drawer, examples


def _drawn(drawer: Drawer, examples: Sequence[Example], repeat: int) -> list[Sample]:
    drawer.sampler.grow_to(examples)
    windows, runs = drawer.sampler.windows(examples, skip=0), range(repeat, repeat + 1)
    return [sample for window in windows for (sample,) in drawer.samples(window, runs)]


def _lines_for(names: Sequence[str]) -> list[int]:
    """The line that gives each name its key. Results come back by line, so no two are equal."""
    lines: dict[int, None] = {}
    for name in names:
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
        line = int.from_bytes(digest) % _LINES
        while line in lines:
            line = (line + 1) % _LINES
        lines[line] = None
    return list(lines)


def _on_lines(items: Sequence[_OnLine], lines: Sequence[int]) -> list[_OnLine]:
    return [dataclasses.replace(item, line=line) for item, line in zip(items, lines, strict=True)]
