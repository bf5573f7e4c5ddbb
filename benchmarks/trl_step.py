"""A step of WeightedGRPOTrainer against one of TRL's own trainer. It needs the extra trl.

--model is a causal model, --ks are the group sizes, and --steps is the most tokens of a completion.
"""

import tempfile
import time

import numpy as np

from benchmarks.measuring import Row, in_fresh_process
from benchmarks.settings import Settings

_PROMPTS = 2  # in a step
_WARM_STEPS, _TIMED_STEPS = 2, 6


def run(settings: Settings) -> list[Row]:
    rows: list[Row] = []
    for group in map(int, settings.ks):
        stock, ours = (in_fresh_process(_step, settings, group, each) for each in (False, True))
        rows.append({"group": group, "stock s": stock, "weighted s": ours, "ratio": ours / stock})
    return rows


def _step(settings: Settings, group: int, is_weighted: bool) -> float:
    """The median seconds of a whole step, with its update, after the first few."""
    import datasets
    import torch
    import trl

    from cpsbs_jax.integrations.trl import WeightedGRPOTrainer

    times = []

    def length(completions: list[str], **_: object) -> list[float | None]:
        times.append(time.perf_counter())  # once in each step
        return [len(text) for text in completions]

    steps = _WARM_STEPS + _TIMED_STEPS + 1
    prompts = datasets.Dataset.from_dict({"prompt": settings.sentences(_PROMPTS * steps)})
    with tempfile.TemporaryDirectory() as folder:
        config = trl.GRPOConfig(
            folder,
            num_generations=group,
            per_device_train_batch_size=_PROMPTS * group,
            max_completion_length=settings.steps,
            max_steps=steps,
            bf16=torch.cuda.is_available(),
            use_cpu=not torch.cuda.is_available(),
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,  # it would slow both, and so flatter the ratio
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
        )
        kind = WeightedGRPOTrainer if is_weighted else trl.GRPOTrainer
        kind(settings.model, length, config, prompts).train()
    return float(np.median(np.diff(times)[_WARM_STEPS:]))
