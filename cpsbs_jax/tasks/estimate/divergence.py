"""The metric kl: log p(y) − log q(y), with q from a second model that scores the same tokens."""

import numpy as np

from cpsbs_jax.engines.dispatch import scorer_for
from cpsbs_jax.engines.inputs import Inputs
from cpsbs_jax.engines.loading import check_model
from cpsbs_jax.engines.model import Model
from cpsbs_jax.engines.options import TargetOptions
from cpsbs_jax.engines.outputs import Outputs


class Divergence:
    """q has the same temperature as p, and no truncation or processor."""

    def __init__(self, inputs: Inputs, against: Model):
        _check_same_tokens(inputs.model, check_model(against))
        self._against, options = against, inputs.options
        sources = [example.prompt or "" for example in inputs.examples]
        self._inputs = against.encode_sources(sources, options.max_new_tokens)
        sizes = {"batch_size": options.batch_size, "memory_gb": options.memory_gb}
        self._options = TargetOptions.of(sizes | {"temperature": options.temperature})

    def __call__(self, line: int, outputs: Outputs) -> np.ndarray:
        """[runs, K]"""
        place = {tokens: i for i, tokens in enumerate(dict.fromkeys(outputs.tokens))}
        pairs = [(self._inputs[line - 1], list(tokens)) for tokens in place]
        self._against.check_ids(line, [max(map(max, place))])
        scores = scorer_for(self._against, pairs, self._options).score(range(len(pairs)))
        theirs = np.array([scores[place[tokens]][0] for tokens in outputs.tokens])
        if not np.isfinite(theirs).all():
            raise FloatingPointError(f"line {line}: the second model gave NaN or infinite logits")
        table = np.zeros(outputs.valid.shape)
        table[outputs.valid] = np.asarray(outputs.beams.log_prob)[outputs.valid] - theirs
        return table


def _check_same_tokens(model: Model, against: Model) -> None:
    ours, theirs = model.tokenizer.pieces, against.tokenizer.pieces
    for token in range(max(ours.size, theirs.size)):
        one, other = (each.piece(token) if token < each.size else None for each in (ours, theirs))
        if one != other:
            raise ValueError(
                f"kl needs two models with one tokenizer, and these differ: token {token} is "
                f"{one!r} in one and {other!r} in the other"
            )
