"""The q of the metric kl, log p(y) − log q(y), which scores outputs once they are drawn.

It serves any engine. `estimators.stepwise.kl_divergence` is for two Flax decoders inside `jit`.
"""

import os
from collections.abc import Sequence

import numpy as np

from cpsbs_jax.data.example import Example
from cpsbs_jax.engines.loading import check_model, load_like
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import Distribution
from cpsbs_jax.engines.outputs import Outputs
from cpsbs_jax.engines.system import System


class SecondModel:
    """It has the first one's temperature, and no truncation or processor."""

    def __init__(
        self, first: System, against: Model | str | os.PathLike[str], examples: Sequence[Example]
    ):
        if not first.model.has_logits or (isinstance(against, Model) and not against.has_logits):
            raise ValueError("kl needs full logits, which a server does not give")
        is_name = isinstance(against, str | os.PathLike)
        self.model = load_like(first.model, against) if is_name else check_model(against)  # type: ignore[arg-type]
        if difference := first.model.tokenizer.difference_from(self.model.tokenizer):
            raise ValueError(
                f"kl needs two models with one tokenizer, and these differ: {difference}"
            )
        temperature, limit = first.distribution.temperature, first.distribution.max_new_tokens
        tempered = Distribution(temperature=temperature, max_new_tokens=limit)
        self._system = System(self.model, tempered, first.resources)
        self._examples = self._system.read(examples)

    def log_probs(self, example: Example, outputs: Outputs) -> np.ndarray:
        """[runs, K]"""
        distinct, prompt = list(dict.fromkeys(outputs.tokens)), self._examples[example.line - 1].ids
        self.model.check_ids(example.line, [max(map(max, distinct), default=0)])
        scores = self._system.scorer.log_probs([(prompt, list(tokens)) for tokens in distinct])
        if not np.isfinite(scores).all():
            complaint = "the second model gave NaN or infinite logits"
            raise FloatingPointError(f"line {example.line}: {complaint}")
        by_tokens = dict(zip(distinct, scores, strict=True))
        return outputs.table_of([by_tokens[tokens] for tokens in outputs.tokens], 0.0)
