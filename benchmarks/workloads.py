"""The estimates that the efficiency benchmark asks for. The prompts are model-written."""

import dataclasses
from collections.abc import Iterator

import numpy as np

import cpsbs_jax
from benchmarks.settings import Settings
from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.loading import DEFAULT_PREFIX
from cpsbs_jax.grading.metrics import Metric, text_metric

BUDGET = 64
FLAN, SMOL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = ["Name a good book about the sea.", "Why is the sky blue?", "Say hello to my aunt."]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: str
    pairs: list[tuple[str, list[str]]]  # each source, and its references
    metric: str | Metric
    max_new_tokens: int
    temperatures: tuple[float, ...]
    runs: int  # of ours, for its variance
    arithmetic_runs: int  # they also give the variance of one independent sample
    prefix: str = ""
    chat: bool = False
    timed: int | None = None  # every system is timed on this many inputs; by default on all

    @property
    def sources(self) -> list[str]:
        return [source for source, _ in self.pairs]

    def first(self, count: int | None) -> "Workload":
        return dataclasses.replace(self, pairs=self.pairs[:count])

    def load(self) -> cpsbs_jax.Model:
        return cpsbs_jax.load(self.model, prefix=self.prefix, chat=self.chat)

    def values(self, line: int, texts: list[str]) -> np.ndarray:
        """The metric, computed once for each distinct text."""
        (source, references), distinct = self.pairs[line - 1], list(dict.fromkeys(texts))
        found = text_metric(self.metric)(
            distinct, Example(line, references=references, text=source)
        )
        by_text = dict(zip(distinct, found, strict=True))
        return np.array([by_text[text] for text in texts], float)


def words(text: str, references: list[str]) -> int:
    return len(text.split())


def workloads(settings: Settings) -> Iterator[Workload]:
    def sentences(lengths: range, count: int) -> list[tuple[str, list[str]]]:
        pairs = settings.pairs(lengths)
        return [(source, [target]) for source, target in pairs[:: len(pairs) // count][:count]]

    t5, warm = settings.model, (0.7, 1.0)
    short, long = sentences(range(10, 21), 12), sentences(range(30, 41), 5)
    yield Workload("short", t5, short, "bleu", 96, (0.3, *warm), 16, 3, DEFAULT_PREFIX, timed=6)
    questions = settings.asked(100)
    yield Workload("questions", FLAN, questions, "exact_match", 16, warm, 3, 0, timed=20)
    yield Workload("long", t5, long, "bleu", 128, (1.0,), 10, 2, DEFAULT_PREFIX, timed=2)
    prompts: list[tuple[str, list[str]]] = [(prompt, []) for prompt in _PROMPTS]
    yield Workload("chat", SMOL, prompts, words, 48, (1.0,), 6, 2, chat=True)
