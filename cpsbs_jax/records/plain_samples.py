"""Independent samples from any other tool: JSON Lines with `texts`, and perhaps an `id`."""

import json
import math
from collections.abc import Sequence

from cpsbs_jax.data.example import Id
from cpsbs_jax.records.kinds import Hypothesis, Sample

METHOD = "independent"


def plain_sample(line: str, number: int) -> Sample | None:
    """The `number`th such line as a sample, with no probabilities. None for a record of ours."""
    try:
        fields = json.loads(line)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(fields, dict) or "texts" not in fields or "hypotheses" in fields:
        return None
    texts, given_id = fields["texts"], fields.get("id")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError("its texts are not a list of strings")
    if not isinstance(given_id, str | int | None):
        raise ValueError("its id is neither text nor a whole number")
    return of_texts(number, texts, given_id)


def of_texts(
    line: int, texts: Sequence[str], id: Id | None, source: str = "", is_certain: bool = False
) -> Sample:
    """A greedy output `is_certain`, and so has the probability 1. That of others is not known."""
    is_certain &= len(set(texts)) == 1
    texts, log_prob = (texts[:1], 0.0) if is_certain else (texts, -math.inf)
    log_weight = -math.log(len(texts) or 1)
    hypotheses = [Hypothesis(text, [], log_prob, -math.inf, log_weight, True) for text in texts]
    return Sample(line, 0, source, METHOD, hypotheses, id=id)
