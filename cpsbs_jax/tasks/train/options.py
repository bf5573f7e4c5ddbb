"""The options of training."""

import dataclasses

from cpsbs_jax.common.checked import option
from cpsbs_jax.cps.weights import MAX_K
from cpsbs_jax.engines.options import MAX_TOKENS, DecodeOptions, ProcessorOptions
from cpsbs_jax.training.minimum_risk import BASELINES

LOSSES = ("minimum_risk", "likelihood", "beam_margin", "soft_beam", "actor_critic")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ProcessorOptions):
    loss: str = option("minimum_risk", str, f"One of {', '.join(LOSSES)}.")
    learning_rate: float = option(1e-4, float, "Adam's.", above=0)
    clip_norm: float = option(1.0, float, "A longer gradient is scaled to this length.", above=0)
    batch_size: int = option(4, int, "Pairs in a step, or all of them if there are fewer.", 1)
    seed: int = option(0, int, "Fixes the order of the pairs, and the samples.", 0, 2**32 - 1)
    metric: str = option("bleu", str, "The reward: bleu, chrf, wer (negated) or module:function.")
    tokenize: str | None = option(None, str, "For BLEU. By default, one that fits the script.")
    method: str = option("pivotal", str, "The sampler of minimum_risk and actor_critic.")
    k: int = option(4, int, "The size of a sampled set, or the width of a beam.", 1, MAX_K)
    repeats: int = option(2, int, "Independent sets for each pair.", 1, 1000)
    temperature: float = option(1.0, float, "Of the distribution that is sampled.", 1e-6, 1e6)
    max_new_tokens: int = option(128, int, "A sample is cut here.", 1, MAX_TOKENS)
    baseline: str = option("other_repeats", str, f"minimum_risk: {', '.join(BASELINES)}.")
    margin: float = option(1.0, float, "beam_margin: the lead that is asked for, in nats.", 0)
    soft_temperature: float = option(1.0, float, "soft_beam: towards 0 it is beam search.", 1e-6)
    critic_warmup: int = option(20, int, "actor_critic: first steps, for the critic alone.", 0)
    critic_learning_rate: float = option(1e-3, float, "actor_critic: the critic's.", above=0)
    spread_penalty: float = option(0.01, float, "actor_critic: on the variance of Q.", 0)
    memory_gb: float | None = option(None, float, "By default, 80% of the device's.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss not in LOSSES:
            raise ValueError(f"there is no loss {self.loss!r}; choose from {', '.join(LOSSES)}")
        for name in ProcessorOptions.names():
            if getattr(self, name) is not None and self.loss not in (
                "minimum_risk",
                "actor_critic",
            ):
                raise ValueError(
                    f"{name} is for sampling, and the loss {self.loss} does not sample"
                )
        if (self.loss, self.baseline, self.repeats) == ("minimum_risk", "other_repeats", 1):
            raise ValueError("the other_repeats baseline needs at least 2 repeats")

    @property
    def sampling(self) -> DecodeOptions:
        shared = set(self.names()) & set(DecodeOptions.names())
        return DecodeOptions(**{name: getattr(self, name) for name in shared})
