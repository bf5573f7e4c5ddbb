"""Distinct samples, unbiased estimates and better outputs from sequence models.

The public names are these, and those that `cps`, `steps`, `strategies`, `estimators`, `models` and
`training` list. Everything else may change.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Answers",
    "Beams",
    "Choice",
    "Comparison",
    "Decision",
    "Decoder",
    "Estimate",
    "HasCoverage",
    "HasForward",
    "History",
    "Hypotheses",
    "Hypothesis",
    "LengthModel",
    "Model",
    "Prompt",
    "Rescored",
    "Results",
    "Sample",
    "Score",
    "Scorer",
    "Strategy",
    "Target",
    "answers",
    "compare",
    "corpus_means",
    "cps",
    "custom_generate",
    "decode",
    "diversity",
    "estimate",
    "estimators",
    "from_flax",
    "from_transformers",
    "load",
    "mbr",
    "models",
    "read_records",
    "read_samples",
    "report",
    "rescore",
    "run_keys",
    "sample",
    "score",
    "sequence_log_probs",
    "steps",
    "strategies",
    "training",
]

if TYPE_CHECKING:
    from cpsbs_jax import cps, estimators, models, steps, strategies, training
    from cpsbs_jax.api import (
        answers,
        compare,
        custom_generate,
        estimate,
        mbr,
        rescore,
        sample,
        score,
    )
    from cpsbs_jax.backends.flax.model import from_flax
    from cpsbs_jax.backends.keys import run_keys
    from cpsbs_jax.backends.loading import from_transformers, load
    from cpsbs_jax.backends.model import Model
    from cpsbs_jax.history import History
    from cpsbs_jax.models.transformer import Prompt
    from cpsbs_jax.pages.page import report
    from cpsbs_jax.records.jsonl import read_samples
    from cpsbs_jax.records.kinds import (
        Answers,
        Comparison,
        Decision,
        Estimate,
        Hypothesis,
        Rescored,
        Sample,
        Score,
    )
    from cpsbs_jax.records.reading import read_records
    from cpsbs_jax.records.results import Results
    from cpsbs_jax.rerank.length_model import LengthModel
    from cpsbs_jax.search.loop import decode
    from cpsbs_jax.search.scoring import sequence_log_probs
    from cpsbs_jax.targets.target import Target
    from cpsbs_jax.tasks.corpus import corpus_means
    from cpsbs_jax.tasks.rescore import Scorer
    from cpsbs_jax.text.metrics import diversity
    from cpsbs_jax.types import (
        Beams,
        Choice,
        Decoder,
        HasCoverage,
        HasForward,
        Hypotheses,
        Strategy,
    )
else:
    # Imported on first use, so that the command can take over Ctrl-C before JAX loads.
    _HOMES = {
        "api": "answers compare custom_generate estimate mbr rescore sample score",
        "backends.flax.model": "from_flax",
        "backends.keys": "run_keys",
        "backends.loading": "from_transformers load",
        "backends.model": "Model",
        "history": "History",
        "models.transformer": "Prompt",
        "records.jsonl": "read_samples",
        "records.kinds": "Answers Comparison Decision Estimate Hypothesis Rescored Sample Score",
        "records.reading": "read_records",
        "records.results": "Results",
        "pages.page": "report",
        "rerank.length_model": "LengthModel",
        "search.loop": "decode",
        "search.scoring": "sequence_log_probs",
        "targets.target": "Target",
        "tasks.corpus": "corpus_means",
        "tasks.rescore": "Scorer",
        "text.metrics": "diversity",
        "types": "Beams Choice Decoder HasCoverage HasForward Hypotheses Strategy",
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names.split():
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        if name in __all__:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted(__all__)
