"""TRL's GRPO trainer, on distinct weighted rollouts.

TRL takes the G rollouts of a prompt to be equally likely. Here each counts G·w times: in its
advantage, in the KL term, in the tokens that a loss divides by, and in the logged figures.
"""

import inspect
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from cpsbs_jax.engines.loading import from_transformers
from cpsbs_jax.sampler import Sampler

try:
    import torch
    import trl
    from torch import Tensor
    from trl import GRPOConfig, GRPOTrainer

    from cpsbs_jax.engines.torch.prefixes import Module
except ImportError as error:
    advice = "in a clone of the project, run: pip install '.[trl]'"
    raise ImportError(f"WeightedGRPOTrainer needs TRL ({error}); {advice}") from error

TESTED_VERSION = "1.20"  # it overrides private methods, which any other may have changed
_OWN_SAMPLER = "the rollouts come from our own sampler"
_UNWEIGHTED = "TRL works it out over the tokens of a batch, without their weights"
# Each setting that is refused, with its values that mean "off", and the reason.
REFUSED: dict[str, tuple[tuple[object, ...], str]] = {
    "use_vllm": ((False,), _OWN_SAMPLER),
    "vllm_structured_outputs_regex": ((None,), _OWN_SAMPLER),
    "use_transformers_paged": ((False,), _OWN_SAMPLER),
    "use_transformers_continuous_batching": ((False,), _OWN_SAMPLER),
    "generation_kwargs": ((None, {}), _OWN_SAMPLER),
    "cache_implementation": ((None,), _OWN_SAMPLER),
    "top_entropy_quantile": ((1.0,), _UNWEIGHTED),
    "entropy_coef": ((0.0,), _UNWEIGHTED),
    "use_adaptive_entropy": ((False,), _UNWEIGHTED),
}
_SPREAD_FLOOR = 1e-4  # what TRL adds to a spread before it divides by it
Batch = dict[str, Any]  # TRL's own: tensors, and lists of them for images


class WeightedGRPOTrainer(GRPOTrainer):
    """Takes what `GRPOTrainer` takes. Each prompt gets `num_generations` distinct rollouts.

    With weights w from one run of `pivotal`, the advantages are G·w·(r − r̄)/s, where r̄ = Σ w·r and
    s² = Σ w·(r − r̄)². A setting that cannot be obeyed with weights is refused by name.

    A `rollout_func` of your own replaces our sampler. It may return `log_weights`, one for each
    completion; without them, the completions of a group weigh the same.
    """

    # TRL declares these more loosely than it uses them.
    args: GRPOConfig
    model: Module
    num_generations: int
    num_generations_eval: int

    def __init__(self, *arguments: Any, **keywords: Any):
        if not trl.__version__.startswith(f"{TESTED_VERSION}."):
            raise ValueError(
                f"WeightedGRPOTrainer needs TRL {TESTED_VERSION}, and this is {trl.__version__}; "
                f"run: pip install 'trl=={TESTED_VERSION}.*'"
            )
        given = inspect.signature(super().__init__).bind(*arguments, **keywords).arguments
        for name in ("tools", "environment_factory"):
            if given.get(name):
                raise _refusal(name, "a rollout is one turn of the model's")
        if given.get("args"):
            _check_config(given["args"])
        super().__init__(*arguments, **keywords)
        self._check_model()
        if self.rollout_func is None:
            self._sampled = from_transformers(self.model, self._tokenizer)
            self.rollout_func = self._rollouts
            self._sampler(self.num_generations, seed=0)  # refuses a value that it cannot obey

    def _check_model(self) -> None:
        if self._is_vlm:
            raise _refusal("a processor as processing_class", "our sampler reads no images")
        if self.aux_loss_enabled:
            raise _refusal("router_aux_loss_coef", f"{_UNWEIGHTED}; set it to 0")
        if self.is_fsdp_enabled or self._dist.is_zero3:
            raise _refusal("fsdp, or deepspeed at stage 3", "each process needs the whole model")

    def _sampler(self, k: int, seed: int) -> Sampler:
        config = self.args
        return Sampler(
            self._sampled,
            k=k,
            seed=seed,
            max_new_tokens=config.max_completion_length,
            temperature=config.temperature,
            top_k=config.top_k or None,
            top_p=None if config.top_p == 1 else config.top_p,
            min_p=config.min_p,
            repetition_penalty=None
            if config.repetition_penalty == 1
            else config.repetition_penalty,
        )

    @property
    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    @property
    def _logged(self) -> dict[str, list[float]]:
        return self._metrics["train" if self.model.training else "eval"]

    def _rollouts(self, prompts: list[str], trainer: GRPOTrainer) -> Batch:
        """Each prompt comes G times in a row."""
        size = self._group_size
        if len(prompts) % size:
            raise _refusal("per_device_eval_batch_size", f"it must be a multiple of {size}")
        sources = self._tokenize_prompts(prompts[::size])[0]
        # TRL also ends a completion at the tokenizer's end token.
        ends = [token for token in self.eos_token_ids if token is not None]
        self._sampled.module.generation_config.eos_token_id = ends  # type: ignore[attr-defined]
        # PyTorch's generator differs from process to process, and a checkpoint restores it.
        sampler = self._sampler(size, seed=int(torch.randint(2**32, ())))
        with self.accelerator.autocast():
            samples = sampler.draw(sources)
        completions, log_weights = [], []
        for sample in samples:
            if not sample.hypotheses:
                raise ValueError("a prompt is empty, so it has no completion")
            # A model with fewer than G outputs leaves slots, which get a copy of weight 0.
            spare = size - len(sample.hypotheses)
            completions += [h.tokens for h in sample.hypotheses + sample.hypotheses[:1] * spare]
            log_weights += [h.log_weight for h in sample.hypotheses] + [-np.inf] * spare
        return {
            "prompt_ids": [ids for ids in sources for _ in range(size)],
            "completion_ids": completions,
            "logprobs": None,
            "log_weights": log_weights,
        }

    def _generate(self, prompts: list[object]) -> tuple[object, ...]:
        """Notes G·w for this process's rollouts, and weighs the figures of their lengths."""
        generated = super()._generate(prompts)
        completions, extra_fields = generated[1], generated[6]
        log_weights = torch.tensor(extra_fields.pop("log_weights", [0.0] * len(prompts)))
        weights = log_weights.view(-1, self._group_size).softmax(dim=1).flatten()
        self._counts = (self._group_size * weights).to(self.accelerator.device)
        ends = [*self.eos_token_ids, self._tokenizer.pad_token_id]
        counts, lengths = self._gathered(self._counts), self._gathered(list(map(len, completions)))
        is_cut = self._gathered([ids[-1] not in ends for ids in completions])
        for name, values, weight in (
            ("mean_length", lengths, counts),
            ("clipped_ratio", is_cut, counts),
            ("mean_terminated_length", lengths, counts * (1 - is_cut)),
        ):
            self._logged[f"completions/{name}"][-1] = _moments(values, weight)[0].item()
        return generated

    def _gathered(self, values: Tensor | Sequence[float]) -> np.ndarray:
        """From every process, in the order of TRL's rewards."""
        here = torch.as_tensor(values, dtype=torch.float32, device=self.accelerator.device)
        return self.accelerator.gather(here).cpu().numpy().astype(float)

    def _calculate_rewards(self, *arguments: object) -> Tensor:
        self._rewards = super()._calculate_rewards(*arguments)
        return self._rewards

    def _generate_and_score_completions(self, inputs: list[Batch]) -> Batch:
        batch = super()._generate_and_score_completions(inputs)
        rewards, counts = self._rewards.cpu().numpy().astype(float), self._gathered(self._counts)
        advantages = self._advantages(rewards, counts)
        self._log_rewards(rewards, counts, advantages)
        by_process = torch.tensor(advantages).view(self.accelerator.num_processes, -1)
        tokens = self._counts * _loss_mask(batch).sum(dim=1)
        return batch | {
            "advantages": by_process[self.accelerator.process_index].to(batch["advantages"]),
            "num_items_in_batch": self.accelerator.gather(tokens.sum()).sum(),
            "counts": self._counts,
        }

    def _advantages(self, rewards: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """TRL's own, with every mean and spread weighted. `rewards` are [rollouts, functions]."""
        size = self._group_size
        if self.multi_objective_aggregation == "normalize_then_sum":
            by_function = rewards.reshape(-1, size, rewards.shape[1])
            mean, spread = _moments(by_function, counts.reshape(-1, size, 1), axis=1)
            total = self._total(
                ((by_function - mean) / (spread + _SPREAD_FLOOR)).reshape(rewards.shape)
            )
            mean, spread = _moments(total, counts)
            advantages = (total - mean) / (spread + _SPREAD_FLOOR)
        else:
            total = self._total(rewards)
            grouped = total.reshape(-1, size)
            mean, spread = _moments(grouped, counts.reshape(-1, size), axis=1)
            if self.scale_rewards == "batch":
                spread = _moments(total, counts)[1]
            divisor = 1 if self.scale_rewards == "none" else spread + _SPREAD_FLOOR
            advantages = ((grouped - mean) / divisor).ravel()
        self._logged["frac_reward_zero_std"][-1] = float(np.isclose(spread, 0).mean())
        return counts * np.nan_to_num(advantages)

    def _total(self, rewards: np.ndarray) -> np.ndarray:
        """The sum over the reward functions; NaN for a rollout that none of them scored."""
        total = np.nansum(rewards * self.reward_weights.cpu().numpy(), axis=1)
        return np.where(np.isnan(rewards).all(axis=1), np.nan, total)

    def _log_rewards(self, rewards: np.ndarray, counts: np.ndarray, advantages: np.ndarray) -> None:
        """Replaces what TRL has just logged."""
        names = [(f"rewards/{name}/mean", f"rewards/{name}/std") for name in self.reward_func_names]
        columns = [*rewards.T, self._total(rewards)]
        for pair, column in zip([*names, ("reward", "reward_std")], columns, strict=True):
            for name, figure in zip(pair, _moments(column, counts), strict=True):
                self._logged[name][-1] = np.nan if np.isnan(column).all() else figure.item()
        shown = cast(list[float], self._logs["advantages"])
        for back in range(1, min(len(shown), len(advantages)) + 1):
            shown[-back] = float(advantages[-back])

    def _get_per_token_logps_and_entropies(self, *arguments: object, **keywords: object) -> object:
        scored = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
        self._entropies = None if scored[1] is None else scored[1].detach()
        return scored

    def _compute_loss(self, model: torch.nn.Module, inputs: Batch) -> Tensor:
        """Every loss's policy term is in proportion to the advantage, which has its weight."""
        beta: float = self.beta  # type: ignore[has-type]
        self.beta = weighted = _WeightedBeta(beta)
        weighted.counts = inputs["counts"][:, None]
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.beta = beta
        # A part of a batch may hold only light rollouts, so it is not divided by its own tokens.
        parts = cast(int, self.args.steps_per_generation) if self.model.training else 1
        share = weighted.counts * _loss_mask(inputs) * parts / inputs["num_items_in_batch"]
        for name, values in {"entropy": self._entropies, "kl": weighted.per_token_kl}.items():
            if values is not None:
                self._logged[name][-1] = self.accelerator.reduce(
                    (share * values).sum(), "sum"
                ).item()
        return loss


class _WeightedBeta(float):
    """TRL adds `beta * per_token_kl` to its loss. This beta also weighs each rollout's row."""

    counts: Tensor  # [B, 1]
    per_token_kl: Tensor | None = None

    def __mul__(self, per_token_kl: Tensor) -> Tensor:  # type: ignore[override]
        self.per_token_kl = per_token_kl.detach()
        return float(self) * self.counts * per_token_kl


def _loss_mask(batch: Batch) -> Tensor:
    return batch["completion_mask"] * batch.get("tool_mask", 1)


def _moments(
    values: np.ndarray, weights: np.ndarray, axis: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and spread along an axis, which is kept. A NaN is left out."""
    weights = np.where(np.isnan(values), 0, weights)
    total = weights.sum(axis, keepdims=True)
    weights, values = weights / np.where(total == 0, 1, total), np.nan_to_num(values)
    mean = (weights * values).sum(axis, keepdims=True)
    return mean, np.sqrt((weights * (values - mean) ** 2).sum(axis, keepdims=True))


def _check_config(config: GRPOConfig) -> None:
    for name, (off, reason) in REFUSED.items():
        if getattr(config, name) not in off:
            raise _refusal(f"{name}={getattr(config, name)!r}", reason)
    if config.loss_type == "bnpo":
        reason = "it divides each part of a batch by its own tokens, which undoes their weights"
        raise _refusal("loss_type='bnpo'", f"{reason}; dapo divides by those of the whole batch")
    if config.max_completion_length is None:
        raise _refusal("max_completion_length=None", "our sampler needs a limit")
    in_process = config.per_device_train_batch_size * cast(int, config.steps_per_generation)
    if in_process % cast(int, config.num_generations):
        reason = (
            "one process draws a whole group, so times steps_per_generation it must be a multiple"
        )
        raise _refusal("this per_device_train_batch_size", f"{reason} of num_generations")


def _refusal(setting: str, reason: str) -> ValueError:
    return ValueError(f"WeightedGRPOTrainer cannot obey {setting}: {reason}")
