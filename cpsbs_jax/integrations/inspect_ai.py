"""A solver and a scorer wrapper for Inspect.

Every run of Inspect imports this file, so the rest of the package, and JAX, load on first use.
"""

import os
from typing import TYPE_CHECKING

try:
    from inspect_ai.scorer import Metric, SampleScore, Score, Scorer, Target, metric
    from inspect_ai.scorer import scorer as registered_scorer
    from inspect_ai.solver import Generate, Solver, TaskState, solver
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "this needs Inspect; in a clone of the project, run: pip install '.[inspect]'"
    ) from missing

if TYPE_CHECKING:
    from cpsbs_jax.engines.model import Model


@solver
def weighted_generate(model: "Model | str | os.PathLike[str]", **options: object) -> Solver:
    """Draws K weighted texts for a sample, in place of Inspect's `generate()`.

    They go into the sample's store, for `weighted`. The sample's own output is one of them, drawn
    by its weight, so a scorer that is not wrapped sees a plain sample. The seed, the sample's id
    and its epoch fix its texts. Samples that are running at the same time are drawn together.

    Args:
        model: A name or a folder for `load`, or a loaded model.
        **options: Those of `load` and of `Sampler`. Inspect's `temperature`, `top_p`, `top_k`,
            `max_tokens`, `stop_seqs`, `seed` and `system_message` are obeyed as well, and its
            other settings of an output are refused.
    """
    from cpsbs_jax.integrations.inspect_solving import WeightedSolver

    weighted_solver = WeightedSolver(model, options)

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return await weighted_solver.solve(state)

    return solve


@metric(scores="unreduced")
def weighted_mean() -> Metric:
    """The mean over epochs and samples, with its 95% intervals on these inputs and over inputs."""

    def pooled(scores: list[SampleScore]) -> dict[str, float]:
        from cpsbs_jax.integrations.inspect_scoring import mean_with_intervals

        return mean_with_intervals(scores)

    return pooled


@registered_scorer(metrics=[weighted_mean()])
def weighted(scorer: Scorer, metric_range: tuple[float, float] | None = None) -> Scorer:
    """Gives a sample its expected score, Σ weight·score(text), after `weighted_generate`.

    Args:
        scorer: Any scorer that gives one value for a text. It is called once for each distinct one.
        metric_range: The least and the most that it can give. For Inspect's own scorers, and for
            grades such as CORRECT, that is 0 to 1.
    """
    from cpsbs_jax.integrations.inspect_scoring import WeightedScorer

    weighted_scorer = WeightedScorer(scorer, metric_range)

    async def score(state: TaskState, target: Target) -> Score:
        return await weighted_scorer.score(state, target)

    return score
