"""Distinct samples, unbiased estimates and better outputs from sequence models.

The public names are these, and those that `cps`, `strategies`, `estimators`, `models` and
`training` list. Everything else may change.
"""

import importlib
from typing import Any

# Imported on first use, so that the command can take over Ctrl-C before JAX loads.
_PACKAGES = ("cps", "estimators", "models", "strategies", "training")
_HOMES = {
    "load": "pipeline.model",
    "sample": "pipeline.api",
    "score": "pipeline.api",
    "estimate": "pipeline.api",
    "mbr": "pipeline.api",
    "rescore": "pipeline.api",
    "Scorer": "pipeline.choosing",
    "corpus_means": "pipeline.estimating",
    "read_samples": "pipeline.records",
    "run_keys": "pipeline.engine",
    "diversity": "text.metrics",
    "decode": "search.loop",
    "sequence_log_probs": "search.scoring",
    "Target": "search.target",
    "History": "history",
    "Beams": "types",
    "Choice": "types",
    "Decoder": "types",
    "Hypotheses": "types",
    "Strategy": "types",
}

__all__ = [*_PACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
