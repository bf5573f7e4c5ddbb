"""The estimates that the efficiency benchmark asks for. The prompts are model-written."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

import cpsbs_jax
from benchmarks.settings import Settings
from cpsbs_jax.data.example import Example
from cpsbs_jax.data.tables import read_table
from cpsbs_jax.engines.loading import DEFAULT_PREFIX
from cpsbs_jax.grading.metrics import Metric, text_metric
from cpsbs_jax.grading.options import GradingOptions

FLAN, SMOL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = ["Name a good book about the sea.", "Why is the sky blue?", "Say hello to my aunt."]
_SUM, _LAST_NUMBER = "{Body}. {Question} Think step by step.", r"-?\d[\d,]*(?:\.\d+)?"


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: str
    pairs: list[tuple[str, list[str]]]  # each source, and its references
    metric: str | Metric
    max_new_tokens: int
    temperatures: tuple[float, ...]
    runs: int  # of ours, for its intervals and their coverage
    budget: int = 64
    prefix: str = ""
    chat: bool = False
    extract: str | None = None
    timed: int | None = None  # every system is timed on this many inputs; by default on all

    @property
    def sources(self) -> list[str]:
        return [source for source, _ in self.pairs]

    @property
    def references(self) -> list[list[str]]:
        return [own for _, own in self.pairs]

    @property
    def grading(self) -> dict[str, Any]:
        return {"metric": self.metric, "extract": self.extract}

    def first(self, count: int | None) -> "Workload":
        return dataclasses.replace(self, pairs=self.pairs[:count])

    def load(self) -> cpsbs_jax.Model:
        return cpsbs_jax.load(self.model, prefix=self.prefix, chat=self.chat)

    def values(self, line: int, texts: list[str]) -> np.ndarray:
        """The metric, computed once for each distinct text."""
        (source, references), distinct = self.pairs[line - 1], list(dict.fromkeys(texts))
        metric = text_metric(self.metric, options=GradingOptions(extract=self.extract))
        found = metric(distinct, Example(line, references=references, text=source))
        by_text = dict(zip(distinct, found, strict=True))
        return np.array([by_text[text] for text in texts], float)


def words(text: str, references: list[str]) -> int:
    return len(text.split())


def questions(settings: Settings, count: int, runs: int) -> Workload:
    asked = settings.asked(count)
    return Workload("questions", FLAN, asked, "exact_match", 16, (0.7,), runs, timed=40)


def solutions(settings: Settings, runs: int) -> Workload:
    """Worked solutions to SVAMP's sums. The last number is the answer."""
    if not settings.sums:
        raise ValueError("this benchmark needs --sums")
    rows = read_table(settings.sums)[:16]
    pairs = [(_SUM.format(**row), [f"{float(row['Answer']):g}"]) for row in rows]
    how: dict[str, Any] = {"budget": 16, "chat": True, "extract": _LAST_NUMBER, "timed": 4}
    return Workload("solutions", SMOL, pairs, "exact_match", 256, (0.7,), runs, **how)


def workloads(settings: Settings) -> Iterator[Workload]:
    def sentences(lengths: range, count: int) -> list[tuple[str, list[str]]]:
        pairs = settings.pairs(lengths)
        return [(source, [target]) for source, target in pairs[:: len(pairs) // count][:count]]

    t5, prefix = settings.model, DEFAULT_PREFIX
    short = sentences(range(10, 21), 12)
    yield Workload("short", t5, short, "bleu", 96, (0.3, 0.7, 1.0), 8, prefix=prefix, timed=4)
    yield questions(settings, 40, 8)
    prompts: list[tuple[str, list[str]]] = [(prompt, []) for prompt in _PROMPTS]
    yield Workload("chat", SMOL, prompts, words, 48, (1.0,), 48, 16, chat=True)
    yield solutions(settings, 3)
